"""Each form that ExecuTorch gives ENN wrongly stays on the CPU, for as long as the fault is there."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from executorch.backends.samsung.serialization import compile_options
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch import nn
from torch.nn import functional as F

import etx
from etx_plugin_samsung import SamsungTester, _compat
from etx_plugin_samsung.enn import hazards

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")
RELEASE = "1.6" if _compat.HAS_PASS_MANAGER else "1.5"
IMAGE = (1, 4, 8, 8)
INDEX = torch.tensor([0, 1])


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Results(nn.ModuleDict):
    def forward(self, x):
        return [module(x) for module in self.values()]


def has_unwritten_tensors(graph):
    tensors, operators = graph["tensors"], graph["operators"]
    needed = {index for operator in operators for index in operator["inputs"]}
    needed |= {index for index, tensor in enumerate(tensors) if "is_output" in tensor}
    given = {index for index, tensor in enumerate(tensors) if {"data", "is_input"} & set(tensor)}
    return bool(needed - given - {index for operator in operators for index in operator["outputs"]})


def gets(kind, *absent, **fields):
    """ENN gets an operator of this kind, with these parameters and none named like ``absent``."""
    return lambda graph: any(
        operator["type"] == kind
        and all(operator.get(key) == value for key, value in fields.items())
        and not any(word in key for word in absent for key in operator)
        for operator in graph["operators"]
    )


def lacks(kind):
    return lambda graph: not gets(kind)(graph)


@dataclass
class Case:
    """``fault`` knows ENN's graph to be wrong; None stands for a lowering that fails.

    ``only`` is the one release that has the fault. The other takes the operator, unless it is ``refused`` there.
    """

    model: Callable
    fault: Callable | None = None
    only: str | None = None
    refused: bool = False


def then_relu(layer):
    return nn.Sequential(layer, nn.ReLU())


CASES = {
    "alpha": Case(lambda x: torch.add(x, x, alpha=3), gets("ELTSUM", "alpha"), "1.5", refused=True),
    "scalar_alpha": Case(lambda x: torch.ops.aten.add.Scalar(x, 2, 3), gets("ELTSUM", "alpha")),
    "beta": Case(lambda x: torch.addmm(x[0, 0], x[0, 1], x[0, 2], beta=2)),
    "output_padding": Case(nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), gets("DECONV2D", "output_pad"), "1.5", refused=True),
    "groups": Case(nn.ConvTranspose2d(4, 4, 2, 2, groups=2), gets("DECONV2D"), "1.5", refused=True),
    "conv3d": Case(nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, 3)), gets("CONV2D"), "1.5", refused=True),
    "batch": Case(
        nn.Sequential(Call(lambda x: x.view(2, 2, 8, 8)), nn.Conv2d(2, 4, 1)), gets("CONV2D", out_channels=2), "1.5"
    ),
    "max_ceil_mode": Case(nn.MaxPool2d(3, 2, ceil_mode=True), gets("MAXPOOL2D", "ceil", explicit_padding=[0] * 4)),
    "avg_ceil_mode": Case(nn.AvgPool2d(3, 2, ceil_mode=True), gets("AVGPOOL2D", "ceil", explicit_padding=[0] * 4)),
    "empty_stride": Case(lambda x: F.max_pool2d(x, 3, padding=1)),
    "divisor": Case(nn.AvgPool2d(2, divisor_override=3)),
    "indices": Case(nn.MaxPool2d(2, return_indices=True)),
    "nearest_factor": Case(nn.Upsample(scale_factor=2), only="1.5"),
    "nearest_fraction": Case(nn.Upsample(size=12), gets("RESIZE_NEAREST_NEIGHBOR", half_pixel_centers=True)),
    "bilinear_factor": Case(nn.Upsample(scale_factor=2, mode="bilinear"), only="1.5", refused=True),
    "corners": Case(nn.UpsamplingBilinear2d(size=16), gets("RESIZE_BILINEAR", half_pixel_centers=True), "1.5"),
    "pad_value": Case(lambda x: torch.constant_pad_nd(x, (1, 1), 2.0)),
    "crop": Case(lambda x: F.pad(x, (-1, 1)), lambda graph: any(bad in str(graph) for bad in ("4294967295", " -1,"))),
    "cast": Case(lambda x: x.relu().to(torch.int32, memory_format=torch.contiguous_format), lacks("CAST")),
    "sum_all": Case(lambda x: x.sum(), gets("REDUCESUM", axis=[])),
    "sum_dtype": Case(lambda x: x.sum(1, dtype=torch.int32), lacks("CAST")),
    "expand": Case(lambda x: x[0, :1].expand(IMAGE), gets("CONCAT", axis=0)),
    "slice": Case(lambda x: x[:, :, -20:3], gets("STRIDEDSLICE", begin=[0, 0, -12, 0])),
    "index": Case(lambda x: x[:, INDEX, INDEX], only="1.5", refused=True),
    "strides": Case(lambda x: x.relu().as_strided((2, 2), (1, 3)).relu()),
    "permute": Case(lambda x: x.permute(0, -1, 1, 2), gets("TRANSPOSE", perm=[0, -1, 1, 2]), "1.5"),
    "smallest": Case(lambda x: x.topk(2, largest=False)),
    "top_indices": Case(
        lambda x: x.topk(2).indices.float(),
        lambda graph: graph["tensors"][graph["operators"][-1]["inputs"][0]]["dtype"] == "FLOAT32",
        "1.5",
    ),
    "split": Case(lambda x: torch.mul(*x.split([2, 2], 1)), has_unwritten_tensors, "1.5"),
    "wide_layer_norm": Case(nn.LayerNorm([8, 8])),
    "bare_norm": Case(nn.GroupNorm(2, 4, affine=False)),
    "group_norm": Case(then_relu(nn.GroupNorm(2, 4)), has_unwritten_tensors),
    "batch_norm": Case(then_relu(nn.BatchNorm2d(4)), has_unwritten_tensors, "1.5"),
    "wide_rms_norm": Case(nn.RMSNorm([8, 8]), lacks("RMSNORM"), "1.6"),
    "hardtanh": Case(nn.Sequential(nn.Conv2d(4, 4, 1), nn.Hardtanh(-2, 2))),
    "gather": Case(lambda x: x.gather(1, torch.zeros(IMAGE, dtype=torch.int64)), gets("GATHER"), "1.6", refused=True),
}


def lowered_without_etx(model, graphs_in):
    etx.get_recipe("samsung/enn-fp16")  # Loads the doubles.
    from executorch.backends.samsung.partition.enn_partitioner import EnnPartitioner

    partitioner = EnnPartitioner([compile_options.gen_samsung_backend_compile_spec("E9955")])
    program = torch.export.export(model, (torch.randn(IMAGE),))
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=_compat.edge_config())
    partitions = get_lowered_backend_modules(edge.exported_program().graph_module)
    return graphs_in(b"".join(partition.processed_bytes for partition in partitions))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.only in (None, RELEASE)])
def test_executorch_still_has_the_fault(sdk, graphs_in, name):
    case = CASES[name]
    # 1.5.1 fails on ceil_mode, and 1.6.0 ignores it.
    if case.fault is None or ("ceil_mode" in name and RELEASE == "1.5"):
        with pytest.raises(Exception) as error:  # noqa: PT011
            lowered_without_etx(Call(case.model).eval(), graphs_in)
        assert any("samsung" in entry.path.parts and "backends" in entry.path.parts for entry in error.traceback)
    else:
        assert any(map(case.fault, lowered_without_etx(Call(case.model).eval(), graphs_in)))


def export(models, **arguments):
    model = Results({name: Call(model) for name, model in models.items()}).eval()
    return etx.export(model, (torch.randn(IMAGE),), "samsung/enn-fp16", verify=False, **arguments)


def test_each_stays_on_the_cpu_and_nothing_else_does(sdk, graphs_in, monkeypatch):
    found, of = set(), hazards.of
    monkeypatch.setattr(hazards, "of", lambda node: [found.add(item.hazard) or item for item in of(node)])
    rewrites = ["common/linears", "common/simplify", "common/conv2d", "samsung/expand-alpha", "samsung/plain-arguments"]
    result = export({name: case.model for name, case in CASES.items()}, skip_passes=rewrites)
    fallback = result.manifest["delegation"]["fallback"]
    on_cpu = {module.partition(".")[0] for entry in fallback for module in entry["modules"]}
    assert on_cpu == {name for name, case in CASES.items() if case.refused or case.only in (None, RELEASE)}
    assert not any(map(has_unwritten_tensors, graphs_in(result.buffer)))
    assert "it has ceil_mode" in next(entry["reason"] for entry in fallback if "avg_pool2d" in entry["op"])
    assert {hazard.operators for hazard in set(hazards.HAZARDS) - found} <= {"gelu", "pad"}  # Those are below.


def test_what_can_be_rewritten_reaches_the_npu(sdk, graphs_in):
    models = {name: CASES[name].model for name in ("nearest_factor", "bilinear_factor", "empty_stride", "permute")}
    models |= {"idle_ceil_mode": nn.MaxPool2d(2, ceil_mode=True), "global_pool": nn.AdaptiveAvgPool2d(1)}
    result = export(models | {"gelu": nn.GELU("tanh")})
    (graph,) = graphs_in(result.buffer)
    assert result.manifest["operators"] == []
    assert gets("RESIZE_NEAREST_NEIGHBOR", upsampling_factor=[2, 2])(graph)
    assert gets("RESIZE_BILINEAR", upsampling_factor=[2, 2], align_corners=False)(graph)
    assert gets("MAXPOOL2D", stride_h=3, stride_w=3)(graph)
    (warning,) = (text for text in result.manifest["warnings"] if "ENN" in text)
    assert "the tanh approximation: ENN will ignore it" in warning
    assert gets("GELU", "approx")(graph)


@pytest.mark.skipif(RELEASE == "1.5", reason="It has no builder for pad")
def test_a_padding_value_in_integers(sdk, graphs_in, monkeypatch):
    def graphs():
        tester = SamsungTester(Call(lambda x: F.pad(x.tanh(), (1, 1), value=0.5)), (torch.randn(IMAGE),))
        return graphs_in(tester.quantize().export().to_edge_transform_and_lower().to_executorch().get_artifact().buffer)

    assert not any(map(has_unwritten_tensors, graphs()))
    monkeypatch.setattr(hazards, "HAZARDS", [])
    assert any(map(has_unwritten_tensors, graphs()))
