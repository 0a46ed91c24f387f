from importlib.metadata import version

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import etx


@pytest.mark.parametrize(
    "shapes", [{"x": {0: Dim("b", max=8)}}, ({0: Dim("b", max=8)},), {"x": (Dim.DYNAMIC(max=8), None)}]
)
@pytest.mark.parametrize("batch", [1, 3])
def test_a_dynamic_axis_is_verified_at_both_bounds(portable, module_of, shapes, batch):
    model = module_of(lambda self, x: self.layer(x), layer=nn.Linear(4, 2))
    result, program = portable(model, (torch.randn(batch, 4),), dynamic_shapes=shapes)
    assert result.manifest["verification"]["probes"] == ["x of shape [1, 4]", "x of shape [8, 4]"]
    for x in (torch.randn(1, 4), torch.randn(8, 4)):
        assert_close(program(x), model(x))
    with pytest.raises(etx.UsageError, match=r"expected float32 \[1\.\.8, 4\], but got float32 \[9, 4\]"):
        program(torch.randn(9, 4))


@pytest.mark.parametrize("dim", [Dim("b"), Dim.DYNAMIC, Dim.AUTO])
def test_no_upper_bound_is_an_error(portable, module_of, dim):
    with pytest.raises(etx.UsageError, match="Axis 0 of x is dynamic with no upper bound"):
        portable(module_of(lambda _, x: x + 1), (torch.randn(3),), dynamic_shapes={"x": {0: dim}})


def test_an_axis_carries_over_to_the_input_that_must_match(portable, module_of):
    model = module_of(lambda _, x, mask: x * mask)
    _, program = portable(model, (torch.randn(4), torch.ones(4)), dynamic_shapes={"x": {0: Dim("n", max=9)}})
    assert program(torch.ones(9), torch.ones(9)).sum() == 9
    with pytest.raises(etx.UsageError, match="must vary together"):
        program(torch.ones(9), torch.ones(2))


def test_a_derived_axis(portable, module_of):
    n = Dim("n", max=5)
    model = module_of(lambda _, x, y: x + y[1:])
    _, program = portable(model, (torch.randn(3), torch.randn(4)), dynamic_shapes={"x": {0: n}, "y": {0: n + 1}})
    assert program(torch.ones(5), torch.arange(6.0)).tolist() == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: x + 1 if x.shape[0] > 1 else x - 1,
        lambda _, x: x + 1 if x.shape[0] < 6 else x - 1,
        lambda _, x: x + 1 if x.shape[0] != 6 else x - 1,
        lambda _, x: x + 1 if x.shape[0] % 3 != 0 else x - 1,
        lambda _, x: x + torch.ones(4),
    ],
    ids=["one", "large", "middle", "multiple", "fixed"],
)
@pytest.mark.parametrize("dim", [Dim("n", max=8), Dim.DYNAMIC(min=1, max=8)], ids=["named", "hint"])
def test_a_branch_on_a_size_never_gives_a_wrong_program(portable, module_of, forward, dim):
    with pytest.raises((etx.ExportError, etx.VerificationError), match="[Nn]arrow the (dynamic )?range"):
        portable(module_of(forward), (torch.randn(4),), dynamic_shapes={"x": {0: dim}})


def test_a_misspelled_input(portable, module_of):
    with pytest.raises(etx.UsageError, match="Did you mean tokens"):
        portable(module_of(lambda _, tokens: tokens + 1), (torch.ones(3),), dynamic_shapes={"token": {0: Dim("n")}})


def test_a_pass_may_add_operators_and_may_not_fix_an_axis(module_of):
    def padding(_method, program):
        (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
        with program.graph.inserting_before(node):
            node.args = (program.graph.call_function(torch.ops.aten.pad.default, (node.args[0], [0, 0])),)
        return program

    def fixing(_method, program):
        int(program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0])
        return program

    def export(item):
        recipe, shapes = etx.ExportRecipe(pre_edge_transform_passes=[item]), ({0: Dim("b", max=8)},)
        return etx.export(nn.ReLU().eval(), (torch.randn(2, 4),), recipe, dynamic_shapes=shapes)

    assert len(export(padding).manifest["verification"]["probes"]) == 2
    with pytest.raises(etx.ExportError, match="The pass fixing fixed a dynamic axis"):
        export(fixing)


@pytest.mark.parametrize("is_mended", [True, False])
def test_an_empty_tensor_keeps_its_dynamic_axis(portable, module_of, monkeypatch, is_mended):
    def forward(_, x):
        joined = x.new_empty(x.shape[0], 4)
        joined[:, :2], joined[:, 2:] = x, -x
        return joined

    model, x, shapes = module_of(forward), torch.randn(5, 2), ({0: Dim("rows", max=6)},)
    if not is_mended:
        monkeypatch.setattr("etx_builtins.workarounds.empty_tensors.REWRITE", etx.CaptureRewrite([], None))
    if is_mended or not version("executorch").startswith("1.5"):
        assert torch.equal(portable(model, (x[:3],), dynamic_shapes=shapes)[1](x), model(x))
    else:
        with pytest.raises(etx.VerificationError):
            portable(model, (x[:3],), dynamic_shapes=shapes)
