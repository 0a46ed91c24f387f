"""These tests fail when a private name in ``_compat`` moves or changes its meaning."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from executorch.backends.arm import _passes, arm_vela
from executorch.backends.arm._passes import arm_pass_manager
from executorch.backends.arm.ethosu.backend import EthosUBackend
from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner, model_converter
from executorch.backends.arm.vgf.backend import VgfBackend
from executorch.backends.cortex_m.target_config import CortexM, CortexMTargetConfig
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.pass_base import PassResult
from torch import nn
from torch._subclasses import FakeTensorMode
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etx
from etx._compat import executorch_compat
from etx.graph import builder
from etx_plugin_arm import _compat

aten = torch.ops.aten
X = torch.linspace(-4, 4, 8)
SPEC = TosaCompileSpec("TOSA-1.0+INT")


def calls(graph):
    return [node for node in graph.nodes if node.op == "call_function"]


def quantize(model, prepare=lambda quantizer: quantizer.set_global(get_symmetric_quantization_config())):
    prepare(quantizer := TOSAQuantizer(SPEC, use_composable_quantizer=True))
    module = prepare_pt2e(torch.export.export(model, (X,)).module(), quantizer)
    module(X)
    return torch.export.export(convert_pt2e(module), (X,))


def test_our_pass_sees_a_table_in_this_thread_only_and_another_partys_pass_is_kept():
    ran, seen = [], []

    class Theirs(_passes.ArmPass):
        _passes_required_after = frozenset()

        def call(self, graph_module):
            ran.append("theirs")
            return PassResult(graph_module, False)

    def run(program, names):
        ran.extend(names)
        (node,) = program.graph.find_nodes(op="call_function", target=_compat.edge.aten.sigmoid.default)
        with _compat.real_tensors():
            at_zero = _compat.table_function(program, node)(torch.zeros(1)).item()
        seen.append((at_zero, _compat.folded_quantization(node)[1].scale, _compat.gives_int8(node)))
        return program

    def lower():
        to_edge_transform_and_lower(quantize(nn.Sigmoid()), partitioner=[TOSAPartitioner(SPEC)])

    arm_pass_manager.register_pass_insertions_before(_passes.InsertTableOpsPass, [Theirs()])
    try:
        with _compat.passes_inserted(run, ["arm/insert-table"]), ThreadPoolExecutor(1) as other:
            other.submit(lower).result()
            lower()
    finally:
        arm_pass_manager.clear_registered_pass_insertions()
    assert ran == ["theirs", "theirs", "arm/insert-table"]
    assert seen == [(0.5, pytest.approx(1 / 256, rel=0.05), True)]


def test_the_compilers_are_replaced_and_put_back():
    def current():
        return EthosUBackend._compile_tosa_flatbuffer, VgfBackend._compile_tosa_flatbuffer, arm_vela.vela.main

    before, recorded = current(), []
    with (
        _compat.vela_replaced(bytes.upper),
        etx.patch(VgfBackend, "_compile_tosa_flatbuffer", lambda _, tosa, *settings: tosa.title()),
        _compat.converter_observed(lambda *pair: recorded.append(pair)),
    ):
        assert EthosUBackend._compile_tosa_flatbuffer(b"tosa", None) == b"TOSA"
        assert VgfBackend._compile_tosa_flatbuffer(b"tosa", None) == b"Tosa"
    with pytest.raises(EOFError):
        _compat.packed_for_the_runtime(b"")
    assert (current(), recorded) == (before, [(b"tosa", b"Tosa")])


def test_a_converter_that_executorch_does_not_find_is_offered_to_it(tmp_path):
    (converter := tmp_path / "converter").touch(0o755)
    variables = dict(os.environ)
    with (
        etx.patch(model_converter, "find_model_converter_binary", lambda _: None),
        _compat.converter_at(str(converter)),
    ):
        assert str(model_converter.require_model_converter_executable()) == str(converter)
        assert os.environ == variables


def test_a_custom_operator_of_the_vgf_partitioner_can_be_forgotten():
    partitioner, operator = VgfPartitioner(VgfCompileSpec()), _compat.edge.aten.grid_sampler_2d.default
    _compat.forget_custom_operator(partitioner, operator)
    with pytest.raises(KeyError):
        _compat.forget_custom_operator(partitioner, operator)


def test_exact_nodes_are_not_narrowed(module_of):
    def remainders(is_spared):
        module = torch.export.export(module_of(lambda _, x: x % 7), (torch.arange(3),)).module(check_guards=False)
        builder.mark(calls(module.graph)[0], builder._ON_CPU)
        with _compat.sparing_exact_nodes(module) if is_spared else contextlib.nullcontext():
            module = TOSAQuantizer(SPEC).transform_for_annotation(module)
        return module(torch.tensor([2**40 + 1] * 3)).tolist()

    assert remainders(is_spared=True) == [(2**40 + 1) % 7] * 3 != remainders(is_spared=False)


def test_an_operator_can_be_annotated_and_nodes_can_be_chosen(module_of):
    model, config = module_of(lambda _, x: x.lgamma()), get_symmetric_quantization_config()

    def prepare(quantizer, is_known=True):
        if is_known:
            _compat.annotate_like_an_activation(quantizer, aten.lgamma.default)
        _compat.configure_nodes(quantizer, lambda module: iter(calls(module.graph)), config)

    def node_of(program):
        return program.graph.find_nodes(op="call_function", target=aten.lgamma.default)[0]

    assert not _compat.is_marked_quantized(node_of(quantize(model, lambda item: prepare(item, is_known=False))))
    node = node_of(quantize(model, prepare))
    assert _compat.is_marked_quantized(node)
    _compat.mark_as_float(node)
    assert not _compat.is_marked_quantized(node)
    _compat.mark_as_quantized(node)
    assert _compat.is_marked_quantized(node)


def test_the_edge_graph(module_of):
    program = to_edge(torch.export.export(module_of(lambda _, x: x.half()), (X,))).exported_program()
    assert calls(program.graph)[-1].target is _compat.EDGE_CAST
    assert "TABLE" in _compat.backend.tosa.TABLE.default.__name__
    constant = _compat.add_constant(program, "b_table", X)
    assert program.state_dict[program.graph_signature.inputs_to_buffers[constant.name]] is X
    with FakeTensorMode(), _compat.real_tensors():
        assert type(torch.ones(1)) is torch.Tensor


def test_the_cortex_m_operators_and_their_passes():
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager

    _compat.load_cortex_m_operators()
    assert torch.ops.cortex_m.quantized_conv2d
    assert _compat.FOLD_CONVERSIONS in CortexMPassManager.pass_list
    assert [_compat.has_helium(CortexMTargetConfig(cpu=cpu)) for cpu in (CortexM.M55, CortexM.M4)] == [True, False]
    node = torch.fx.Graph().placeholder("x")
    for layout, axes in ((torch.contiguous_format, [-4, -3, -2, -1]), (torch.channels_last, [-4, -2, -1, -3])):
        node.meta["val"] = torch.empty(1, 2, 3, 4, memory_format=layout)
        assert _compat.axes_of_padding(node) == axes


def test_a_convolution_of_integers_takes_a_dilation():
    x, weight = torch.ones(1, 1, 3, 3, dtype=torch.int32), torch.ones(1, 1, 2, 2, dtype=torch.int32)
    with _compat.dilating_integers():
        assert nn.functional.conv2d(x, weight, dilation=2).tolist() == [[[[4]]]]
    with pytest.raises(NotImplementedError):
        nn.functional.conv2d(x, weight, dilation=2)


def test_a_kernels_scratch_memory_is_sized_and_planned(export):
    def planned(extra):
        def sizes(original, kernel, target):
            asked.extend(original(kernel, target))
            return [size + extra for size in original(kernel, target)]

        def resize(original, buffer, size):
            original(buffer, size)
            assert buffer.meta["val"].numel() == size

        with (
            etx.patch(_compat, _compat.scratch_sizes.__name__, sizes),
            etx.patch(_compat, _compat.resize_allocation.__name__, resize),
        ):
            buffer = export(nn.ConvTranspose2d(4, 4, 3), (1, 4, 5, 5), "cortex-m7-int8", verify=False).buffer
        return executorch_compat.read_program(buffer).program.execution_plan[0].non_const_buffer_sizes[1]

    asked = []
    assert planned(0) < 100_000 < planned(100_000)
    assert max(asked) > 0
