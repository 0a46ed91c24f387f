"""Valid models of kinds that are often refused. Each program is run on inputs that its export did not see."""

import math

import numpy as np
import pytest
import torch
import torchvision
from torch import nn, rand, randint, randn
from torch.export import Dim
from torch.nn import functional as F

import etx
from etx_plugin_common.pairs import arithmetic

LENGTH = ({1: Dim.DYNAMIC(min=1, max=64)},)
GROUPS = torch.tensor([0, 0, 1, 1, 1, 3, 3, 0])


def export(model, inputs, recipe="xnnpack/fp32", **arguments):
    result = etx.export(model, inputs, recipe, **arguments)
    assert result.manifest["verification"]["status"] == "passed"
    return result, etx.Program(result.buffer, result.manifest)


def assert_same(program, model, *inputs):
    with torch.no_grad():
        torch.testing.assert_close(program(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)


def mask_through_view(_, x):
    keep = x[:, 0] > 0
    first = x[keep].sum(0)
    keep[:3].fill_(False)
    return first - 2 * x[keep].sum(0)


def spectrum(x):
    return torch.stft(x, 64, 16, window=torch.hann_window(64), return_complex=True)


def scatters(_, x):
    by_values = (x[:, :1] > 0).long() + (x[:, 1:2] > 0)
    pairs = [(index.expand(8, 4), kind) for index in (GROUPS[:, None], by_values) for kind in ("amax", "mean", "prod")]
    return [x[:4].scatter_reduce(0, index, x, kind, include_self=own) for index, kind in pairs for own in (False, True)]


def deform(self, x):
    offsets, mask = self.offsets(x).split([36, 18], 1)
    return torchvision.ops.deform_conv2d(x, offsets, self.conv.weight, self.conv.bias, 2, 1, mask=mask.sigmoid())


def transposed(self, x):
    return self.apart(x), self.overlapping(x)


def overlapping_windows(_, x):
    turned = x.t() * 2
    return turned.as_strided((3, 4), (2, 1)), x[1:].as_strided((2, 2), (1, 3))


FUNCTIONS = {
    "a mask that is changed through a view": (mask_through_view, (8, 4), dict),
    "fftshift": (lambda _, x: torch.fft.fftshift(torch.fft.fft(x).abs(), -1), (2, 16), dict),
    "a Hermitian product": (lambda _, x: (spectrum(x) @ spectrum(x).mH).abs(), (256,), dict),
    "scatters that reduce": (scatters, (8, 4), dict),
    "rounding to decimals": (lambda _, x: [x.round(decimals=2), (x * 900).round(decimals=-2)], (16,), dict),
    "antialiasing": (lambda _, x: F.interpolate(x, (9, 31), mode="bicubic", antialias=True), (1, 3, 24, 24), dict),
    "a scale that is rounded": (lambda _, x: F.interpolate(x, scale_factor=0.6, mode="bilinear"), (1, 3, 9, 7), dict),
    "as_strided of a transposed tensor": (overlapping_windows, (4, 5), dict),
    "a deformable convolution": (
        *(deform, (2, 4, 8, 7)),
        lambda: {"offsets": nn.Conv2d(4, 54, 3, 2, 1), "conv": nn.Conv2d(4, 6, 3, groups=2)},
    ),
    "transposed 3-D convolutions": (
        *(transposed, (1, 2, 3, 4, 4)),
        lambda: {"apart": nn.ConvTranspose3d(2, 3, 2, 2), "overlapping": nn.ConvTranspose3d(2, 4, 3, 2, 1, 1, 2)},
    ),
}


@pytest.mark.parametrize(("forward", "sizes", "parts"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_function_of_one_tensor(module_of, forward, sizes, parts):
    model = module_of(forward, **parts())
    _, program = export(model, (randn(sizes) + 1,))
    for x in (randn(sizes), randn(sizes) * 3 - 1):
        assert_same(program, model, x)


def test_a_phase_of_pi_is_no_alarm_and_another_phase_is(module_of, monkeypatch):
    model = module_of(lambda _, x: torch.cat([spectrum(x).abs(), spectrum(x).angle()]))
    _, program = export(model, (randn(1024),))
    x = randn(1024)
    torch.testing.assert_close((program(x) - model(x)).cos(), torch.ones(66, 65))
    monkeypatch.setitem(arithmetic.FORMS, "angle", lambda _, z: z.imag.atan2(-z.real))
    with pytest.raises(etx.VerificationError):
        export(model, (randn(1024),))


def test_a_cosine_stays_between_minus_one_and_one(module_of):
    model = module_of(lambda _, x: (x.cos(), x.sin()))
    _, program = export(model, (randn(64),))
    assert_same(program, model, randn(64) * 1e5)
    assert all(wave.abs().max() <= 1 for wave in program(randn(64) * torch.logspace(7, 30, 64)))


def test_positions_in_bfloat16_keep_their_rounding(module_of):
    def forward(self, x):
        return x + (torch.arange(1000, dtype=x.dtype)[:, None] * self.rates).sin()

    model = module_of(forward, rates=torch.tensor([1, 0.3, 0.01, 0.7]).bfloat16())
    _, program = export(model, (randn(1000, 4).bfloat16(),))
    x = randn(1000, 4).bfloat16()
    torch.testing.assert_close(program(x), model(x), rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: x.sum(1) / x.shape[1] ** 0.5,
        lambda _, x: x * (1 / math.sqrt(x.shape[1])),
        lambda _, x: x.clamp(max=x.shape[1] ** -0.5),
        lambda _, x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT),
    ],
)
def test_the_root_of_a_dynamic_size(module_of, forward):
    _, program = export(model := module_of(forward), (randn(1, 9, 4),), dynamic_shapes=LENGTH)
    for length in (1, 7, 64):
        assert_same(program, model, randn(1, length, 4))


def test_a_convolution_takes_its_whole_range(module_of):
    model = module_of(lambda self, x: self.conv(x), conv=nn.Conv1d(64, 8, 5))
    _, program = export(model, (randn(1, 64, 50),), dynamic_shapes=({2: Dim("length", min=16, max=1024)},))
    assert_same(program, model, randn(1, 64, 1024))


def test_indices_into_an_input_with_a_dynamic_count(module_of):
    model = module_of(lambda _, x, edges: x[edges[0]] - x[edges[1]])
    shapes = ({0: Dim("nodes", min=2, max=200)}, None)
    result, program = export(model, (randn(40, 4), randint(0, 40, (2, 20))), dynamic_shapes=shapes)
    assert "x of shape [2, 4]" in result.manifest["verification"]["probes"]
    assert_same(program, model, randn(200, 4), randint(0, 200, (2, 20)))


@pytest.mark.parametrize("ratio", [2, -1])
def test_boxes_as_an_input_survive_the_probes(module_of, ratio):
    def crop(self, boxes):
        return torchvision.ops.roi_align(self.features, boxes, 3, 1.0, ratio)

    model = module_of(crop, features=randn(1, 4, 32, 32))
    _, program = export(model, (torch.tensor([[0, 2, 3, 20, 25.0]]),))
    assert_same(program, model, torch.tensor([[0, -4, 9.5, 40, 12]]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(module_of, mode):
    def forward(self, x, offsets):
        return self.bag(x), self.padded(x.flatten(), offsets)

    model = module_of(
        forward, bag=nn.EmbeddingBag(30, 8, mode=mode), padded=nn.EmbeddingBag(30, 8, mode=mode, padding_idx=2)
    )
    _, program = export(model, (randint(0, 30, (3, 5)), torch.tensor([0, 4, 9])))
    assert_same(program, model, randint(0, 5, (3, 5)), torch.tensor([0, 0, 14]))


def vocoder(self, x):
    return self.linear(x + 0.5 * torch.randn_like(x)) * torch.rand_like(x)


@pytest.mark.parametrize("recipe", ["xnnpack/fp32", "xnnpack/int8-static"])
def test_noise_is_new_in_each_call_and_the_same_in_verification(module_of, recipe):
    samples = [(randn(500, 8),) for _ in range(8)]
    model = module_of(vocoder, linear=nn.Linear(8, 8))
    result, program = export(model, samples[0], recipe, calibration=None if "fp32" in recipe else samples)
    assert result.manifest["verification"]["sqnr_db"] > (100 if "fp32" in recipe else 18)
    first, second = (program(torch.zeros(500, 8)) for _ in range(2))
    assert (first != second).float().mean() > 0.9
    assert first.std() == pytest.approx(model(torch.zeros(500, 8)).std().item(), rel=0.1)


def test_a_fault_beside_noise_is_found(module_of, install):
    install(
        "louder",
        """
        import torch

        @hook
        def get_supported_passes():
            return [etx.PassSpec("noise", "Twice the noise")]

        @hook
        def transform_graph(program):
            (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.randn.default)
            next(iter(node.users)).update_arg(1, 1.0)
            return program
        """,
    )
    with pytest.raises(etx.VerificationError, match="louder/noise"):
        export(module_of(vocoder, linear=nn.Linear(8, 8)), (randn(50, 8),), passes=["louder/noise"])


def test_a_sampler_draws_by_its_probabilities(module_of):
    model = module_of(lambda _, logits: torch.multinomial(logits.softmax(-1), 1))
    _, program = export(model, (randn(4000, 4),))
    shares = program(torch.tensor([0.1, 0, 0.6, 0.3]).log().expand(4000, 4)).flatten().bincount() / 4000
    assert shares[1] == 0
    torch.testing.assert_close(shares, torch.tensor([0.1, 0, 0.6, 0.3]), atol=0.05, rtol=0)


def test_a_saved_program_with_noise_is_verified_and_compared(cli, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import torch\n"
        "class Noisy(torch.nn.Module):\n"
        "    def forward(self, x): return x + torch.randn_like(x)\n"
        "def model(): return Noisy().eval(), (torch.ones(64),)\n"
    )
    for name, more in (("a.pte", ()), ("b.pte", ("--keep-on-cpu", "*"))):
        assert cli("export", "noisy.py:model", "-r", "xnnpack/fp32", "-o", name, *more).code == 0
    assert cli("verify", "a.pte", "noisy.py:model").code == 0
    assert cli("diff", "a.pte", "b.pte").code == 0


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)).eval()


def test_torchscript_modules_and_files(cli):
    model, x = network(), randn(1, 3, 8, 8)
    result, program = export(torch.jit.trace(model, x), (x,))
    assert not result.manifest["delegation"]["fallback"]
    assert_same(program, model, randn(1, 3, 8, 8))
    torch.jit.script(model).save("model.pt")
    assert cli("export", "model.pt", "--input", "1x3x8x8", "-r", "xnnpack/fp32", "-o", "model.pte").code == 0
    assert_same(etx.load("model.pte"), model, randn(1, 3, 8, 8))


@torch.library.custom_op("valid_models::wave", mutates_args=())
def wave(x: torch.Tensor, size: float) -> torch.Tensor:
    return x.sin() * size


@torch.library.custom_op("valid_models::in_numpy", mutates_args=())
def in_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.tanh(x.numpy()))


wave.register_fake(lambda x, size: torch.empty_like(x))
in_numpy.register_fake(torch.empty_like)
torch.library.define("valid_models::pair", "(Tensor x) -> (Tensor, Tensor)")
torch.library.impl("valid_models::pair", "CPU", lambda x: (x.exp(), x + 1))
torch.library.register_fake("valid_models::pair", lambda x: (torch.empty_like(x), torch.empty_like(x)))


def test_a_custom_operator_is_traced_through_or_named(module_of):
    model = module_of(lambda _, x: torch.ops.valid_models.pair(wave(x, 2.0)))
    assert_same(export(model, (randn(5),))[1], model, randn(5))
    with pytest.raises(
        etx.ExportError, match=r"in_numpy.*a custom operator.*test_valid_models.py, line(.|\n)*torch's operators"
    ):
        export(module_of(lambda _, x: in_numpy(x)), (randn(5),))


def test_the_summary_names_a_slow_operator_and_its_line(module_of):
    def forward(self, x):
        return self.linear(x).tanh().tan()

    result, _ = export(module_of(forward, linear=nn.Linear(4, 1024)), (randn(2048, 4),))
    (note,) = result.manifest["notes"]
    assert note.startswith("tan takes about")
    assert "test_valid_models.py, line" in note
    assert "`return self.linear(x).tanh().tan()`" in note
    assert not export(network(), (rand(64, 3, 8, 8),))[0].manifest["notes"]


def test_the_summary_names_a_slow_operator_inside_a_branch(module_of):
    model = module_of(lambda _, x: x.tanh().tan() if x[0, 0] > 0 else -x)
    notes = export(model, (rand(2048, 1024),))[0].manifest["notes"]
    assert any(note.startswith("tan takes about") for note in notes)


def test_a_video_with_any_number_of_frames():
    model = nn.Sequential(nn.Conv3d(4, 6, 3, 2, padding=1), nn.ReLU(), nn.Conv3d(6, 6, 3, padding="same")).eval()
    result = etx.export(
        model, (randn(2, 4, 7, 6, 6),), "xnnpack/fp32", dynamic_shapes=({2: Dim.DYNAMIC(min=1, max=16)},)
    )
    assert "aten.convolution.default" not in [entry["op"] for entry in result.manifest["delegation"]["fallback"]]
    program = etx.Program(result.buffer, result.manifest)
    for x in (randn(2, 4, frames, 6, 6) for frames in (1, 2, 9, 16)):
        torch.testing.assert_close(program(x), model(x), rtol=1e-4, atol=1e-5)


def test_efficient_sam_leaves_no_large_operator_to_the_portable_kernels():
    from executorch.examples.models.efficient_sam.efficient_sam_core.efficient_sam import build_efficient_sam

    model = build_efficient_sam(48, 1).eval()
    del model.image_encoder.blocks[1:], model.mask_decoder.transformer.layers[1:]
    inputs = torch.rand(1, 3, 1024, 1024), torch.rand(1, 1, 1, 2) * 1024, torch.ones(1, 1, 1)
    result = etx.export(model, inputs, "xnnpack/fp32")
    left = {entry["op"].split(".")[1] for entry in result.manifest["delegation"]["fallback"]}
    assert result.manifest["verification"]["status"] == "passed"
    assert not left & {"index", "native_layer_norm", "native_group_norm", "convolution", "bmm", "_softmax"}, left


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int4-per-channel", "fp16"])
def test_a_branch_that_cannot_run_on_the_example_is_quantized(module_of, recipe):
    def forward(self, x, marks):
        if marks.any():
            chosen = x[marks > 0]
            torch._check(chosen.shape[0] > 0)
            return self.layer(x + chosen.amax(0))
        return x

    model, none, some = module_of(forward, layer=nn.Linear(32, 32)), torch.zeros(6).long(), torch.arange(6) % 2
    evaluation = [(randn(6, 32), marks) for marks in (none, some) * 4]
    _, program = export(model, (randn(6, 32), none), f"xnnpack/{recipe}", evaluation=evaluation)
    found, wanted = program(x := randn(6, 32), some), model(x, some)
    assert 1e-3 * (recipe != "fp16") <= (found - wanted).norm() / wanted.norm() < 0.2
