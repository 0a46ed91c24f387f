"""Graphs that ExecuTorch's own passes lower wrongly, or not at all. The second half fails once they are mended."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import etx
from etx_plugin_xnnpack.workarounds import backend_passes


def read_in_two_layouts(m, x):
    y = m.point(x)
    return y.sigmoid(), y.erf()


def normed_and_shifted(m, x):
    y = m.linear(x).permute(0, 3, 1, 2)
    return m.norm(y), y + 1


def with_a_copy(m, x):
    y = m.linear(x)
    return y, y.clone()


CASES = {
    "softmax over the width": ("fp32", lambda m, x: m.point(x).softmax(-1)),
    "a dequantize before the output": ("int8-static", read_in_two_layouts),
    "a dequantize before a group norm": ("int8-static", normed_and_shifted),
    "a float pad after integers": ("int8-static", lambda m, x: F.pad(m.point(x), (1, 0))),
    "a 1-D convolution called twice": ("fp32", lambda m, x: m.line(m.line(x[0]).tanh())),
    "a float 1-D convolution before integers": ("int8-static", lambda m, x: m.line(m.line_norm(x[0]))),
    "a float 1-D convolution after integers": ("int8-static", lambda m, x: m.line_norm(m.linear(x[0]).relu())),
    "an output beside its copy": ("fp32", with_a_copy),
    "a hardtanh up to 1": ("int8-dynamic", lambda m, x: (m.linear(x), F.hardtanh(x, 0.25, 1))),
    "a linear after a convolution": ("int8-dynamic", lambda m, x: m.linear(m.point(x))),
    "two convolutions of one input": ("int8-dynamic", lambda m, x: (m.point(x), m.wide(x))),
    "a convolution and a linear of one input": ("int8-dynamic", lambda m, x: (m.point(x), m.linear(x))),
}


@pytest.mark.parametrize(("recipe", "forward"), CASES.values(), ids=list(CASES))
def test_right_only_when_mended(module_of, monkeypatch, recipe, forward):
    convolutions = {"point": nn.Conv2d(8, 8, 1), "wide": nn.Conv2d(8, 8, 3, padding=1), "line": nn.Conv1d(8, 8, 3)}
    norms = {"norm": nn.GroupNorm(2, 8), "line_norm": nn.BatchNorm1d(8)}
    model = module_of(forward, **convolutions, **norms, linear=nn.Linear(8, 8))
    # With all sizes alike, a wrong layout gives wrong values and no error.
    samples = [(x,) for x in torch.randn(4, 2, 8, 8, 8)]

    def export():
        skipped = ["common/simplify", "common/batch-norm", "xnnpack/formulas"]
        return etx.export(model, samples[0], f"xnnpack/{recipe}", calibration=samples, min_sqnr=25, skip_passes=skipped)

    assert export().manifest["verification"]["status"] == "passed"
    monkeypatch.setattr(backend_passes, "replacements", lambda merge: {})
    with pytest.raises((etx.ExportError, etx.VerificationError), match="Lowering failed|lowering fault|not be loaded"):
        export()
