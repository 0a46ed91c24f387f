"""The toolkit, as a plugin's author uses it."""

import operator

import pytest
import torch
from torch import nn
from torch.export import Dim

import etx
from etx import graph
from etx.graph import Rule, make_pass
from etx.testing import check_pass

aten = torch.ops.aten
X = (torch.linspace(-3, 3, 24).reshape(3, 8),)


def operators(result):
    return [graph.op_name(node) for node in result.program.graph.nodes if node.op == "call_function"]


def swish(x):
    return aten.mul.Tensor(x, aten.sigmoid.default(x))


def swish_reversed(x):
    return aten.mul.Tensor(aten.sigmoid.default(x), x)


SILU = Rule([swish, swish_reversed], lambda match: match.add(aten.silu.default, match["x"]))


def test_matches_that_feed_each_other_are_all_rewritten(module_of):
    def forward(_, x):
        x = x * x.sigmoid()
        x = x * x.sigmoid()
        return x.sigmoid().mul_(x)

    result = check_pass(make_pass(SILU), module_of(forward), X, dynamic_shapes=({0: Dim("rows", max=9)},))
    assert (result.status, operators(result)) == ("changed", ["aten.silu.default"] * 3)


@pytest.mark.parametrize(
    "forward",
    [lambda _, x: (x + 1) * x.sigmoid(), lambda _, x: (x * (gate := x.sigmoid()), gate)],
    ids=["another input", "an inner result is read"],
)
def test_what_only_looks_like_the_pattern_is_unchanged(module_of, forward):
    assert check_pass(make_pass(SILU), module_of(forward), X).status == "unchanged"


def test_overlapping_matches_are_rewritten_once(module_of):
    rule = Rule(lambda x: aten.neg.default(aten.neg.default(x)), lambda match: match["x"])
    result = check_pass(make_pass(rule), module_of(lambda _, x: x.neg().neg().neg().cos()), X)
    assert operators(result) == ["aten.neg.default", "aten.cos.default"]


def test_a_parameter_matches_a_number_and_an_unnamed_argument_must_have_its_default(module_of):
    rule = Rule(lambda x, n: aten.add.Tensor(x, n), lambda match: match.add(aten.sub.Tensor, match["x"], -match["n"]))
    result = check_pass(make_pass(rule), module_of(lambda _, x: torch.add(x + 2, 3, alpha=5)), X)
    assert operators(result) == ["aten.sub.Tensor", "aten.add.Tensor"]


def test_a_pattern_fits_the_edge_dialect(install, module_of):
    source = """
        @hook
        def get_supported_passes(): return [etx.PassSpec("negs", "", "edge")]

        @hook
        def transform_graph(program, context):
            from torch import ops
            rule = etx.graph.Rule(lambda x: ops.aten.neg.default(ops.aten.neg.default(x)), lambda match: match["x"])
            return etx.graph.make_pass(rule)(program, context)
    """
    install("p", source)
    assert operators(check_pass("p/negs", module_of(lambda _, x: x.cos().neg().neg()), X)) == ["aten.cos.default"]


def test_a_check_says_where_and_why_and_where_narrows_in_silence():
    model = nn.Sequential(*(nn.LeakyReLU(slope) for slope in (0.5, 2, 3, 4, 5, 6)))
    rule = Rule(
        aten.leaky_relu.default,
        lambda match: pytest.fail("It was declined."),
        where=lambda match: match["negative_slope"] > 1,
        check=lambda match: "it is too steep",
    )
    result = check_pass(make_pass(rule), model, X)
    assert (result.status, result.declined) == ("declined", ["1, 2, 3 and 2 more: it is too steep"])


@pytest.mark.parametrize(
    "pattern", [lambda x: x * x.sigmoid(), aten.sigmoid, lambda x, y: aten.neg.default(x), lambda x: x, operator.neg]
)
def test_a_pattern_that_could_never_match_is_an_error(pattern):
    with pytest.raises(etx.ExportError, match="pattern") as raised:
        check_pass(make_pass(Rule(pattern, lambda match: None)), nn.Sigmoid(), X)
    assert raised.value.code == "bad-pattern"


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda match: match.add(aten.sum.default, match["self"]),
        lambda match: match.add(aten.to.dtype, match["self"], torch.float64),
        lambda match: torch.zeros(3, 8),
    ],
)
def test_a_replacement_of_another_shape_or_type_is_an_error(rewrite):
    with pytest.raises(etx.ExportError, match=r"which is torch.float32 \[3, 8\]"):
        check_pass(make_pass(Rule(aten.relu.default, rewrite)), nn.ReLU(), X)


def test_check_pass_sees_a_rule_that_is_wrong_only_on_other_samples_or_sizes(module_of):
    drop_relu = make_pass(Rule(aten.relu.default, lambda match: match["self"]))
    model = module_of(lambda _, x: x.relu() + 1)
    with pytest.raises(AssertionError, match="After the pass, on a probe with a negative constant"):
        check_pass(drop_relu, model, (X[0].abs(),))
    with pytest.raises(AssertionError, match="After the pass, on the given inputs, output differs in 12 of 24"):
        check_pass(drop_relu, model, (X[0].abs(),), samples=[X])

    def divided_by_three(match):
        return match.add(aten.div.Tensor, match.add(aten.sum.dim_IntList, match["self"], [0]), 3)

    with pytest.raises(AssertionError, match=r"x of shape \[1, 8\]"):
        check_pass(
            make_pass(Rule(aten.mean.dim, divided_by_three)),
            module_of(lambda _, x: x.mean(0)),
            X,
            dynamic_shapes=({0: Dim("rows", max=9)},),
        )


def test_constants_are_read_added_and_dropped_and_state_is_none(module_of):
    def forward(self, x):
        self.total[0].add_(1)
        return x / self.divisor + x / self.total

    def as_product(match):
        inverse = match.constants.add("inverse", 1 / match.constants[match["other"]])
        return match.add(aten.mul.Tensor, match["self"], inverse)

    model = module_of(forward, divisor=torch.full((8,), 4.0), total=torch.ones(8))
    rule = Rule(aten.div.Tensor, as_product, where=lambda match: match["other"] in match.constants)
    result = check_pass(make_pass(rule), model, X)
    assert sorted(result.program.state_dict) == ["b_inverse", "total"]
    assert operators(result).count("aten.div.Tensor") == 1
    assert model.divisor.tolist() == [4] * 8


def test_a_graph_that_is_yet_to_be_trained_is_declined_unless_the_pass_takes_it_as_it_is(module_of):
    model, training = module_of(lambda _, x: x * x.sigmoid()), etx.Context(will_train=True)
    statuses = [make_pass(SILU, functional=f)(torch.export.export(model, X), training).status for f in (True, False)]
    assert statuses == ["declined", "changed"]


def test_writes_aliases_and_modules(module_of):
    block = nn.ModuleList([nn.Sequential(nn.ReLU(inplace=True))])
    program = torch.export.export(module_of(lambda self, x: self.blocks[0](x.cos().t()), blocks=block), X)
    cos, view, relu = (node for node in program.graph.nodes if node.op == "call_function")
    assert [graph.aliased(node) for node in (cos, view, relu)] == [None, cos, view]
    assert [graph.written(node) for node in (cos, view, relu)] == [[], [], [view]]
    assert [graph.module_name(node) for node in (cos, relu)] == ["(model)", "blocks.0.0"]
    named = [graph.in_modules(relu, [glob]) for glob in ("blocks", "blocks.*", "*.0.0", "block", "(model)")]
    assert named == [True, True, True, False, False]
    with pytest.raises(etx.UsageError, match=r"(?s)wide block matches no module.*Did you mean blocks\?"):
        graph.check_globs("wide", ["blocks", "block"], program.graph.nodes)
