"""The passes of ``xnnpack/int4``, judged on saved programs and on inputs that they never saw."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import etx
from etx_builtins.precision import devices
from etx_plugin_common.fitting import compensation
from etx_plugin_common.simulation import products

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")
VOCABULARY = 8193


def export(model, data, skip=(), **arguments):
    arguments = {"calibration": data, "skip_passes": skip, "verify": False, "options": {"int8_budget": 0}} | arguments
    result = etx.export(model, data[0], "xnnpack/int4", **arguments)
    return etx.Program(result.buffer, result.manifest)


@torch.no_grad()
def sqnr(program, model, x):
    return etx.decibels(float(model(x).square().sum()), float((program(x) - model(x)).square().sum()))


@torch.no_grad()
def heavy_tailed(width, outputs=512, outlier=12.0):
    """Each row has a few huge weights, in columns of its own, so no scaling of the columns helps."""
    layer = nn.Linear(width, outputs)
    layer.weight.normal_().scatter_(1, torch.randint(width, (outputs, 1)), outlier)
    return layer


@pytest.mark.parametrize(("width", "has_samples"), [(128, True), (100, True), (90, False)])
def test_a_rotation_spreads_the_outliers_of_any_width(width, has_samples):
    model, data = nn.Sequential(heavy_tailed(width)).eval(), [(torch.randn(32, width),) for _ in range(12)]
    given = {} if has_samples else {"calibration": None}
    plain, rotated = (export(model, data, skip, **given) for skip in (["common/rotate"], []))
    assert rotated.manifest["delegation"]["fallback"] == []
    for x in (torch.randn(32, width) * 1e4, torch.randn(32, width) / 100 + 1):
        assert sqnr(rotated, model, x) > sqnr(plain, model, x) + 2
    torch.testing.assert_close(rotated(torch.zeros(32, width)), model(torch.zeros(32, width)), atol=0.5, rtol=0)


def test_no_rotation_is_paid_for_if_it_gains_nothing():
    model, data = nn.Sequential(nn.Linear(128, 64)).eval(), [(torch.randn(32, 128),) for _ in range(12)]
    assert export(model, data).manifest["pass_results"]["common/rotate"] == "unchanged"


def test_the_processors_costs_choose_the_block():
    """A narrow layer cannot repay a wide rotation where floats cost much more than 4 bits."""
    model, data = nn.Sequential(heavy_tailed(128, 64, 7.0)).eval(), [(torch.randn(32, 128),) for _ in range(12)]
    sizes = [export(model, data, options={"cpu": cpu}).manifest["bytes"] for cpu in ("armv9", "avx512")]
    assert sizes[0] > sizes[1] + 4 * 16 * 16


def test_a_second_round_of_rounding_gains_on_other_inputs(monkeypatch):
    model, mixing = nn.Sequential(heavy_tailed(96, 256, 5.0)).eval(), torch.randn(96, 96) + torch.randn(96)
    data, x = [(torch.randn(128, 96) @ mixing,) for _ in range(12)], torch.randn(128, 96) @ mixing
    twice = export(model, data, ["common/rotate"])
    monkeypatch.setattr(compensation, "_round_again", lambda *_: None)
    assert sqnr(twice, model, x) > sqnr(export(model, data, ["common/rotate"]), model, x) + 0.1


@pytest.mark.parametrize("width", [7, 513, 1031])
def test_moments_that_are_computed_in_halves_are_the_whole_product(width):
    x = torch.randn(width, 70)
    torch.testing.assert_close(products.gram(x), (x.double() @ x.double().T).float(), rtol=0, atol=1e-4)


def test_a_layer_before_attention_gives_rotated_values_at_no_cost(module_of):
    def forward(self, x):
        values = self.values(x).reshape(-1, 2, 64).transpose(0, 1)
        mixed = torch.bmm((x @ x.T / 8).softmax(-1).expand(2, -1, -1), values)
        return self.out(mixed.transpose(0, 1).reshape(-1, 128))

    model = module_of(forward, values=nn.Linear(32, 128), out=heavy_tailed(128, 64))
    data, x = [(torch.randn(32, 32),) for _ in range(12)], torch.randn(32, 32) * 2
    plain, rotated = (export(model, data, ["common/gptq", *skip]) for skip in (["common/rotate"], []))
    assert rotated.manifest["delegation"] == plain.manifest["delegation"]
    assert sqnr(rotated, model, x) > sqnr(plain, model, x) + 1.5


@torch.no_grad()
def tied(module_of, vocabulary=VOCABULARY):
    """The rows share a large mean, as a trained table's do."""
    table, head = nn.Embedding(vocabulary, 96), nn.Linear(96, vocabulary)
    table.weight.mul_(0.3).add_(torch.randn(96))
    head.weight = table.weight
    return module_of(lambda self, ids: self.head(self.table(ids).roll(7, -1)[:, -1]), table=table, head=head)


@pytest.mark.parametrize("has_samples", [True, False])
def test_a_shortlist_gives_every_logit_and_the_best_in_8_bits(module_of, has_samples):
    model, data = tied(module_of), [(torch.randint(VOCABULARY, (1, 24)),) for _ in range(16)]
    shapes, given = ({1: torch.export.Dim("length", min=1, max=32)},), {} if has_samples else {"calibration": None}
    program = export(model, data, dynamic_shapes=shapes, **given)
    assert program.manifest["bytes"] < 1.3 * VOCABULARY * 96
    for tokens in ([0], [5, VOCABULARY - 1], [77] * 32):
        found, wanted = program(torch.tensor([tokens]))[0], model(torch.tensor([tokens]))[0].detach()
        errors = (found - wanted) / wanted.std()
        assert errors[wanted.topk(32).indices].std() < errors.std() / 3
        assert errors.square().mean().sqrt() < 0.15


def test_a_small_tied_layer_shares_the_tables_8_bits(module_of):
    model, data = tied(module_of, 2000), [(torch.randint(2000, (1, 4)),) for _ in range(4)]
    program = export(model, data)
    assert program.manifest["bytes"] < 1.2 * 2000 * 96
    assert sqnr(program, model, torch.tensor([[3, 2, 1, 1999]])) > 30


@pytest.mark.parametrize("device", ["gpu", "cuda:x", "cuda:99", "CPU", ""])
def test_a_device_that_is_not_here_is_refused_before_loading(cli, device):
    outcome = cli("export", "demo:digits", "-r", "xnnpack/int4", "--fit-on", device, "-o", "a.pte")
    outcome.assert_error(2, "no device")
    assert "Loading the model" not in outcome.err


class Elsewhere(torch.Tensor):
    """A double for a GPU's tensors. As there, no operator mixes one with a CPU tensor, unless that is a number.

    It also has no float64, as Apple's GPUs lack that.
    """

    products = 0

    @staticmethod
    def __new__(cls, values):
        assert values.dtype != torch.float64
        made = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device="meta"
        )
        made.values_here = values
        return made

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        assert all(isinstance(item, cls) or not item.dim() for item in tensors), f"{operator} mixes devices"
        cls.products += "mm" in str(operator)
        kwargs, leaves = dict(kwargs or {}), str((kwargs or {}).get("device")) == "cpu"
        args, kwargs = tree_map_only(cls, lambda item: item.values_here, (args, kwargs))
        result = operator(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))
        return result if leaves else tree_map_only(torch.Tensor, cls, result)


class Move(torch.autograd.Function):
    """To the other device, or back from it."""

    @staticmethod
    def forward(_, x):
        return x.values_here.clone() if isinstance(x, Elsewhere) else Elsewhere(x.detach().clone())

    backward = forward


class MovingElsewhere(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.to and str(args[-1]) in ("cuda", "meta", "cpu"):
            return args[0] if isinstance(args[0], Elsewhere) != (str(args[-1]) == "cpu") else Move.apply(args[0])
        if function in (torch.zeros, torch.eye, torch.arange) and str(kwargs.get("device")) in ("cuda", "meta"):
            return Elsewhere(function(*args, **kwargs | {"device": "cpu"}))
        return function(*args, **kwargs)


@pytest.mark.parametrize("device", ["double", "cuda", "mps"])
def test_fitting_on_another_device_is_as_accurate(module_of, monkeypatch, device):
    if device == "double":
        from etx_plugin_common.fitting import start

        def run(*arguments, usual=start.make_pass, **settings):
            def elsewhere(*given):
                with MovingElsewhere():
                    return usual(*arguments, **settings)(*given)

            return elsewhere

        monkeypatch.setattr(start, "make_pass", run)
        monkeypatch.setattr(devices, "check", lambda _: None)
    elif not (torch.cuda if device == "cuda" else torch.backends.mps).is_available():
        pytest.skip(f"needs a {device} device")
    layers = nn.Sequential(heavy_tailed(64, 256), nn.Tanh(), nn.Linear(256, 32), nn.Linear(32, VOCABULARY))
    model, mixing = module_of(lambda self, x: self.layers(x[-1:]), layers=layers), torch.randn(8, 64) / 40
    data, options = [(torch.randn(1, 8) @ mixing,) for _ in range(80)], {"int8_budget": 0.4}
    here, there = (
        export(model, data, options=options, fit_on=name) for name in ("cpu", device.replace("double", "cuda"))
    )
    assert there.manifest["pass_results"] == here.manifest["pass_results"]
    assert there.manifest["notes"] == here.manifest["notes"] != []
    assert sqnr(there, model, x := torch.randn(1, 8) @ mixing) == pytest.approx(sqnr(here, model, x), abs=1)
    assert Elsewhere.products or device != "double"
