"""The passes that fit a graph to samples, judged on saved programs and on samples that they never saw."""

import pytest
import torch
from torch import nn

import etx

FITTING = ["common/smooth", "common/equalize", "common/gptq"]


def export(model, data, recipe, only=FITTING, **arguments):
    """With no fitting pass but those in ``only``."""
    own = next(spec.passes for spec in etx.list_recipes() if spec.name == f"xnnpack/{recipe}")
    return etx.export(
        model,
        data[0],
        f"xnnpack/{recipe}",
        skip_passes=[name for name in FITTING if name in own and name not in only],
        **{"calibration": data[:-8], "evaluation": data[-8:], "min_sqnr": -10} | arguments,
    )


def sqnr(result):
    return result.manifest["verification"]["sqnr_db"]


def gain(model, data, recipe, only, **arguments):
    plain, fitted = (export(model, data, recipe, names, **arguments) for names in ([], only))
    assert fitted.manifest["delegation"]["fallback"] == plain.manifest["delegation"]["fallback"]
    assert fitted.manifest["delegation"]["delegated_ops"] == plain.manifest["delegation"]["delegated_ops"]
    return sqnr(fitted) - sqnr(plain)


def correlated(count, rows=32, width=64):
    mixing = torch.randn(8, width)
    return [(torch.randn(rows, 8) @ mixing + 0.1 * torch.randn(rows, width),) for _ in range(count)]


def mlp(width=64):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 32)).eval()


@torch.no_grad()
def with_outliers(norm, scaled=True, shifted=False):
    """Two channels are huge after the norm, and the linear hardly reads them."""
    linear = nn.Linear(64, 32, bias=False)
    if scaled:
        norm.weight[:2] *= 100
    if shifted:
        norm.bias[:2] += 200
    linear.weight[:, :2] /= 100
    return nn.Sequential(norm, linear).eval()


@pytest.mark.parametrize(
    "model",
    [lambda: with_outliers(nn.RMSNorm(64)), lambda: with_outliers(nn.LayerNorm(64), scaled=False, shifted=True)],
    ids=["outliers", "means"],
)
def test_smooth_moves_what_is_large_into_the_layer(model):
    assert gain(model(), correlated(24), "int8-dynamic", ["common/smooth"]) > 10


def test_smooth_leaves_channels_that_something_else_reads(module_of):
    model = module_of(lambda m, x: (m.net(x), m.net[0](x) * 2), net=with_outliers(nn.LayerNorm(64)))
    assert export(model, correlated(24), "int8-dynamic").manifest["pass_results"]["common/smooth"] == "unchanged"


def test_a_smoothed_tied_table_is_still_stored_once(module_of):
    table, (norm, _) = nn.Embedding(2048, 64), with_outliers(nn.LayerNorm(64), shifted=True)
    head = nn.Linear(64, 2048, bias=False)
    table.weight.data[:, :2] /= 100
    head.weight = table.weight
    model = module_of(lambda m, ids: m.head(m.norm(m.table(ids).roll(5, -1))), table=table, norm=norm, head=head)
    data = [(torch.randint(2048, (1, 32)),) for _ in range(24)]
    plain, smoothed = (export(model, data, "int8-dynamic", names) for names in ([], FITTING))
    assert sqnr(smoothed) > sqnr(plain) + 6
    assert smoothed.manifest["bytes"] < 1.5 * table.weight.numel()


@pytest.mark.parametrize("recipe", ["int4-grouped", "int4-per-channel"])
def test_gptq_gains_on_each_grid(recipe):
    assert gain(mlp(), correlated(48), recipe, ["common/gptq"]) > 6


@pytest.mark.parametrize("recipe", ["int4-grouped", "int4-per-channel"])
def test_the_layer_that_loses_most_for_its_size_gets_int8(recipe, module_of):
    model = module_of(lambda m, x: m.small(x) + 0.01 * m.large(x), small=nn.Linear(64, 32), large=mlp(1024))
    data = [(torch.randn(32, 64),) for _ in range(16)]
    none, some = (export(model, data, recipe, options={"int8_budget": share}) for share in (0, 0.025))
    assert sqnr(some) > sqnr(none) + 12
    assert some.manifest["bytes"] < none.manifest["bytes"] * 1.025
    assert some.manifest["delegation"]["fallback"] == []
    assert "These layers lose most in 4 bits, and have 8: small." in some.manifest["notes"]


@torch.no_grad()
def uneven_mobile_block():
    """As after folding batch norms: the channels between the layers differ a hundredfold."""
    first, depthwise, last = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 8, 1)
    sizes = torch.logspace(-1, 1, 16)
    for layer in (first, depthwise):
        layer.bias *= sizes
    first.weight *= sizes[:, None, None, None]
    last.weight /= sizes[None, :, None, None]
    return nn.Sequential(first, nn.ReLU(), depthwise, nn.ReLU(), last).eval()


@pytest.mark.parametrize("recipe", ["int8-static", "int8-static-per-tensor"])
def test_equalize_evens_out_the_channels(recipe):
    data = [(torch.randn(1, 3, 12, 12),) for _ in range(24)]
    assert gain(uneven_mobile_block(), data, recipe, ["common/equalize"]) > 12


def test_no_channel_is_rescaled_across_relu6():
    model = uneven_mobile_block()
    model[1] = model[3] = nn.ReLU6()
    data = [(5 * torch.randn(1, 3, 12, 12),) for _ in range(24)]
    assert gain(model, data, "int8-static", FITTING) > -0.5


def test_a_fit_to_too_few_rows_is_not_kept_if_it_is_worse():
    data = [(torch.randn(1, 64),) for _ in range(12)]
    assert gain(mlp(), data, "int4-grouped", FITTING) > -1


def test_results_repeat_exactly():
    model, data = nn.Sequential(with_outliers(nn.LayerNorm(64)), nn.Linear(32, 32)).eval(), correlated(24)
    first, second = (export(model, data, "int4-grouped", verify=False, min_sqnr=None) for _ in range(2))
    assert {first.manifest["pass_results"][name] for name in ("common/smooth", "common/gptq")} == {"changed"}
    assert first.manifest["sha256"] == second.manifest["sha256"]


def test_the_users_module_keeps_its_weights():
    model = with_outliers(nn.LayerNorm(64), shifted=True)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    export(model, correlated(24), "int8-dynamic")
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_without_samples_the_weights_are_only_rounded():
    manifest = etx.export(mlp(), (torch.randn(4, 64),), "xnnpack/int4-grouped").manifest
    assert manifest["pass_results"]["common/gptq"] == "declined"
    assert "--calibrate" in manifest["pass_notes"]["common/gptq"][0]


def test_verifying_on_the_fitted_samples_is_noted():
    notes = export(mlp(), correlated(24), "int4-grouped", evaluation=None).manifest["notes"]
    assert any("Passes saw the samples" in note for note in notes)
    assert not any("Passes saw" in note for note in export(mlp(), correlated(24), "int4-grouped").manifest["notes"])


def test_other_samples_are_another_entry_in_the_cache(cli, tmp_path):
    torch.export.save(torch.export.export(mlp(), correlated(1)[0]), tmp_path / "m.pt2")
    command = ("export", "m.pt2", "-r", "xnnpack/int4-per-channel", "-o", "m.pte")
    found = []
    for _ in range(2):
        torch.save({"input": torch.cat([x for (x,) in correlated(8)])}, tmp_path / "c.pt")
        found.append(cli(*command, "--calibrate", "c.pt", "--no-verify", "--json").json["sha256"])
    assert found[0] != found[1]
