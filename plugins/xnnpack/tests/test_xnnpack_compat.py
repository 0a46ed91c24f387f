"""Fails when a private name in ``_compat`` moves or changes its meaning."""

import importlib.metadata
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge
from torch import nn

import etx
from etx_plugin_xnnpack import _compat


def test_the_skipped_passes_exist():
    assert set(_compat.NEEDS) <= {item.__name__ for item in xnnpack_preprocess.XNNPACKPassManager(None).passes}


@pytest.mark.parametrize("recipe", ["xnnpack/fp32", "xnnpack/int8-static"])
def test_skipping_idle_passes_changes_no_byte(module_of, monkeypatch, recipe):
    def forward(self, x):
        x = nn.functional.interpolate(self.image(x), scale_factor=2, mode="bilinear")
        return self.last(self.line(torch.cat([x] * 6, 1).flatten(2)).cumsum(-1))

    image = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.PReLU())
    model = module_of(forward, image=image, line=nn.Conv1d(12, 2, 3), last=nn.Linear(14, 4))
    inputs, original = (torch.randn(1, 2, 4, 4),), xnnpack_preprocess.XNNPACKPassManager
    usual = etx.export(model, inputs, recipe, calibration=[inputs], verify=False)
    monkeypatch.setattr(_compat, "NEEDS", {})
    assert etx.export(model, inputs, recipe, calibration=[inputs], verify=False).buffer == usual.buffer
    assert xnnpack_preprocess.XNNPACKPassManager is original


def test_the_mended_passes_are_those_that_the_backend_runs():
    mended = {
        _compat.ChannelsLastTaggedReshapePass,
        _compat.Conv1dUnsqueezePass,
        _compat.DecomposeBatchNorm,
        _compat.FuseActivationPass,
        _compat.InsertPadQDQPass,
        _compat.RemoveCloneOps,
    }
    assert mended <= set(xnnpack_preprocess.XNNPACKPassManager(None).passes)
    assert _compat.has_tanh_gelu() == (importlib.metadata.version("executorch") >= "1.6")


def test_the_operators_are_those_that_conversion_makes(module_of):
    model = module_of(lambda _, x: (x.softmax(0).relu().half(), x.clone()))
    program = torch.export.export(model, (torch.ones(2),))
    assert _compat.ATEN_CAST in {node.target for node in program.run_decompositions().graph.nodes}
    targets = {node.target for node in to_edge(program).exported_program().graph.nodes}
    assert {_compat.EDGE_SOFTMAX, _compat.edge.relu.default, _compat.EDGE_CAST, _compat.EDGE_CLONE} <= targets
    assert _compat.EDGE_CONVERT(torch.ones(1), torch.float16).dtype == torch.float16


def test_the_clone_between_two_outputs_is_kept(module_of):
    def outputs(remove_clones):
        model = module_of(lambda _, x: (y := x.relu(), y.clone()))
        module = to_edge(torch.export.export(model, (torch.ones(2),))).exported_program().graph_module
        return set(remove_clones(module).graph_module.graph.output_node().args[0])

    assert [len(outputs(kind())) for kind in (_compat.DistinctOutputs, _compat.RemoveCloneOps)] == [2, 1]


def test_lowering_is_observed_in_this_thread_only():
    def lower():
        edge = to_edge(torch.export.export(nn.Sigmoid(), (torch.ones(2),)))
        return edge.to_backend(XnnpackPartitioner()).to_executorch().buffer

    started, finished = [], []
    with _compat.lowering(started.append, {}, lambda graph, _: finished.append(graph)), ThreadPoolExecutor(1) as other:
        assert other.submit(lower).result() == lower()
    assert (len(started), [len(graph.xnodes) for graph in finished]) == (1, [1])
