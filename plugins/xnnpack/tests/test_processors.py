import pytest
import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from torch import nn

import etx
from etx.testing import check_pass
from etx_plugin_xnnpack import costs, transform_graph
from etx_plugin_xnnpack.options import FloatOptions
from etx_plugin_xnnpack.workarounds import weight_cache


@pytest.mark.parametrize(
    ("name", "channels", "size", "cpus"),
    [
        ("patches", 256, 8, {"avx2"}),
        ("winograd", 64, 32, {"any", "cortex-a53", "cortex-a76", "avx2", "avx512"}),
        ("winograd", 256, 14, {"any", *costs.TABLE}),
    ],
)
def test_rewrites_are_chosen_by_processor(name, channels, size, cpus):
    model = nn.Sequential(nn.Conv2d(1, channels, 1), nn.ReLU6(), nn.Conv2d(channels, channels, 3, padding=1))

    def is_changed(cpu):
        program = torch.export.export(model, (torch.randn(1, 1, size, size),))
        return transform_graph(name, program, etx.Context(options=FloatOptions(cpu=cpu))).changed

    assert set(filter(is_changed, ["any", *costs.TABLE])) == cpus


def test_every_recipe_takes_a_cpu_and_host_becomes_its_class(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"neon": True, "dot": True, "sme": False})
    specs = [spec for spec in etx.list_recipes() if spec.name.startswith("xnnpack/")]
    assert [spec.options(cpu="host").cpu for spec in specs] == ["cortex-a76"] * 8
    with pytest.raises(etx.UsageError, match="cpu=m1"):
        etx.get_recipe("xnnpack/int4-grouped", cpu="m1")


@pytest.mark.parametrize(("recipe", "products"), [("fp32", 0), ("fp16", 0), ("int8-static", 1)])
def test_a_cameras_image_is_never_transposed(monkeypatch, recipe, products):
    graphs = []
    monkeypatch.setattr(weight_cache, "partitions", lambda context: graphs)
    net = [nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 16)]
    model = nn.Sequential(etx.CameraInput([0.5, 0.4, 0.3], [0.2, 0.25, 0.3]), *net).eval()
    samples = [(torch.randint(256, (1, 12, 16, 3), dtype=torch.uint8),) for _ in range(3)]
    manifest = etx.export(model, samples[0], f"xnnpack/{recipe}", calibration=samples).manifest
    assert manifest["verification"]["sqnr_db"] > (100 if recipe == "fp32" else 30)
    assert not manifest["delegation"]["fallback"]
    (graph,) = graphs
    nodes = [item.xnode_union for item in graph.xnodes]
    moved = [graph.xvalues[node.input_id].xvalue_union for node in nodes if isinstance(node, schema.XNNStaticTranspose)]
    assert not [value for value in moved if 12 in getattr(value, "tensor_value", value).dims]
    assert sum(isinstance(node, schema.XNNMultiply) for node in nodes) == products


def test_a_scale_that_varies_over_the_image_is_not_folded(module_of):
    model = module_of(lambda self, x: self.layer(x * self.gain), layer=nn.Conv2d(3, 4, 3, padding=1))
    for shape, status in (((3, 1, 1), "changed"), ((3, 1, 8), "unchanged")):
        model.register_buffer("gain", torch.rand(shape))
        assert check_pass("common/fold-scales", model, (torch.randn(1, 3, 8, 8),)).status == status
