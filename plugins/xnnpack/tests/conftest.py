import pytest

from etx_builtins.blocks import blockwise


@pytest.fixture
def joined(monkeypatch):
    """A list that gains a 1 for each method that is converted in blocks."""
    calls, usual = [], blockwise._Blocks.joined
    monkeypatch.setattr(blockwise._Blocks, "joined", lambda *given: calls.append(1) or usual(*given))
    return calls
