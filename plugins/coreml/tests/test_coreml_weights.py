"""The quantized recipes store integers in the payload, and round them better than to nearest."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import etx

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")
FITTING = ["common/smooth", "common/rounding", "common/gptq"]


def text_model(module_of):
    def forward(self, tokens):
        return self.head(self.down(self.up(self.norm(self.table(tokens))).relu()))

    table, head = nn.Embedding(64, 64), nn.Linear(64, 64)
    head.weight = table.weight
    layers = {"norm": nn.LayerNorm(64), "up": nn.Linear(64, 512), "down": nn.Linear(512, 64)}
    return module_of(forward, table=table, head=head, **layers)


@pytest.mark.parametrize(
    ("recipe", "options", "bytes_each"),
    [("int8", {"target": 16}, 1), ("int8", {"target": 18}, 1), ("int4", {}, 0.6), ("int4", {"group_size": 0}, 0.55)],
)
def test_weights_are_stored_as_integers_and_a_tied_one_once(export, module_of, recipe, options, bytes_each):
    from etx_plugin_coreml.package import Package

    saved = export(text_model(module_of), [(torch.randint(64, (1, 8)),) for _ in range(4)], recipe, options=options)
    assert saved.manifest["verification"]["status"] == "passed"
    assert (saved.manifest["quantization"]["weight_share"], saved.delegation["partitions"]) == (1, 1)
    assert (
        len(Package.from_bytes(saved.payloads[0]).weights) < bytes_each * (2 * 512 + 64) * 64 + 4500
    )  # Scales and biases.


def test_int8_leaves_a_table_in_float_unless_asked(export):
    model, samples = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 32)), [(torch.arange(8),)] * 2
    options = [{}, {"quantize_embeddings": True}]
    found = (export(model, samples, "int8", options=given, verify=False).manifest for given in options)
    assert [manifest["quantization"]["weight_share"] for manifest in found] == [0.5, 1]


def test_rounding_gains_without_samples(export, sqnr):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 8, 1)).eval()
    picture = F.interpolate(torch.rand(1, 3, 6, 6), scale_factor=4, mode="bilinear")
    ours, plain = (
        sqnr(model(picture), export(model, [(picture,)], "int8", calibration=None, skip_passes=skipped).load()(picture))
        for skipped in ([], FITTING)
    )
    assert ours > plain + 3


def test_fitting_gains_with_samples(export):
    mixing = torch.randn(6, 64)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32)).eval()
    samples = [(torch.randn(32, 6) @ mixing,) for _ in range(16)]
    ours, plain = (
        export(model, samples[:12], "int4", evaluation=samples[12:], skip_passes=skipped).manifest["verification"]
        for skipped in ([], FITTING)
    )
    assert ours["sqnr_db"] > plain["sqnr_db"] + 3


def test_a_layer_that_core_ml_refuses_gets_float_weights_on_the_cpu(export):
    saved = export(nn.Linear(32, 32), [(torch.randn(1, 1, 2, 1, 2, 32),)] * 2, "int4", skip_passes=FITTING)
    assert saved.manifest["verification"]["status"] == "passed"


def test_a_graph_that_was_quantized_with_pt2e_keeps_its_numbers(export):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    samples = [(torch.randn(1, 3, 8, 8),) for _ in range(4)]
    model = torch.export.export(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval(), samples[0])
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))
    observed = prepare_pt2e(model.module(), quantizer)
    for sample in samples:
        observed(*sample)
    saved = export(torch.export.export(convert_pt2e(observed), samples[0]), samples, "int8")
    assert (saved.delegation["partitions"], saved.reasons) == (1, {})
    assert saved.manifest["verification"]["status"] == "passed"


@pytest.mark.parametrize(
    ("recipe", "target", "advice"), [("int4", 17, "18 or 26"), ("int8", 15, "16, 17"), ("fp16", 19, "15, 16")]
)
def test_a_target_that_cannot_work_is_refused_before_the_model_is_loaded(cli, recipe, target, advice):
    cli("export", "missing.py:model", "-r", f"coreml/{recipe}", "-O", f"target={target}", "-o", "a.pte").assert_error(
        2, advice
    )


def test_with_nothing_to_quantize_the_floor_is_that_of_float16(module_of):
    samples = [(torch.randn(4, 8),) for _ in range(2)]
    with pytest.warns(etx.EtxWarning, match="Nothing was quantized"):
        result = etx.export(
            module_of(lambda self, x: (x + 30).tanh() * (x + 9) - 9), samples[0], "coreml/int8", calibration=samples
        )
    assert result.manifest["verification"]["min_sqnr_db"] == 25


def test_the_pass_stays_within_a_step_of_int8():
    from etx.testing import check_pass

    model, x = nn.Linear(32, 16), torch.randn(8, 32)
    assert check_pass("coreml/weights", model, (x,), recipe="coreml/int8", atol=0.02).changed
    with pytest.raises(AssertionError, match="differs"):
        check_pass("coreml/weights", model, (x,), recipe="coreml/int4", atol=0.02)


def test_inputs_that_are_silent_in_a_few_rows_keep_their_weights(export, sqnr):
    model, loud = nn.Linear(512, 64), torch.where(torch.arange(512) < 32, 1, 1e-3)
    row = torch.randn(1, 512)
    samples = [((row + torch.randn(1, 512) / 8) * loud,) for _ in range(8)]
    fitted, rounded = (
        export(model, samples, "int8", verify=False, skip_passes=skipped).load() for skipped in ([], ["common/gptq"])
    )
    others = torch.randn(20, 1, 512)
    after, before = (sqnr(model(others), torch.stack(list(map(run, others)))) for run in (fitted, rounded))
    assert after > before - 1


def test_a_fit_to_few_subjects_is_no_worse_on_others(export, sqnr):
    """Like crops of four photographs, the samples have many rows, which show few of the directions that others have."""

    def subject():
        mean, details = torch.randn(128), torch.randn(8, 128) / 4
        return lambda: mean + torch.randn(200, 8) @ details + torch.randn(200, 128) / 10

    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128)).eval()
    for layer in model[::2]:
        layer.weight.data = torch.randn(128, 128) / 8
    samples = [(crop(),) for crop in [subject() for _ in range(4)] * 3]
    fitted, rounded = (
        export(model, samples, "int8", verify=False, skip_passes=skipped).load() for skipped in ([], ["common/gptq"])
    )

    def gain(inputs):
        expected = torch.cat([model(x) for x in inputs])
        after, before = (sqnr(expected, torch.cat([run(x) for x in inputs])) for run in (fitted, rounded))
        return after - before

    assert gain([x for (x,) in samples]) > 2
    assert gain([subject()() for _ in range(20)]) > -0.5
