"""The three passes, seen in the TOSA of saved programs."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import etx
from etx.testing import Tester
from etx_plugin_arm.arithmetic import tables

SHAPE = (1, 4, 8, 8)
TABLE_OPERATORS = [
    *(torch.ceil, torch.erf, torch.exp, torch.floor, torch.log, torch.reciprocal, torch.rsqrt, torch.sigmoid),
    *(torch.sin, torch.cos, torch.tanh, F.hardsigmoid, F.hardswish, F.gelu, lambda x: F.gelu(x, approximate="tanh")),
    *(lambda x: x**2.5, lambda x: x**3, lambda x: F.elu(x, 0.5)),
]
ALL_PASSES = ["arm/fuse-activations", "arm/insert-rescale", "arm/insert-table"]


@pytest.fixture
def built(monkeypatch):
    """The tables that our pass builds."""
    made, build = [], tables.build
    monkeypatch.setattr(tables, "build", lambda *arguments: made.append(build(*arguments)) or made[-1])
    return made


@pytest.mark.parametrize(("recipe", "dtype", "sqnr"), [("tosa-int8", np.int8, 20), ("tosa-a16w8", np.int16, 27)])
def test_every_table_in_the_flatbuffer_is_ours(export, module_of, tosa_in, built, recipe, dtype, sqnr):
    model = module_of(lambda _, x: [function(x) for function in TABLE_OPERATORS])
    result = export(model, torch.linspace(0.3, 3.7, 999)[None], recipe, skip_passes=["arm/fuse-activations"])
    saved = tosa_in(result.buffer).constants("TABLE", 1, dtype)
    assert len(saved) == len(TABLE_OPERATORS)
    assert {entries.tobytes() for entries in saved} == {table.entries.tobytes() for table in built}
    assert result.manifest["verification"]["sqnr_db"] > sqnr


def test_float_operators_stay(export, tosa_in):
    result = export(nn.Sigmoid(), SHAPE, "tosa-fp32", passes=ALL_PASSES)
    assert (tosa_in(result.buffer).count("SIGMOID"), tosa_in(result.buffer).count("TABLE")) == (1, 0)


@pytest.mark.parametrize("function", [torch.log, torch.rsqrt])
def test_an_int16_table_has_half_the_error_of_executorchs(export, module_of, function):
    x, model = torch.arange(410, 32768)[None] / 4096, module_of(lambda _, x: function(x))
    ours = export(model, x, "tosa-a16w8").manifest["verification"]["max_abs_error"]
    theirs = export(model, x, "tosa-a16w8", skip_passes=["arm/insert-table"])
    assert ours <= theirs.manifest["verification"]["max_abs_error"] / 2


def test_a_reciprocal_across_its_pole_is_a_legal_table(export, module_of, tosa_in):
    x = torch.cat([torch.linspace(-8, -0.2, 99), torch.linspace(0.2, 8, 99)])[None]
    result = export(module_of(lambda _, x: x.reciprocal()), x, "tosa-a16w8")
    (entries,) = tosa_in(result.buffer).constants("TABLE", 1, np.int16)
    assert np.abs(np.diff(entries.astype(int))).max() <= 32767
    assert etx.Program(result.buffer, result.manifest)(torch.full_like(x, -0.01)).isfinite().all()


def test_an_all_zero_int16_table(export, module_of):
    x = torch.rand(1, 8) + 1
    result = export(module_of(lambda _, x: (x * 0.001).floor().abs() * x.sigmoid()), x, "tosa-a16w8")
    assert not etx.Program(result.buffer, result.manifest)(x).any()


CHAINS = {
    "mish": F.mish,
    "written-out mish": lambda x: x * torch.tanh(F.softplus(x)),
    "quick-GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "snake": lambda x: x + torch.sin(x) ** 2,
    "softplus": lambda x: torch.log(1 + torch.exp(x)),
    "branches": lambda x: torch.where(x > 0.2, x.abs().sqrt(), 1 - x * torch.tensor(0.3)),
    "in place": lambda x: (x + 3).clamp_(0, 6).div_(6).mul_(x),
    "through dropout": lambda x: F.dropout(x.tanh(), 0.5, False).square(),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_becomes_one_table(export, between_convolutions, tosa_in, name):
    result = export(between_convolutions(CHAINS[name]), SHAPE)
    found = tosa_in(result.buffer)
    assert [found.count(operator) for operator in ("TABLE", "RESCALE", "MUL", "ADD")] == [1, 2, 0, 0]
    assert result.manifest["delegation"]["partitions"] == 1
    assert result.manifest["verification"]["sqnr_db"] > (25 if name == "branches" else 32)


def test_a_learned_scalar_is_fused_and_a_vector_is_not(export, module_of, tosa_in):
    for size, multiplications in ((1, 0), (8, 1)):
        model = module_of(lambda self, x: (x * self.alpha).sin().exp(), alpha=nn.Parameter(torch.rand(size) + 0.5))
        found = tosa_in(export(model, SHAPE).buffer)
        assert (found.count("TABLE"), found.count("MUL")) == (1, multiplications)


@pytest.mark.parametrize("function", [F.relu, F.relu6, lambda x: x.clamp(min=0), lambda x: x.clip(0, 1)])
def test_a_clamp_after_a_convolution_stays_free(export, between_convolutions, tosa_in, function):
    found = tosa_in(export(between_convolutions(function), SHAPE).buffer)
    assert (len(found.blocks), found.count("TABLE"), found.count("CLAMP")) == (1, 0, 0)


def test_a_chain_ends_at_a_value_that_is_used_elsewhere(export, module_of, tosa_in):
    result = export(module_of(lambda _, x: (middle := (x * 2).sigmoid(), (middle + 1).log())), SHAPE)
    assert tosa_in(result.buffer).count("TABLE") == 2
    assert result.manifest["verification"]["sqnr_db"] > 35


@pytest.mark.parametrize("recipe", ["arm/tosa-int8", "arm/ethos-u55-a16w8"])
def test_a_fused_chain_stage_by_stage(between_convolutions, recipe):
    tester = Tester(between_convolutions(F.mish), (torch.randn(SHAPE),), recipe).quantize().export()
    tester.check_node_count({"etx_arm.pointwise.default": 1, "aten.mish.default": 0})
    tester.to_edge_transform_and_lower().check_not("pointwise").to_executorch().run_method_and_compare_outputs(qtol=2)


@pytest.mark.parametrize("skipped", ALL_PASSES)
def test_each_pass_can_be_skipped(export, between_convolutions, tosa_in, built, skipped):
    model = between_convolutions(CHAINS["quick-GELU"])
    result = export(model, SHAPE, options={"int16_modules": "2"}, skip_passes=[skipped])
    assert result.manifest["verification"]["sqnr_db"] > 30
    assert bool(built) == (skipped != "arm/insert-table")
    assert bool(tosa_in(result.buffer).count("MUL")) == (skipped != "arm/insert-rescale")


def test_the_rescales_between_precisions_are_ours(export, module_of, tosa_in, monkeypatch):
    from etx_plugin_arm.arithmetic import integer
    from etx_plugin_arm.passes import insert_rescale

    checked = []
    monkeypatch.setattr(insert_rescale, "check_rescale", lambda *sides: checked.append(sides[:2]))
    layers = {name: nn.Conv2d(4, 4, 1) for name in ("stem", "wide", "narrow")}
    model = module_of(lambda self, x: (self.wide(y := self.stem(x)), self.narrow(y)), **layers)
    result = export(model, SHAPE, options={"int16_modules": ["wide"]})
    ((source, target),) = checked
    assert (source.dtype, target.dtype) == ("int8", "int16")
    multiplier = integer.multiplier_and_shift(source.scale / target.scale)[0]
    assert [multiplier] in [list(found) for found in tosa_in(result.buffer).constants("RESCALE", 1, np.int32)]
    assert result.manifest["verification"]["sqnr_db"] > 30


def test_rescale_keeps_other_users_drops_identities_and_keeps_a_narrow_range(module_of):
    from executorch.backends.arm.tosa.specification import TosaLoweringContext, TosaSpecification
    from executorch.exir import EdgeCompileConfig, to_edge

    from etx_plugin_arm.passes import insert_rescale

    def forward(_, codes):
        decomposed = torch.ops.quantized_decomposed
        x = decomposed.dequantize_per_tensor(codes, 0.5, 3, -128, 127, torch.int8)
        ranges = ((0.5, 3, -128, 127), (0.25, -7, -128, 127), (0.5, 3, 0, 127))
        return x + 1, *(decomposed.quantize_per_tensor(x, *arguments, torch.int8) for arguments in ranges)

    exported = torch.export.export(module_of(forward), (torch.zeros(4, dtype=torch.int8),))
    program = to_edge(exported, compile_config=EdgeCompileConfig(_check_ir_validity=False)).exported_program()
    with TosaLoweringContext(TosaSpecification.create_from_string("TOSA-1.0+INT")):
        other, same, scaled, narrow = insert_rescale.run(program, etx.Context()).program.graph.output_node().args[0]
    assert "dequantize" in other.args[0].name
    assert same.op == "placeholder"
    assert scaled.args == (same, torch.int8, [2.0], 3, -7)
    assert narrow.args == (same, 0, 127)


def test_exports_do_not_affect_each_other_or_plain_executorch(export, module_of, built, monkeypatch):
    from executorch.backends.arm.recipes.arm_recipe_types import ArmRecipeType
    from executorch.export import ExportRecipe
    from executorch.export import export as plain_export

    x, model = torch.linspace(0.1, 8, 64)[None], module_of(lambda _, x: x.log())

    def plain():
        return plain_export(model, [(x,)], ExportRecipe.get_recipe(ArmRecipeType.TOSA_A16W8)).get_pte_buffer()

    def ours(**arguments):
        return export(model, x, "tosa-a16w8", verify=False, **arguments).buffer

    before, first, without = plain(), ours(), ours(skip_passes=ALL_PASSES)
    with monkeypatch.context() as patch:
        patch.setattr(tables, "build", lambda *_: dataclasses.replace(None))
        with pytest.raises(etx.ExportError, match="arm/insert-table"):
            ours()
    assert plain() == before
    assert len(built) == 1
    assert ours() == first != without


def test_shared_passes_keep_a_product_and_constant_positions_on_the_npu(module_of):
    """A glob may name a module that is folded away."""
    positions = module_of(lambda _: torch.arange(8.0).sin())
    model = module_of(
        lambda m, x: torch.addmm(m.bias, x + m.positions(), m.matrix),
        positions=positions,
        matrix=torch.randn(8, 8),
        bias=torch.randn(8),
    )
    samples = [(torch.randn(4, 8),) for _ in range(4)]
    options = {"int16_modules": "positions"}
    manifest = etx.export(model, samples[0], "arm/tosa-int8", calibration=samples, options=options).manifest
    assert manifest["pass_results"]["common/simplify"] == manifest["pass_results"]["common/linears"] == "changed"
    assert manifest["verification"]["sqnr_db"] > 30
