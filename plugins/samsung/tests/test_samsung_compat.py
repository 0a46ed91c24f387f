"""Fails when a private name in ``_compat`` moves, or when ExecuTorch's source no longer reads as it did."""

import importlib.metadata

import torch
from executorch.exir import to_edge

import etx
from etx_plugin_samsung import _compat
from etx_plugin_samsung.enn import support
from etx_plugin_samsung.phone import kernels


def test_the_operators_read_from_the_source_are_those_that_import_gives(sdk):
    etx.get_recipe("samsung/enn-fp16")
    from executorch.backends.samsung.builders.node_visitor import get_node_visitors
    from executorch.backends.samsung.partition import enn_partitioner

    read = support.read()
    assert set(read.builders) == set(get_node_visitors(None))
    assert read.rewritten == {operator.__name__ for operator in enn_partitioner.SUPPORTED_OPS}
    assert list(read.kept_whole) == list(map(str, enn_partitioner.EnnPartitioner([]).ops_to_not_decompose(None)[0]))


def test_the_pass_manager_is_found_where_there_is_one():
    assert (importlib.metadata.version("executorch") >= "1.6") == _compat.HAS_PASS_MANAGER


def test_attention_is_decomposed_before_quantization(module_of):
    model = module_of(lambda _, x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    quantizer = etx.get_recipe("samsung/preview-a8w8").quantization_recipe.quantizers[0]
    traced = quantizer.transform_for_annotation(torch.export.export(model, (torch.randn(1, 2, 4, 8),)).module())
    assert "scaled_dot_product" not in traced.code


def test_a_native_library_has_the_names_of_its_kernels():
    files = importlib.metadata.files("executorch")
    libraries = [file.locate() for file in files if "quantized" in file.name and file.suffix in (".so", ".dylib")]
    names = [kernels.QUANTIZED, "XnnpackBackend", "aten::add.out", "EnnBackend"]
    assert ["XnnpackBackend"] in [kernels.missing(library, names) for library in libraries]


def test_the_edge_steps_work_without_the_sdk(module_of):
    attention = module_of(lambda _, x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    module = torch.export.export(attention, (torch.randn(1, 2, 4, 8),)).module()
    _compat.decompose_attention(module)
    assert ("scaled_dot_product" in module.code) == _compat.HAS_PASS_MANAGER

    model, x = torch.nn.Conv2d(2, 2, 1), torch.randn(1, 2, 3, 3)
    program = _compat.run_export_passes(torch.export.export(model, (x,)))
    assert torch.allclose(program.module()(x), model(x))
    edge = to_edge(program, compile_config=_compat.edge_config())
    assert edge.exported_program().graph.find_nodes(op="call_function", target=_compat.edge.aten.convolution.default)
    assert _compat.first_plan(edge.to_executorch().buffer).operators[0].name == "aten::convolution"


def test_withheld_nodes_stay_out_of_the_partitions(sdk):
    (partitioner,) = etx.get_recipe("samsung/enn-fp16").lowering_recipe.partitioners
    assert isinstance(partitioner, _compat.WithheldNodes)
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(1, 2, 3, 3),))
    program = to_edge(program, compile_config=_compat.edge_config()).exported_program()
    assert partitioner.generate_partitions(program)
    partitioner.withheld = list(program.graph.nodes)
    assert not partitioner.generate_partitions(program)


def test_the_answers_of_the_device_farm():
    answers = "Device assigned", "Not assigned", "Unassigned", "Waiting to be assigned"
    assert list(map(_compat.farm_has_assigned, answers)) == [True, False, False, False]
