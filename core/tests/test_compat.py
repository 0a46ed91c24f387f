"""Fails when a private name in ``_compat`` moves or changes its meaning."""

import torch
from executorch.exir import to_edge
from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter
from executorch.exir.pass_base import ExportPass
from torch.export import Dim

from etx import _compat
from etx.graph import programs


def traced(module_of):
    model = module_of(lambda _, x: x.to(torch.float64) + 1 if x.shape[0] % 2 == 0 else x)
    return torch.export.export(model, (torch.ones(4),), dynamic_shapes=({0: Dim.DYNAMIC(max=9)},))


def test_sizes_and_guards(module_of):
    program = traced(module_of)
    size = programs.user_inputs(program)[0].meta["val"].shape[0]
    assert _compat.size_hint(size) == 4
    assert _compat.size_expression(size).free_symbols
    assert any("Mod" in str(guard) for guard in _compat.guards(size))
    assert [_compat.dim_hint(dim) for dim in (Dim.AUTO, Dim.DYNAMIC(max=3), Dim("n"))] == ["AUTO", "DYNAMIC", None]


def test_graphs(module_of):
    program = traced(module_of)
    assert program.graph.find_nodes(op="call_function", target=_compat.ASSERT_METADATA)
    assert _compat.schema(programs.user_outputs(program)[0]).name == "aten::add"
    assert _compat.unlift(program)(torch.ones(12)).tolist() == [2] * 12
    with _compat.fake_mode(program.graph):
        assert type(torch.ones(1)).__name__ == "FakeTensor"


def test_executorch():
    assert _compat.scalar_type(6) == torch.float32
    assert not _compat.edge_config(None, False)._check_ir_validity
    edge = to_edge(torch.export.export(torch.nn.ReLU(), (torch.ones(1),))).exported_program()
    assert _compat.transform(edge, ExportPass()).module()(-torch.ones(1)) == 0


def test_rejections_are_heard_only_inside_the_block(module_of):
    import logging

    node, heard = programs.user_outputs(traced(module_of))[0], []
    with _compat.rejections(lambda _, reason: heard.append(reason)):
        WhyNoPartition(logging.getLogger())(node, "a")
        WhyNoPartitionReporter().report_reject(node, "b")
    WhyNoPartitionReporter().report_reject(node, "c")
    assert heard == ["a", "b"]


def test_functional_variants():
    assert _compat.functional_variant("aten", "add", "out")[0] is torch.ops.aten.add.Tensor
    assert _compat.functional_variant("aten", "full", "out")[0] is torch.ops.aten.full.default
    assert _compat.functional_variant("aten", "topk", "values")[2]
