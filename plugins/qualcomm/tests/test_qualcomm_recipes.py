"""Whole exports, each of which runs on Qualcomm's simulator."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import etx
from etx_builtins.blocks import blockwise
from etx_plugin_qualcomm.lowering import backend

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")
FITTING = ["common/smooth", "common/equalize", "common/gptq"]


def export(model, shape, recipe, count=8, **arguments):
    samples = [(torch.randn(shape),) for _ in range(count)]
    return etx.export(model.eval(), samples[0], f"qualcomm/{recipe}", calibration=samples, **arguments)


def on_cpu(manifest):
    return {entry["op"].split(".")[1]: entry["reason"] for entry in manifest["delegation"]["fallback"]}


def classifier():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 64)
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(64, 10)).eval()


def test_a_saved_program_names_its_chip_and_runs_again(cli, tmp_path):
    model = classifier()
    result = export(model, (1, 3, 8, 8), "int8", options={"soc": "sm8750"})
    manifest, path = result.manifest, result.save(tmp_path / "a.pte")
    assert (manifest["backends"], on_cpu(manifest)) == (["QnnBackend"], {})
    assert (manifest["backend"]["soc"], manifest["backend"]["htp_arch"]) == ("SM8750", "v79")
    assert manifest["backend"]["qnn_version"] in ("2.49.40", "2.51.0")
    assert (manifest["verification"]["status"], manifest["verification"]["runner"]) == ("passed", "qualcomm-simulator")
    assert "SM8750" in cli("inspect", path).out
    cli("bench", path).assert_error(4, "only on qualcomm-simulator", "Time it on the device")
    x = torch.randn(1, 3, 8, 8) / 2
    assert torch.allclose(etx.load(path)(x), model(x), atol=0.02)


@pytest.mark.parametrize("recipe", ["int8", "fp16"])
def test_verification_finds_a_fault_in_the_context_binary(recipe, monkeypatch):
    model, compile_partition = nn.Linear(512, 512), backend._compile
    assert (
        export(model, (4, 512), recipe, 2, skip_passes=FITTING * (recipe == "int8")).manifest["verification"]["sqnr_db"]
        > 30
    )

    def with_other_weights(*arguments):
        binary = compile_partition(*arguments)
        start, count = len(binary) // 2, len(binary) // 8  # Nearly all of the binary is the weight.
        return binary[:start] + binary[start + count : start + 2 * count] + binary[start + count :]

    monkeypatch.setattr(backend, "_compile", with_other_weights)
    with pytest.raises(etx.VerificationError) as caught:
        export(model, (4, 512), recipe, 2, skip_passes=FITTING * (recipe == "int8"))
    assert caught.value.code == "wrong-lowering"


def test_a_graph_that_does_not_compile_is_an_error_with_the_compilers_words(monkeypatch):
    def with_an_unknown_operator(*arguments, translate=backend.translate):
        operators, origins = translate(*arguments)
        layer = next(item for item in operators if item.kind == "Conv2d")
        layer.kind = "Unheard"
        return operators, origins

    monkeypatch.setattr(backend, "translate", with_an_unknown_operator)
    with pytest.raises(etx.ExportError, match=r"SM8650, at aten.linear.default in 0\. It says: \w") as caught:
        export(nn.Sequential(nn.Linear(8, 8)), (2, 8), "fp16", 2)
    assert caught.value.code == "qualcomm/compiler-failed"


def test_two_exports_are_equal_and_leave_other_exports_alone():
    model, x = classifier(), (torch.randn(1, 3, 8, 8),)

    def bytes_of(recipe):
        return etx.export(model, x, recipe, calibration=[x], verify=False).buffer

    portable, first = bytes_of(etx.ExportRecipe()), bytes_of("qualcomm/int8")
    assert (bytes_of(etx.ExportRecipe()), bytes_of("qualcomm/int8")) == (portable, first)


def test_a16w4_halves_a_linear_and_keeps_an_odd_one_in_int8():
    model = nn.Sequential(nn.Linear(1024, 1000), nn.Linear(1000, 8))
    result = export(model, (4, 1024), "a16w4", 2, skip_passes=["common/smooth", "common/gptq"])
    assert 18 < result.manifest["verification"]["sqnr_db"] < 30
    assert len(result.buffer) < 800_000
    assert not on_cpu(result.manifest)


def test_int8_gives_16_bits_to_a_tensor_with_an_outlier():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(10)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    model[4].bias.data[0], model[5].weight.data[:, 0] = 300, 0
    arguments = {"count": 4, "skip_passes": FITTING, "min_sqnr": -10}
    narrow, mixed = (
        export(model, (16, 32), "int8", options={"int16_budget": share}, **arguments) for share in (0, 0.25)
    )
    assert mixed.manifest["verification"]["sqnr_db"] > narrow.manifest["verification"]["sqnr_db"] + 12
    assert "20% of the multiplications have 16-bit activations, in 4, 5." in mixed.manifest["notes"]

    # Without that pass, mending finds the same layers, and asks the quantizer for more bits before it tries float.
    mended = export(model, (16, 32), "int8", skip_passes=["qualcomm/widths", *FITTING]).manifest
    assert "To keep the accuracy, these are given more bits: 4, 5." in mended["notes"]
    assert (on_cpu(mended), mended["delegation"]["partitions"]) == ({}, 1)


def test_boxes_beside_scores_get_16_bits_and_not_float(module_of):
    model = module_of(
        lambda self, x: torch.cat([self.boxes(x) * 100, self.scores(x).sigmoid()], 1),
        boxes=nn.Linear(16, 16),
        scores=nn.Linear(16, 16),
    )
    manifest = export(model, (4, 16), "int8", skip_passes=["qualcomm/widths", *FITTING]).manifest
    assert on_cpu(manifest) == {}


@pytest.mark.parametrize("recipe", ["int8", "fp16"])
def test_a_padded_mask_works_though_no_sample_has_padding(recipe, module_of):
    def forward(self, tokens, mask):
        x = self.norm(self.table(tokens))
        heads = self.project(x).view(1, 8, 2, 16).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(heads, heads, heads, mask.bool()[:, None, None]).transpose(1, 2).flatten(
            2
        )
        return (x * mask[..., None]).sum(1) / mask.float().sum(1, keepdim=True)

    model = module_of(forward, table=nn.Embedding(50, 32), norm=nn.LayerNorm(32), project=nn.Linear(32, 32))
    samples = [(torch.randint(50, (1, 8)), torch.ones(1, 8, dtype=torch.long)) for _ in range(8)]
    padded = [(tokens, (torch.arange(8) < 5).long()[None]) for tokens, _ in samples[:2]]
    manifest = etx.export(model, samples[0], f"qualcomm/{recipe}", calibration=samples, evaluation=padded).manifest
    assert manifest["verification"]["sqnr_db"] > 25
    assert not {"bmm", "_softmax", "addmm"} & on_cpu(manifest).keys()


@pytest.mark.parametrize("recipe", ["a16w8", "fp16"])
def test_keep_float_means_float32_on_the_cpu(recipe):
    manifest = export(classifier(), (1, 3, 8, 8), recipe, 2, keep_float=["5"]).manifest
    assert "float32" in on_cpu(manifest)["addmm"]
    assert manifest["delegation"]["partitions"] == 2


def test_what_would_overflow_float16_stays_in_float32(module_of):
    model = module_of(
        lambda self, x: self.last((self.first(x).abs() * 5 + 12).exp().log()),
        first=nn.Linear(8, 8),
        last=nn.Linear(8, 8),
    )
    manifest = export(model, (4, 8), "fp16").manifest
    assert on_cpu(manifest).keys() == {"exp", "log"}
    assert manifest["verification"]["sqnr_db"] > 50


def test_a_quantized_operator_that_the_npu_refuses_saturates_on_the_cpu():
    """Verification's probes would find it if it did not."""
    model = nn.Sequential(
        nn.ConvTranspose2d(4, 4, 3, groups=2, dilation=2), nn.Conv2d(4, 4, 1), nn.MaxPool2d(2, dilation=2)
    )
    manifest = export(model, (1, 4, 6, 6), "a16w8", 2).manifest
    assert "dilation" in on_cpu(manifest)["max_pool2d_with_indices"]


@pytest.mark.parametrize("recipe", ["a16w8", "fp16"])
def test_a_buffer_keeps_its_state(recipe, module_of):
    def forward(self, x):
        result = self.layer(torch.cat([x, self.state], 1))
        self.state.copy_(result.tanh())
        return result

    manifest = export(module_of(forward, layer=nn.Linear(16, 8), state=torch.zeros(1, 8)), (1, 8), recipe).manifest
    assert manifest["verification"]["coverage"]["calls"] >= 8
    assert manifest["delegation"]["partitions"] == 1


def test_methods_may_have_different_numbers_of_partitions():
    x, layers = (torch.randn(2, 8),), [nn.Linear(8, 8) for _ in range(3)]
    models = {"one": layers[0], "two": nn.Sequential(layers[1], nn.Hardshrink(0.01), layers[2]).eval()}
    samples = {name: [x, (x[0] / 2,)] for name in models}
    manifest = etx.export(models, dict.fromkeys(models, x), "qualcomm/fp16", calibration=samples).manifest
    assert (manifest["verification"]["status"], manifest["delegation"]["partitions"]) == ("passed", 3)


def test_each_side_of_a_branch_is_a_partition(module_of):
    model = module_of(
        lambda self, x: torch.cond(x.sum() > 0, self.a, self.b, (x,)), a=nn.Linear(8, 8), b=nn.Linear(8, 8)
    )
    manifest = export(model, (2, 8), "fp16", 12).manifest
    assert manifest["verification"]["status"] == "passed"
    assert "addmm" not in on_cpu(manifest)


def test_dynamic_shapes_are_refused():
    with pytest.raises(etx.EtxError) as caught:
        export(nn.Linear(8, 8), (4, 8), "fp16", dynamic_shapes=({0: torch.export.Dim("batch", max=8)},))
    assert caught.value.code == "static-shapes-only"


@pytest.mark.parametrize(
    ("recipe", "soc", "words"),
    [
        ("int8", "SM9999", "choose from .*SM8650"),
        ("fp16", "SM8350", "no float16"),
        ("a16w4", "QCM6490", "no weights in blocks"),
    ],
)
def test_a_chip_that_cannot_run_the_recipe_is_refused(recipe, soc, words):
    with pytest.raises(etx.UsageError, match=words):
        etx.get_recipe(f"qualcomm/{recipe}", soc=soc)


def test_equal_layers_keep_their_own_ranges_when_they_are_converted_once(monkeypatch):
    monkeypatch.setattr(blockwise, "_FEWEST_SAVED_NODES", 3)
    joined = []
    monkeypatch.setattr(
        blockwise, "_inline", lambda *given, inline=blockwise._inline: joined.append(1) or inline(*given)
    )
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.LeakyReLU(0.5)) for _ in range(5)))
    for layer in model:
        layer[0].weight.data *= 6
    assert export(model, (4, 16), "a16w8", 2, skip_passes=["common/gptq"]).manifest["verification"]["sqnr_db"] > 35
    assert len(joined) >= 4


def test_a_short_vector_is_normalized_as_well_as_a_long_one(module_of):
    model = module_of(lambda self, x: nn.functional.normalize(self.linear(x)), linear=nn.Linear(64, 384, bias=False))
    samples = [(torch.randn(1, 64) * size,) for size in (1, 30, 0.5, 3)]
    result = etx.export(model, samples[0], "qualcomm/a16w8", calibration=samples, skip_passes=["common/gptq"])
    assert result.manifest["verification"]["sqnr_db"] > 35
