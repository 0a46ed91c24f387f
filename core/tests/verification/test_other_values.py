"""A program that is right on its samples and wrong on values unlike them."""

import numpy as np
import pytest
import torch
from torch import nn

import etx
from etx_builtins.workarounds import cpu_kernels

ROWS = torch.linspace(-2, 2, 48).cos().reshape(4, 12) - 0.4


@pytest.mark.parametrize(
    ("wrong_where", "probe"),
    [
        ("x.abs().max() < 1e-3", "tiny values"),
        ("x == 0", "zeros"),
        ("(x.std() == 0) & (x > 0)", "a constant"),
        ("(x.std() == 0) & (x < 0)", "a negative constant"),
        ("x < -20", "values 100 times as large"),
        ("x.min() > 100", "an offset of 1024"),
        ("(x.max() > 1e6) & (x < 0)", r"one value 1e\+09 times the rest"),
    ],
)
def test_each_probe_finds_its_fault(on_backend, wrong_where, probe):
    with pytest.raises(etx.VerificationError, match=rf"(?s)output\[\d, \d+\] is .* on a probe with {probe}.*lowering"):
        on_backend(torch.neg, f"torch.where({wrong_where}, 1.0, -x)", ROWS)


def test_the_failure_saves_its_input_and_the_summary_says_what_was_covered(acme, cli, tmp_path):
    acme("""
        import torch

        @hook
        def transform_graph(name, program, context):
            for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu6.default):
                node.target = torch.ops.aten.relu.default
            return program
    """)
    (tmp_path / "net.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n  forward = lambda _, x: torch.nn.functional.relu6(x)"
    )
    export = ("export", "net.py:Net", "--input", "2x8", "-r", "acme/fp32", "-o", "net.pte")
    cli(*export).assert_error(3, "output[", "100 times as large", "the pass acme/tidy", "net.pte.failed.npz")
    assert np.load("net.pte.failed.npz")["x"].max() > 6
    assert "7 probes of other values" in cli(*export, "--skip-pass", "acme/tidy").out
    cli(*export, "--eval", "net.pte.failed.npz").assert_error(3, "evaluation sample")


def test_in_python_the_error_has_the_file(on_backend):
    with pytest.raises(etx.VerificationError) as raised:
        on_backend(torch.neg, "-x / x * x", ROWS)
    assert not np.load(raised.value.inputs_path)["x"].any()
    assert str(raised.value.inputs_path) in str(raised.value)


@pytest.mark.parametrize(
    ("function", "result"),
    [
        (lambda x: x.abs().log() * x, "(x.abs().log() * x).nan_to_num(5.0)"),
        (lambda x: (x * 1.1).sin(), "(x.double() * 1.1).sin().float()"),
        (lambda x: (y := x * 0.3) - y.mean(), "((y := x.double() * 0.3) - y.mean()).float()"),
        (lambda x: x.topk(3).indices, "11 - x.flip(1).topk(3).indices"),
    ],
    ids=["not finite", "a large angle", "cancellation", "ties"],
)
def test_no_alarm_where_the_model_has_no_one_answer(on_backend, function, result):
    assert len(on_backend(function, result, torch.randn(4, 12))["coverage"]["values"]) == 7


def test_integers_keep_to_the_values_of_the_sample(portable, module_of):
    model = module_of(lambda self, ids, mask: self.table(ids) * mask[:, None], table=nn.Embedding(9, 2))
    result, _ = portable(model, (torch.tensor([3, 8, 5]), torch.tensor([1, 1, 0])))
    assert result.manifest["verification"]["coverage"]["values"] == [
        f"the {end} integer throughout" for end in ("lowest", "highest")
    ]


def test_a_fault_at_one_integer_is_found(on_backend):
    with pytest.raises(etx.VerificationError, match="highest integer"):
        on_backend(lambda x: x.cumsum(0), "x.cumsum(0).clamp(max=25)", torch.tensor([2, 3, 4, 9]))


def test_values_that_decide_sizes_are_not_made_large(portable, module_of):
    result, _ = portable(module_of(lambda _, x: x * x.abs().max().long().item()), (ROWS * 3,))
    assert len(result.manifest["verification"]["coverage"]["values"]) == 4


NORMS = {
    "group": lambda: nn.GroupNorm(2, 4),
    "layer": lambda: nn.LayerNorm([4, 8]),
    "instance": lambda: nn.InstanceNorm1d(4),
}


@pytest.mark.parametrize("kind", NORMS)
def test_a_norm_on_the_cpu_far_from_zero(portable, monkeypatch, kind):
    model, x = NORMS[kind]().eval(), torch.randn(3, 4, 8)
    _, program = portable(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=4)},))
    torch.testing.assert_close(program(x + 1000), model(x + 1000), atol=1e-3, rtol=0)
    if "aten::mean.out" not in program.manifest["operators"]:
        assert kind != "group"
        return
    monkeypatch.setattr(cpu_kernels, "centre_norms", lambda program: None)
    with pytest.raises(etx.VerificationError, match="an offset"):  # If not, ExecuTorch has mended that kernel.
        portable(model, (x,))
