"""Stages, order, and debug mode."""

import sys

import pytest
import torch
from executorch.exir.pass_base import ExportPass

import etx

PLUGIN = """
SPECS = [{specs}]
ran = []

@hook
def get_supported_passes():
    return [etx.PassSpec(name, "", **more) for name, more in SPECS]

@hook
def transform_graph(name, program):
    import torch
    ran.append(name)
    if name == "wrong":
        for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default
    return None if name == "forgetful" else program
"""


@pytest.fixture
def export(install, module_of):
    def run(specs, recipe=None, **arguments):
        install("p", PLUGIN.format(specs=", ".join(map(repr, specs.items()))))
        arguments.setdefault("passes", [f"p/{name}" for name in specs])
        etx.export(module_of(lambda _, x: x.sin()), (torch.randn(8),), recipe or etx.ExportRecipe(), **arguments)
        return sys.modules["etx_plugin_p"].ran

    return run


def test_order_is_by_stage_then_constraints_then_request(export):
    specs = {"e": {"stage": "edge"}, "q": {"stage": "quantized"}, "b": {"after": ["p/c"]}, "a": {}, "c": {}}
    assert export(specs | {"first": {"before": ["p/a"]}}, verify=False) == ["c", "b", "first", "a", "q", "e"]


def test_a_pass_runs_once_and_only_when_named(export):
    assert export({"a": {"after": ["p/b"]}, "b": {}}, passes=["p/a", "p/a"], verify=False) == ["a"]


def test_a_cycle_is_an_error(export):
    with pytest.raises(etx.UsageError, match="cycle: p/. before p/. before"):
        export({"a": {"after": ["p/b"]}, "b": {"after": ["p/a"]}})


def test_a_misspelled_skip_is_an_error(export):
    with pytest.raises(etx.UsageError, match="Did you mean p/tidy"):
        export({"tidy": {}}, passes=[], skip_passes=["p/tidey"])


def test_a_delegate_pass_that_no_backend_asks_for_is_an_error(export):
    with pytest.raises(etx.ExportError, match="p/inner runs inside a backend"):
        export({"inner": {"stage": "delegate"}}, verify=False)


def test_a_pass_that_returns_nothing_is_named(export):
    with pytest.raises(etx.ExportError, match="p/forgetful returned NoneType"):
        export({"forgetful": {}}, verify=False)


def test_verification_blames_the_pass_that_changed_the_result(export):
    with pytest.raises(etx.VerificationError, match="--skip-pass p/wrong") as raised:
        export({"fine": {}, "wrong": {}, "later": {}})
    assert (raised.value.code, raised.value.pass_name) == ("wrong-pass", "p/wrong")


@pytest.mark.parametrize("argument", ["passes", "skip_passes"])
def test_an_unknown_pass_is_answered_with_its_namesake_under_another_prefix(acme, argument):
    acme()
    with pytest.raises(etx.UsageError, match=r"no pass named acme/gelu.\nDid you mean common/gelu\?") as raised:
        etx.export(torch.nn.ReLU(), (torch.ones(1),), "acme/fp32", **{argument: ["acme/gelu"]})
    assert raised.value.code == "unknown-pass"
    with pytest.raises(etx.UnavailableError, match="There is also common/gelu"):
        etx.export(torch.nn.ReLU(), (torch.ones(1),), "acme/fp32", **{argument: ["absent/gelu"]})


@pytest.mark.parametrize(
    ("edit", "status"),
    [
        ("pass", "unchanged"),
        ("node.args = (node.args[0], 2.0)", "changed"),
        ("node.target = torch.ops.aten.div.Tensor", "changed"),
        ("program.state_dict['bias'] = program.state_dict['bias'].clone()", "changed"),
        ("program.state_dict['bias'].add_(1)", "changed"),
        ("from etx.graph import mark; mark(node, 'acme/wide')", "changed"),
    ],
)
def test_a_pass_that_returns_a_bare_program_has_its_result_found(acme, module_of, edit, status):
    acme(f"""
        @hook
        def transform_graph(program):
            import torch
            (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
            {edit}
            return program
    """)
    model = module_of(lambda self, x: x * 2 + self.bias, bias=torch.ones(1))
    assert (
        etx.export(model, (torch.ones(1),), "acme/fp32", verify=False).manifest["pass_results"]["acme/tidy"] == status
    )


def test_several_edge_passes_each_run_once_in_order():
    ran = []

    class Marks(ExportPass):
        def __init__(self, name):
            super().__init__()
            self.name = name

        def call(self, graph_module):
            ran.append(self.name)
            return super().call(graph_module)

    passes = [Marks("a"), lambda method, program: [Marks("b"), Marks("c")], lambda module: ran.append("d"), Marks("e")]
    recipe = etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(edge_transform_passes=passes))
    etx.export(torch.nn.ReLU(), (torch.randn(4),), recipe, verify=False)
    assert ran == list("abcde")


def test_debug_mode_keeps_each_graph_and_an_etrecord(acme, tmp_path):
    from executorch.devtools import parse_etrecord

    acme()
    recipe = etx.get_recipe("acme/fp32")
    recipe.mode = etx.Mode.DEBUG
    etx.export(torch.nn.Linear(2, 2), (torch.randn(1, 2),), recipe, verify=False).save(tmp_path / "a.pte")
    folder = tmp_path / "a.pte.debug"
    names = " ".join(sorted(path.name for path in folder.iterdir()))
    assert names.index("capture") < names.index("acme-tidy") < names.index("Edge") < names.index("lowering")
    assert parse_etrecord(str(folder / "etrecord.bin")).edge_dialect_program is not None


def test_debug_mode_stops_at_the_pass_that_breaks_the_graph(acme, cli, tmp_path):
    acme("""
        @hook
        def transform_graph(program):
            first, second = [node for node in program.graph.nodes if node.op == "call_function"][:2]
            second.append(first)
            return program
    """)
    outcome = cli("export", "demo:digits", "-r", "acme/fp32", "-o", "a.pte", "--debug")
    assert outcome.code == 1
    assert "acme/tidy" in outcome.err.splitlines()[-2]
    assert "Traceback" in outcome.err
    assert list((tmp_path / "a.pte.debug").glob("*capture.txt"))
