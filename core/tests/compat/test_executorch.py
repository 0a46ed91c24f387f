"""These tests fail when ExecuTorch moves a private name that a ``_compat`` uses, or changes a meaning or a message."""

import contextlib
import logging
import subprocess
import sys

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, lowered_backend_module, schema, tensor, to_edge
from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter
from executorch.exir.pass_base import ExportPass
from executorch.runtime import Runtime
from torch import nn

from etx._compat import executorch_compat, executorch_patches, torch_compat
from etx.graph import programs
from etx_builtins.blocks import _compat as blocks
from etx_builtins.checking import _compat as checking
from etx_builtins.control_flow import _compat as control_flow
from etx_builtins.noise import _compat as noise
from etx_builtins.simulation import _compat as simulation
from etx_builtins.workarounds._compat import executorch_patches as workarounds
from etx_builtins.workarounds._compat import segments

X = torch.tensor([[-1.0, 2.0]])


def edge(model):
    return to_edge(torch.export.export(model, (X,)))


def run(buffer, x=X):
    program = Runtime.get().load_program(bytes(buffer))
    return program.load_method("forward").execute([x])[0].clone()


def test_types_and_operators():
    assert executorch_compat.scalar_type(6) == torch.float32
    assert "aten::relu.out" in executorch_compat.kernel_names()
    (node,) = programs.user_outputs(edge(nn.ReLU()).exported_program())
    assert node.target is executorch_compat.edge_operator("aten", "relu")
    assert not torch_compat.is_aten_dialect(node.target)


def test_the_edge_configuration_is_a_copy():
    given = EdgeCompileConfig()
    assert [executorch_compat.edge_config(given, check)._check_ir_validity for check in (False, None)] == [False, True]
    assert executorch_compat.edge_config(given, None) is not given


def test_a_managers_program_can_be_replaced():
    manager = edge(nn.ReLU())
    tanh = executorch_compat.transform(edge(nn.Tanh()).exported_program(), ExportPass())
    assert executorch_compat.with_program(manager, tanh).exported_program() is tanh
    assert manager.exported_program() is not tanh
    executorch_compat.set_program(manager, "forward", tanh)
    buffer = manager.to_executorch().buffer
    assert torch.allclose(run(buffer), X.tanh())
    assert executorch_compat.read_program(buffer).program.execution_plan[0].operators[0].name == "aten::tanh"


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
def test_a_marked_buffer_keeps_its_initial_value(module_of):
    manager = edge(module_of(lambda self, x: self.total.add_(x) + 0, total=torch.full((1, 2), 77.0)))
    executorch_compat.keep_initial_value(manager.exported_program().graph.find_nodes(op="placeholder")[0])
    assert torch.equal(run(manager.to_executorch().buffer), X + 77)


@pytest.mark.filterwarnings("ignore:Attempted to insert")
def test_a_tensor_attribute_becomes_an_input():
    program = edge(nn.ReLU()).exported_program()
    program.graph_module.extra = X
    (relu,) = programs.user_outputs(program)
    with program.graph.inserting_before(relu):
        relu.args = (program.graph.get_attr("extra"),)
    executorch_compat.lift_constant_tensors(program)
    assert not program.graph.find_nodes(op="get_attr")
    assert torch.equal(*program.state_dict.values(), X)


def test_the_first_step_of_lowering_keeps_what_a_partitioner_wants_whole():
    program, config = torch.export.export(nn.Linear(2, 2), (X,)), EdgeCompileConfig()
    converted = blocks.to_edge(program, [XnnpackPartitioner()], config)
    (node,) = programs.user_outputs(converted)
    assert "linear" in str(node.target)
    verifier = blocks.edge_verifier(config)
    assert verifier.dialect == "EDGE"
    verifier().check(converted)


def test_the_weights_of_later_partitions_are_collected():
    model = nn.Linear(2, 2)
    manager, lowered = edge(model), edge(model).to_backend(XnnpackPartitioner()).exported_program()
    executorch_compat.set_program(manager, "forward", lowered)
    control_flow.collect_named_data(manager, lowered)
    assert torch.allclose(run(manager.to_executorch().buffer), model(X))


def test_a_program_that_was_read_can_be_written():
    model = nn.Linear(2, 2)
    file = executorch_compat.read_program(edge(model).to_backend(XnnpackPartitioner()).to_executorch().buffer)
    file.program.constant_buffer = [schema.Buffer(b"")]
    assert torch.allclose(run(simulation.write_program(file)), model(X))


def test_segments_can_be_found_and_moved(module_of):
    model = module_of(lambda self, x: self.linear(x).atan2(self.other), linear=nn.Linear(2, 2), other=X + 5)
    buffer = edge(model).to_backend(XnnpackPartitioner()).to_executorch().buffer
    layout = segments.segment_layout(buffer)
    assert isinstance(layout, segments.SegmentLayout)
    contents = [buffer[layout.base + offset :][:size] for offset, size in layout.segments]
    assert contents[0][layout.constants[-1] :].startswith(model.other.numpy().tobytes())
    assert model.linear.bias.detach().numpy().tobytes() in [contents[index] for index in layout.named]

    offsets = [1024 * index for index in range(len(contents))]
    moved = bytearray(buffer[: layout.base] + b"".join(content.ljust(1024, b"\0") for content in contents))
    segments.move_segments(moved, offsets)
    assert [offset for offset, _ in segments.segment_layout(bytes(moved)).segments] == offsets
    assert torch.equal(run(moved), run(buffer))
    assert segments.segment_layout(edge(nn.ReLU()).to_executorch().buffer) is None


def test_the_thread_count_is_set_for_both_libraries():
    code = """
import torch
from executorch.extension.pybindings.portable_lib import _threadpool_get_thread_count
use_threads(3)
print(_threadpool_get_thread_count(), torch.get_num_threads())
"""
    # The setting is for a whole process, and would break the methods that other tests have loaded.
    code = f"from {checking.__name__} import {checking.use_threads.__name__}{code}"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["3", "3"]


def test_the_message_of_a_missing_kernel(module_of):
    with torch.library._scoped_library("etx_test", "DEF") as library:
        library.define("alone(Tensor x) -> Tensor")
        library.impl("alone", torch.clone, "CompositeExplicitAutograd")
        with pytest.raises(RuntimeError) as raised:
            edge(module_of(lambda _, x: torch.ops.etx_test.alone(x))).to_executorch()
    assert executorch_compat.missing_kernels(raised.value) == ["etx_test::alone"]
    assert executorch_compat.missing_kernels(RuntimeError("'another'")) == []


def test_the_messages_of_the_runtime(capsys):
    with pytest.raises(RuntimeError) as raised:
        run(edge(nn.ReLU()).to_executorch().buffer, torch.ones(1, 3))
    assert executorch_compat.runtime_error_number(raised.value) == 0x10
    assert any(
        line.startswith("Attempted to resize") for line in executorch_compat.runtime_log_lines(capsys.readouterr().err)
    )


def test_rejections_are_heard_only_inside_the_block():
    node, heard = programs.user_outputs(edge(nn.ReLU()).exported_program())[0], []
    with executorch_patches.rejections(lambda _, reason: heard.append(reason)):
        WhyNoPartition(logging.getLogger())(node, "a")
        WhyNoPartitionReporter().report_reject(node, "b")
    WhyNoPartitionReporter().report_reject(node, "c")
    assert heard == ["a", "b"]


def test_a_pass_may_rename_the_symbols_of_a_body(module_of):
    model = module_of(lambda _, x: torch.cond(x.sum() > 0, lambda y: y.sum(), lambda y: -y.sum(), (x[x > 0],)))
    module = torch.export.export(model, (X,)).graph_module
    with executorch_patches.without_comparing_symbols():
        assert ExportPass()(module).graph_module(X)[0] == 2
    with pytest.raises(RuntimeError, match="symbol"):
        ExportPass()(module)


def test_strides_that_depend_on_values_are_ordered(module_of):
    program = torch.export.export(module_of(lambda _, x: x.new_ones(x[x > 0].numel(), x[x < 0].numel())), (X,))
    rows, columns = programs.user_outputs(program)[0].meta["val"].shape
    with workarounds.ordering_any_strides():
        assert tensor.dim_order_from_stride((1, rows * columns, columns)) == (1, 2, 0)
    with pytest.raises(RuntimeError):
        tensor.dim_order_from_stride((1, rows * columns, columns))


@pytest.mark.skipif(not hasattr(lowered_backend_module, "legalize_graph"), reason="this ExecuTorch does not sort")
def test_sorting_leaves_the_output_last():
    def last_after_sorting():
        graph = torch.fx.Graph()
        x = graph.placeholder("x")
        graph.call_function(torch.neg, (graph.call_function(torch.neg, (x,)),))
        graph.output(x)
        return list(lowered_backend_module.legalize_graph(torch.fx.GraphModule({}, graph)).graph.nodes)[-1].op

    with workarounds.sorting_the_output_last():
        assert last_after_sorting() == "output"
    assert last_after_sorting() != "output"


def test_constants_are_lifted_in_a_program_without_inputs(module_of):
    model = module_of(lambda self: (self.layer.bias + 2) * 3, layer=nn.Linear(2, 2))
    with workarounds.lifting_constants_in_order():
        program = to_edge(torch.export.export(model, ())).exported_program()
    assert torch.equal(program.module()(), model())
    with pytest.raises(Exception, match="does not match node name"):
        to_edge(torch.export.export(model, ()))


def test_a_constant_that_a_list_holds_gets_its_own_copy():
    from executorch.exir.backend import utils

    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.row = nn.Parameter(torch.ones(2))

        def forward(self, x):
            return torch.cat([x * self.row, self.row]), x + self.row

    def readers(scope):
        program = torch.export.export(Shared(), (torch.ones(2),))
        with scope:
            utils.duplicate_constant_node(program, "p_row")
        return [len(node.users) for node in program.graph.nodes if node.name.startswith("p_row")]

    if hasattr(utils, "duplicate_constant_nodes"):
        pytest.skip("ExecuTorch 1.6 has mended this.")
    assert readers(contextlib.nullcontext()) == [0, 1, 2]
    assert readers(workarounds.copying_constants_in_lists()) == [1, 1, 1]


def test_serializing_without_tracing_partitions_gives_the_same_bytes():
    def serialize(scope):
        manager, calls = edge(nn.Sigmoid()).to_backend(XnnpackPartitioner()), []
        with scope, pytest.MonkeyPatch.context() as patch:
            original = type(sigmoid).__call__
            patch.setattr(
                type(sigmoid),
                "__call__",
                lambda self, *args, **kwargs: calls.append(self) or original(self, *args, **kwargs),
            )
            return manager.to_executorch().buffer, sigmoid in calls

    sigmoid = executorch_compat.edge_operator("aten", "sigmoid")
    buffer, is_traced = serialize(contextlib.nullcontext())
    assert is_traced
    assert serialize(workarounds.without_tracing_partitions()) == (buffer, False)


def test_a_random_kernel_becomes_a_read_of_a_constant(module_of):
    program = torch.export.export(module_of(lambda _, x: x + torch.rand(2, 2)), (torch.ones(1),))
    table = torch.arange(9.0).numpy()
    edited = noise.with_strided_reads(
        to_edge(program).to_executorch().buffer, {"aten::rand": lambda _: (table, [5, 2])}
    )
    loaded = Runtime.get().load_program(edited)
    assert loaded.load_method("forward").execute([torch.ones(1)])[0].tolist() == [[1, 3], [6, 8]]
