"""A real pretrained model, with real padded sentences."""

from pathlib import Path

import pytest

MODEL = f"{Path(__file__).parent.parent / 'examples' / 'minilm.py'}:model"
DYNAMIC = ("--dynamic", "input_ids:1=1..256")


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "flags", "sqnr"), [("int8-dynamic", DYNAMIC, 22), ("fp32", (), 100)])
def test_minilm(cli, recipe, flags, sqnr):
    manifest = cli("export", MODEL, "-r", f"xnnpack/{recipe}", "-o", "m.pte", "--json", *flags).json
    assert manifest["verification"]["sqnr_db"] >= sqnr
    assert len(manifest["verification"]["probes"]) == len(flags)
    assert "aten::any.out" not in manifest["operators"]
