"""--cpu-recipe gives XNNPACK what another backend leaves, and the saved file is verified with both backends."""

import json
import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import etx

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")
PRODUCTS = ("aten.convolution", "aten.addmm", "aten.mm", "aten.bmm")


def net():
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(64, 32), nn.GELU("tanh"), nn.LayerNorm(32), nn.Linear(32, 6)).eval()


def export(recipe, **arguments):
    samples = [(torch.randn(1, 3, 8, 8),) for _ in range(12)]
    return etx.export(net(), samples[0], recipe, calibration=samples, keep_on_cpu=["[23678]"], **arguments)


def on_portable_kernels(manifest):
    return [entry["op"] for entry in manifest["delegation"]["fallback"]]


def suggestions(manifest):
    return [note for note in manifest["notes"] if "--cpu-recipe" in note]


@pytest.mark.parametrize(
    ("first", "second", "least_db"),
    [
        ("arm/tosa-fp32", "xnnpack/fp32", 100),
        ("arm/tosa-fp32", "xnnpack/fp16", 45),
        ("arm/tosa-fp32", "xnnpack/int8-dynamic", 30),
        ("arm/tosa-int8", "xnnpack/fp32", 22),
        ("arm/tosa-int8", "xnnpack/int8-static", 20),
        ("openvino/fp32", "xnnpack/fp32", 100),
    ],
)
def test_each_backend_takes_its_part(first, second, least_db, tmp_path):
    result = export(first, cpu_recipe=second)
    manifest, delegation = result.manifest, result.manifest["delegation"]
    assert manifest["verification"]["status"] == "passed"
    assert manifest["verification"]["sqnr_db"] > least_db
    assert not [name for name in on_portable_kernels(manifest) if name.startswith((*PRODUCTS, "aten.native_layer"))]
    assert len(delegation["backends"]) == 2
    assert delegation["backends"]["XnnpackBackend"]["partitions"] >= 2
    assert sum(own["delegated_ops"] for own in delegation["backends"].values()) == delegation["delegated_ops"]
    assert (manifest["cpu_recipe"], suggestions(manifest)) == (second, [])
    assert "etx-plugin-xnnpack" in manifest["versions"]
    share = manifest["quantization"]["weight_share"]
    # Of the 3,064 weights, the CPU has a convolution's 576 and a linear's 2,048.
    in_int8 = 440 * ("int8" in first) + {"xnnpack/int8-dynamic": 2048, "xnnpack/int8-static": 2624}.get(second, 0)
    assert share == pytest.approx(in_int8 / 3064, abs=0.005)
    assert etx.load(result.save(tmp_path / "a.pte"))(torch.randn(1, 3, 8, 8)).shape == (1, 6)


def test_it_is_suggested_only_for_a_large_share():
    (note,) = suggestions(export("arm/tosa-fp32", verify=False).manifest)
    # The layers that are kept have 11,264 of the 19,744 multiplications.
    assert 55 <= int(note.split("%")[0].split()[-1]) <= 60
    x = (torch.randn(1, 3, 8, 8),)
    assert not suggestions(etx.export(net(), x, "arm/tosa-fp32", keep_on_cpu="7", verify=False).manifest)
    assert not suggestions(export("xnnpack/fp32", verify=False).manifest)


def test_a_fault_in_the_cpu_partition_is_found(tmp_path):
    model, x = net(), torch.randn(1, 3, 8, 8)
    result = etx.export(model, (x,), "arm/tosa-fp32", keep_on_cpu="6", cpu_recipe="xnnpack/fp32")
    weight = model[6].weight.detach().numpy().tobytes()
    assert result.buffer.count(weight) == 1
    damaged = etx.Program(result.buffer.replace(weight, bytes(len(weight))), result.manifest)
    torch.testing.assert_close(etx.Program(result.buffer, result.manifest)(x), model(x))
    assert not torch.allclose(damaged(x), model(x), atol=1e-2)


class Block(nn.Module):
    """It has attention, state, a branch, a check for NaN and integer arithmetic."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.left, self.right, self.conv = nn.Linear(16, 4), nn.Linear(16, 4), nn.Conv1d(16, 16, 3, padding=1)
        self.norm = nn.GroupNorm(2, 16)
        self.register_buffer("last", torch.zeros(16))

    def forward(self, x, numbers):
        y = self.layer(x.nan_to_num() + self.last)
        y = functional.max_pool2d(self.norm(self.conv(y.mT))[:, :, None], (1, 3), 1, (0, 1))[:, :, 0].mT
        self.last.copy_(y.mean((0, 1)).tanh())
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + 1e-5)
        return torch.cond(x[0, 0, 1] > 0, self.left, self.right, (y,)), numbers * 3 % 7


def test_dynamic_shapes_state_and_branches():
    model, numbers = Block().eval(), torch.tensor([2**40 + 1, -5])
    shapes = ({1: Dim("length", min=2, max=12)}, None)
    result = etx.export(
        model, (torch.randn(1, 5, 16), numbers), etx.ExportRecipe(), cpu_recipe="xnnpack/fp32", dynamic_shapes=shapes
    )
    assert not [name for name in on_portable_kernels(result.manifest) if name.startswith(PRODUCTS)]
    program = etx.Program(result.buffer, result.manifest)
    for length, sign in ((2, 1), (12, -1), (7, 1)):
        x = torch.randn(1, length, 16)
        x[0, 0, :2] = torch.tensor([math.nan, sign])
        with torch.no_grad():
            torch.testing.assert_close(program(x, numbers), model(x, numbers), atol=1e-4, rtol=1e-4)


def test_an_operator_that_reads_memory_sees_the_same_layout(module_of):
    def forward(self, x):
        return self.linear(self.linear(x).T.contiguous().as_strided((3, 4), (2, 1)))

    model, x = module_of(forward, linear=nn.Linear(4, 4)), torch.randn(4, 4)
    result = etx.export(model, (x,), etx.ExportRecipe(), cpu_recipe="xnnpack/fp32")
    assert result.manifest["delegation"]["partitions"] == 2
    torch.testing.assert_close(etx.Program(result.buffer, result.manifest)(x), model(x))


def test_the_first_recipe_is_unchanged_if_it_leaves_nothing():
    model, x = nn.Linear(4, 4).eval(), (torch.randn(1, 4),)
    both = etx.export(model, x, "arm/tosa-fp32", cpu_recipe="xnnpack/fp32", verify=False)
    assert both.buffer == etx.export(model, x, "arm/tosa-fp32", verify=False).buffer
    assert both.manifest["notes"] == ["Nothing was left that xnnpack/fp32 takes."]


@pytest.mark.parametrize(
    ("second", "code", "words"),
    [
        ("xnnpack/fp33", "unknown-recipe", "xnnpack/fp32"),
        ("xnnpack/int4-grouped", "bad-cpu-recipe", "layers of a module"),
        ("arm/tosa-int8", "bad-cpu-recipe", "same plugin"),
        (etx.ExportRecipe(), "bad-cpu-recipe", "no backend"),
    ],
)
def test_an_unfit_recipe_is_refused_before_the_model_is_loaded(second, code, words):
    with pytest.raises(etx.UsageError, match=words) as caught:
        etx.export("missing.py:model", recipe="arm/tosa-fp32", cpu_recipe=second)
    assert caught.value.code == code


def test_the_command_line_and_the_cache(cli, tmp_path):
    path = tmp_path / "a.pte"
    command = [
        "export",
        "demo:digits",
        "-r",
        "arm/tosa-fp32",
        "-o",
        path,
        "--max-samples",
        4,
        "--keep-on-cpu",
        "features.[03]",
    ]
    assert "--cpu-recipe" in cli(*command).out
    assert "XnnpackBackend: " in cli(*command, "--cpu-recipe", "xnnpack/fp32").out
    assert "XnnpackBackend: " in cli(*command, "--cpu-recipe", "xnnpack/fp32", "--debug").out
    assert json.loads(cli("inspect", path, "--json").out)["cpu_recipe"] == "xnnpack/fp32"
    assert cli("verify", path, "demo:digits", "--max-samples", 4).code == 0
