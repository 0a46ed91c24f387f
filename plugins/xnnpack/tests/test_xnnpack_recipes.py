import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import etx

# Those that ExecuTorch has too.
RECIPES = ["fp32", "int8-dynamic", "int8-static", "int8-static-per-tensor", "int4-per-channel", "int4-grouped"]


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 8)).eval()


def samples(*shape, count=8):
    return [(torch.randn(shape),) for _ in range(count)]


def export(model, data, recipe, **arguments):
    return etx.export(model, data[0], f"xnnpack/{recipe}", **{"calibration": data} | arguments)


@pytest.mark.parametrize(
    ("recipe", "sqnr", "most_bytes"),
    [
        *zip(RECIPES, [120, 38, 33, 33, 17, 18], [31_000, 13_000, 13_000, 13_000, 9_000, 9_000], strict=True),
        ("int4", 20, 9_000),
    ],
)
def test_each_recipe_is_delegated_whole_and_has_its_precision(recipe, sqnr, most_bytes):
    manifest = export(mlp(), samples(4, 64), recipe).manifest
    assert manifest["verification"]["sqnr_db"] > sqnr
    assert manifest["bytes"] < most_bytes
    assert (manifest["delegation"]["fallback"], manifest["operators"]) == ([], [])
    assert manifest["quantization"]["weight_share"] == (recipe != "fp32")


def test_executorchs_names_are_aliases():
    from executorch.backends.xnnpack.recipes.xnnpack_recipe_types import XNNPackRecipeType

    assert {etx.get_recipe(kind.value).name for kind in XNNPackRecipeType} == {f"xnnpack/{name}" for name in RECIPES}


@pytest.mark.parametrize("form", ["file", "program", "graph module"])
def test_a_graph_is_quantized_like_a_module(form, tmp_path):
    model, data = mlp(), samples(4, 64)
    program = torch.export.export(model, data[0])
    torch.export.save(program, tmp_path / "m.pt2")
    given = {"file": str(tmp_path / "m.pt2"), "program": program, "graph module": program.module()}[form]
    found, expected = (export(item, data, "int8-static").manifest for item in (given, model))
    assert found["quantization"]["weight_share"] == 1
    assert found["verification"]["sqnr_db"] == expected["verification"]["sqnr_db"]
    with pytest.raises(etx.UsageError, match="no longer has layers"):
        export(given, data, "int4-grouped")


def test_a_decomposed_graph_is_not_left_float_in_silence():
    data = samples(4, 64)
    with pytest.raises(etx.ExportError, match=r"(?s)Nothing was quantized.*run_decompositions"):
        export(torch.export.export(mlp(), data[0]).run_decompositions(), data, "int8-dynamic")


@pytest.mark.parametrize("recipe", ["int4-grouped", "int4-per-channel"])
def test_int4_on_convolutions_is_an_error(recipe):
    with pytest.raises(etx.ExportError, match=r"(?s)Nothing was quantized.*xnnpack/int8-static"):
        export(nn.Conv2d(32, 32, 1), samples(1, 32, 4, 4), recipe)


@pytest.mark.parametrize("recipe", ["int8-static", "int8-dynamic"])
def test_indices_stay_integers(module_of, recipe):
    lookup = module_of(lambda self, i: self.b(self.a(i * 2 + 1)), a=nn.Embedding(20, 16), b=nn.Linear(16, 8))
    assert export(lookup, [(torch.arange(8),)], recipe).manifest["verification"]["sqnr_db"] > 30
    rows = module_of(lambda self, x: self.b(x[torch.arange(2) + 1]), b=nn.Linear(16, 8))
    assert export(rows, samples(4, 16), recipe).manifest["verification"]["sqnr_db"] > 30


@pytest.mark.parametrize("recipe", ["int8-static", "int8-dynamic", "int4-per-channel", "int4-grouped"])
def test_a_dynamic_batch_survives_flatten_and_quantization(module_of, recipe):
    model = module_of(lambda self, x: self.b(self.a(x).flatten(1)), a=nn.Conv2d(2, 8, 3), b=nn.Linear(32, 8))
    result = export(model, samples(1, 2, 4, 4), recipe, dynamic_shapes={"x": {0: Dim("b", max=8)}})
    assert result.manifest["verification"]["probes"] == ["x of shape [1, 2, 4, 4]", "x of shape [8, 2, 4, 4]"]
    assert etx.Program(result.buffer, result.manifest)(torch.randn(5, 2, 4, 4)).shape == (5, 8)


def test_the_callers_buffers_and_mode_are_unchanged_and_state_starts_fresh(module_of):
    model = module_of(
        lambda self, x: (self.net(x), self.count.add_(1).clone()),
        net=nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)),
        count=torch.tensor([10]),
    ).train()
    model.net[1].running_var.fill_(4)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.warns(etx.EtxWarning, match="training mode"):
        result = export(model, samples(1, 2, 6, 6), "int8-static")
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert all(layer.training for layer in model.modules())
    program = etx.Program(result.buffer, result.manifest)
    assert [program(torch.randn(1, 2, 6, 6))[1].item() for _ in range(3)] == [11, 12, 13]


@pytest.mark.parametrize("recipe", ["fp32", "int8-static"])
def test_strided_examples(recipe):
    for model, x in (
        (nn.Conv2d(1, 5, 3), torch.randn(1, 7, 5, 1).permute(0, 3, 1, 2)),
        (nn.Linear(3, 2), torch.randn(3, 4).t()),
    ):
        result = export(model, [(x,)], recipe)
        found = etx.Program(result.buffer, result.manifest)(x)
        torch.testing.assert_close(found, model(x), rtol=0, atol=1e-5 if recipe == "fp32" else 0.05)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([], "empty: it has no sample of input input"),
        ([0, 0], "Input input is all zeros in every calibration sample, from sample 0 to sample 1"),
        ([1, float("nan")], "Input input holds NaN in calibration sample 1"),
        ([1, 2, float("-inf")], "Input input holds Inf in calibration sample 2"),
    ],
)
def test_useless_calibration_data(values, message):
    data = ((torch.full((1, 64), float(value)),) for value in values)
    with pytest.raises(etx.UsageError, match=message):
        export(mlp(), samples(1, 64), "int8-static", calibration=data)


def test_calibration_on_the_example_is_in_the_manifest():
    manifest = export(mlp(), samples(4, 64), "int8-static", calibration="example").manifest
    assert manifest["quantization"]["calibration"] == manifest["verification"]["data"] == "example"


def test_quantization_loss_is_told_from_a_lowering_fault():
    loud = [(x * 100,) for (x,) in samples(4, 64)]
    with pytest.raises(etx.VerificationError, match="cause is quantization loss"):
        export(mlp(), samples(4, 64), "int8-static", evaluation=loud)


@pytest.mark.parametrize("size", [0, -1, True, 33, 16])
def test_a_bad_group_size_is_refused_before_any_work(size):
    with pytest.raises(etx.UsageError, match="32, 64, 96"):
        etx.export("missing.py:model", recipe="xnnpack/int4-grouped", options={"group_size": size})


@pytest.mark.parametrize(("width", "sqnr"), [(38, 18), (37, 38)], ids=["int4", "odd, so int8"])
def test_int4_per_channel_takes_any_width(width, sqnr):
    manifest = export(nn.Linear(width, 5), samples(4, width), "int4-per-channel").manifest
    assert manifest["operators"] == []
    assert sqnr < manifest["verification"]["sqnr_db"] < sqnr + 15


def test_a_misspelled_option():
    with pytest.raises(etx.UsageError, match="Did you mean group_size"):
        etx.get_recipe("xnnpack/int4-grouped", groupsize=64)


def test_a_group_size_that_does_not_divide_a_layer_names_it():
    with pytest.raises(etx.UsageError, match="96 input features of the layer 2"):
        export(mlp(), samples(1, 64), "int4-grouped", options={"group_size": 64})


@pytest.mark.parametrize(
    ("recipe", "norm"),
    [
        pytest.param("int8-static", nn.BatchNorm2d, marks=pytest.mark.slow),
        *((recipe, nn.Identity) for recipe in RECIPES[1:5]),
    ],
)
def test_training_reaches_the_program_and_not_the_callers_model(recipe, norm):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), norm(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)).eval()
    x = torch.randn(8, 1, 4, 4)
    before = model(x).detach()
    target = before.flip(0)

    def train(network):
        optimizer = torch.optim.Adam(network.parameters(), 0.005)
        for _ in range(200):
            optimizer.zero_grad()
            nn.functional.mse_loss(network(x), target).backward()
            optimizer.step()

    result = export(model, [(x,)], recipe, options={"qat": True}, train=train)
    assert (etx.Program(result.buffer, result.manifest)(x) - target).norm() < 0.3 * (before - target).norm()
    assert torch.equal(model(x), before)


def test_training_needs_both_the_option_and_the_function():
    with pytest.raises(etx.UsageError, match="needs a function"):
        export(mlp(), samples(1, 64), "int8-static", options={"qat": True})
    with pytest.raises(etx.UsageError, match="does not train"):
        export(mlp(), samples(1, 64), "int8-static", train=print)


def test_several_quantized_methods():
    models, data = {"a": mlp(), "b": nn.Linear(4, 4)}, {"a": samples(1, 64), "b": samples(1, 4)}
    examples = {name: items[0] for name, items in data.items()}
    manifest = etx.export(models, examples, "xnnpack/int8-static", calibration=data).manifest
    assert [item["sqnr_db"] > 30 for item in manifest["verification"]["outputs"]] == [True, True]


def test_a_fallback_is_traced_to_its_module_with_the_partitioners_reason(module_of):
    model = module_of(lambda self, x: self.pool(self.conv(x)), conv=nn.Conv2d(1, 2, 1), pool=nn.AvgPool2d(3, 1, 1))
    result = export(model, samples(1, 1, 6, 6), "fp32", skip_passes=["xnnpack/pooling"])
    (entry,) = result.manifest["delegation"]["fallback"]
    assert (entry["op"], entry["count"], entry["modules"]) == ("aten.avg_pool2d.default", 1, ["pool"])
    assert "pad" in entry["reason"]


def test_integer_edges_are_refused_where_the_backend_converts():
    recipe, data = etx.get_recipe("xnnpack/int8-static"), samples(4, 64)
    recipe.quantization_recipe.quantized_io = True
    with pytest.raises(etx.ExportError, match="input cannot be made an integer: the backend converts it"):
        etx.export(mlp(), data[0], recipe, calibration=data)


@pytest.mark.parametrize("shape", [(3, 4), (2, 4, 5)])
def test_prelu_on_what_is_no_image(shape):
    layer = nn.PReLU(4)
    layer.weight.data.uniform_(-1, 1)
    assert export(layer, samples(*shape), "fp32").manifest["verification"]["sqnr_db"] > 120


def test_the_same_export_gives_the_same_bytes():
    model, data = mlp(), samples(4, 64)
    assert len({export(model, data, "int8-static", verify=False).buffer for _ in range(2)}) == 1


MEMORY = """
import json, re, sys, numpy, torch, etx
peaks = []
for count in (40, 400):
    numpy.lib.format.open_memmap(f"{count}.npy", "w+", "float32", (count, 1, 3, 384, 384))
    with open(f"{count}.npy", "r+b") as file:
        file.seek(1024)
        file.write(b"?" * 1024)
    model = torch.nn.Conv2d(3, 1, 8, 8)
    etx.export(model, (torch.ones(1, 3, 384, 384),), "xnnpack/int8-static", calibration=f"{count}.npy", verify=False)
    peaks.append(int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]))
print(json.dumps(peaks))
"""


@pytest.mark.slow
def test_calibration_is_streamed(tmp_path):
    """The larger file is 700 MB, about as much as the whole process takes."""
    done = subprocess.run([sys.executable, "-c", MEMORY], cwd=tmp_path, check=True, stdout=subprocess.PIPE)
    few, many = json.loads(done.stdout)
    assert many <= 1.2 * few


def attention_with_near_ties(module_of):
    """At 100 times these samples the softmax picks one key, and 4-bit weights decide which for two of the queries."""

    def attend(self, x):
        query, key, value = (part.reshape(1, 8, 2, 8).transpose(1, 2) for part in self.projection(x).chunk(3, -1))
        return nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(1, 8, 16)

    torch.manual_seed(0)
    return module_of(attend, projection=nn.Linear(16, 48)), samples(1, 8, 16, count=3)


@pytest.mark.parametrize("recipe", ["int4", "int4-per-channel"])
def test_a_near_tie_that_fitting_decides_is_no_fault(module_of, recipe):
    manifest = export(*attention_with_near_ties(module_of), recipe).manifest
    assert "values 100 times as large" in manifest["verification"]["coverage"]["values"]


def test_a_fault_at_large_values_is_found_behind_4_bit_weights(install):
    source = """
        import torch

        @hook
        def get_supported_passes():
            return [etx.PassSpec("clip", "Wrong above 6", "quantized", after=["common/gptq"])]

        @hook
        def transform_graph(program):
            for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
                node.target = torch.ops.aten.relu6.default
            return program
    """
    install("acme", source)
    with pytest.raises(etx.VerificationError, match=r"(?s)100 times as large.*acme/clip"):
        export(mlp(), samples(4, 64), "int4-per-channel", passes=["acme/clip"])
