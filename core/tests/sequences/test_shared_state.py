"""Methods that share buffers."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import etx
from etx.steps.lower import memory

X = (torch.ones(2),)


@pytest.fixture
def methods(module_of):
    """Each has another name for the shared buffer, and the same name for one of its own."""
    shared = torch.tensor([5.0, 7.0])
    write = module_of(lambda self, x: self.total.add_(x) + self.own.add_(1), total=shared, own=torch.zeros(2))
    read = module_of(lambda self, x: self.seen * x + self.own.sub_(1), seen=shared, own=torch.zeros(2))
    return {"write": write, "read": read}


@pytest.mark.filterwarnings("ignore::etx.EtxWarning")
def test_one_method_sees_what_another_wrote_until_a_reset(portable, methods):
    result, with_manifest = portable(methods, dict.fromkeys(methods, X))
    assert result.manifest["shared_state"] == ["write.total"]
    assert result.manifest["verification"]["coverage"]["sequences"] == 1
    for program in (with_manifest, etx.Program(result.buffer)):
        for _ in range(2):
            found = [program.method(name)(*X) for name in ("read", "write", "write", "read")]
            assert_close(torch.stack(found), torch.tensor([[4.0, 6], [7, 9], [9, 11], [5, 7]]))
            program.reset()
    assert methods["write"].total.tolist() == [5, 7]


def test_verification_fails_a_program_whose_methods_do_not_share(portable, methods, monkeypatch):
    monkeypatch.setattr(memory, "_changed", lambda planning, **_: planning)
    with pytest.raises(etx.VerificationError, match="the examples in turn"):
        portable(methods, dict.fromkeys(methods, X))


def test_a_call_stands_for_its_output_and_may_say_what_is_right(portable):
    parts = {"first": nn.Linear(2, 3), "second": nn.Linear(3, 1)}
    examples = {"first": X, "second": (torch.ones(3),)}
    first, right = etx.Call("first", X), parts["second"](parts["first"](*X)).detach()
    result, _ = portable(parts, examples, evaluation=[[first, etx.Call("second", (first,), right)]])
    assert result.manifest["verification"]["data"] == "evaluation"
    with pytest.raises(etx.VerificationError, match="call 1 of evaluation sequence 0"):
        portable(parts, examples, evaluation=[[first, etx.Call("second", (first,), lambda: right + 1)]])


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ([etx.Call("wirte", X)], "Did you mean write"),
        ([etx.Call("write", (torch.ones(3),))], "call 0 of evaluation sequence 0"),
        ([etx.Call("write", (etx.Call("read", X),))], "not an earlier one"),
        ([etx.Call("write", X), X], "not a list of etx.Call"),
    ],
)
def test_bad_sequences(portable, methods, calls, words):
    with pytest.raises(etx.UsageError, match=words):
        portable(methods, dict.fromkeys(methods, X), evaluation=[calls])
