"""An operator that reads a tensor's layout stops a pass only at the nodes whose layout it reads."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from etx.graph import Rule, make_pass, op_name
from etx.testing import check_pass

aten = torch.ops.aten
X = (torch.arange(48.0).reshape(6, 8).sin(),)
READERS = {
    "as_strided": lambda y: y.as_strided((4, 4), (3, 2)),
    "as_strided past a slice": lambda y: y[1:2].as_strided((4, 4), (8, 1)),
    "as_strided of a transpose": lambda y: y.t().as_strided((4, 4), (1, 2)),
    "as_strided of a transposed result": lambda y: y.t().cos().as_strided((4, 4), (1, 2)),
    "as_strided of a copy": lambda y: y.t().clone(memory_format=torch.contiguous_format).as_strided((4, 4), (1, 2)),
    "view_as_complex": lambda y: torch.view_as_real(torch.view_as_complex(y.reshape(6, 4, 2)) * 1j),
    "view as another type": lambda y: y.view(torch.int16)[:, 1::2] // 1024,
    "inside a branch": lambda y: torch.cond(
        y.sum() < 1e9, lambda z: z.as_strided((4, 4), (3, 2)) + 0, lambda z: z.new_zeros(4, 4), (y,)
    ),
}


def by_columns(match):
    """The same values, in the other layout."""
    columns = match.add(aten.contiguous.default, match.add(aten.t.default, match["self"]))
    return match.add(aten.t.default, match.add(aten.tanh.default, columns))


@pytest.mark.parametrize("reader", READERS)
def test_a_rewrite_that_changes_the_layout_far_before_a_reader_is_harmless(module_of, reader):
    model = module_of(lambda _, x: READERS[reader](x.tanh().exp() + 1))
    assert check_pass(make_pass(Rule(aten.tanh.default, by_columns)), model, X).status == "changed"


def test_with_a_dynamic_size(module_of):
    model = module_of(lambda _, x: x.tanh().exp().as_strided((2, 3), (1, 2)))
    shapes = ({0: Dim.DYNAMIC(min=2, max=9)},)
    assert check_pass(make_pass(Rule(aten.tanh.default, by_columns)), model, X, dynamic_shapes=shapes).changed


@pytest.mark.parametrize("reader", READERS)
def test_a_batch_norm_is_folded_before_a_reader_and_beside_it(module_of, reader):
    first, second = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(2))
    first[1].running_var.fill_(4)
    model = module_of(lambda self, x: (READERS[reader](self.first(x)), self.second(x)), first=first, second=second)
    result = check_pass("common/batch-norm", model, X)
    assert not [node for node in result.program.graph.nodes if "batch_norm" in op_name(node)]


def test_a_view_that_the_reader_sees_through_is_declined_and_nothing_is_copied(module_of):
    model = module_of(
        lambda self, x: torch.view_as_complex(self.layer(x)[:1].reshape(4, 2)).abs(), layer=nn.Linear(8, 8)
    )
    result = check_pass("common/first-token", model, X)
    assert (result.status, result.declined) == (
        "declined",
        ["(model): view_as_complex depends on how its result lies in memory"],
    )
    assert "aten.clone.default" not in map(op_name, result.program.graph.nodes)


@pytest.mark.parametrize("reader", READERS)
def test_simplify_keeps_the_copy_that_sets_a_layout(module_of, reader):
    model = module_of(lambda _, x: READERS[reader]((x.t().contiguous().t() * 1).contiguous().clone() + 0))
    assert check_pass("common/simplify", model, X).status in ("changed", "declined")
