"""These tests fail when torch moves a private name that a ``_compat`` uses, or changes its meaning or a message."""

import collections
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim

from etx._compat import torch_compat, torch_patches
from etx.graph import programs, writes
from etx_builtins.control_flow import _compat as control_flow
from etx_builtins.diagnostics import _compat as diagnostics
from etx_builtins.generation import _compat as generation
from etx_builtins.guards import _compat as guards
from etx_builtins.models import _compat as models
from etx_builtins.workarounds._compat import torch_patches as workarounds
from etx_plugin_common import _compat as common

aten = torch.ops.aten


@pytest.fixture
def trace(module_of):
    """``trace(function)`` exports a function of four ones. With ``dim``, their number is dynamic."""

    def export(function, dim=None, **parts):
        model = module_of(lambda self, x: function(x), **parts)
        return torch.export.export(model, (torch.ones(4),), dynamic_shapes=dim and ({0: dim},))

    return export


def given(program):
    return programs.user_inputs(program)[0].meta["val"]


def returned(program):
    return programs.user_outputs(program)[0].meta["val"]


def targets(program):
    return {node.target for node in program.graph.nodes}


def test_containers():
    one, pair = torch.ones(1), collections.namedtuple("pair", "a b")
    assert (torch_compat.registered_leaves(pair(1, [2])), torch_compat.registered_leaves(object())) == ([1, 2], None)
    assert torch_compat.map_tensors(len, {"a": [one, "x"]}) == {"a": [1, "x"]}
    assert torch_compat.map_instances(str, str.upper, {"a": [1, "x"]}) == {"a": [1, "X"]}
    leaves, spec = torch_compat.flatten({"a": (1, 2)})
    assert (leaves, torch_compat.unflatten([3, 4], spec)) == ([1, 2], {"a": (3, 4)})


def test_a_flat_call_graph_is_that_of_a_model_of_tuples(trace):
    (ours,), theirs = torch_compat.flat_call_graph(["x"], 2), trace(lambda x: (x + 1, x + 2)).module_call_graph[0]
    assert ours == theirs


def test_sizes_and_guards(trace):
    program = trace(lambda x: x + 1 if x.shape[0] ** 2 != 49 else x, Dim.DYNAMIC(min=3, max=99))
    size = given(program).shape[0]
    assert (torch_compat.size_hint(size), torch_compat.typical_size(2 * size)) == (4, 8)
    assert (torch_compat.size_range(size), torch_compat.size_range(5)) == ((3, 99), (5, 5))
    assert torch_compat.translated_size(2 * size + 1, [(size, 10)]) == 21
    guard = next(guard for guard in guards.guards(size) if "49" in str(guard))
    symbol = torch_compat.size_expression(size)
    assert [guards.is_always_true(guard, {symbol: ends}) for ends in ((8, 99), (2, 99))] == [True, False]
    assert [torch_compat.dim_hint(dim) for dim in (Dim.AUTO, Dim.DYNAMIC(max=3), Dim("n"))] == ["AUTO", "DYNAMIC", None]


def test_sizes_that_depend_on_values(trace):
    program = trace(lambda x: x[x > 0], Dim.DYNAMIC)
    assert list(map(torch_compat.depends_on_values, (given(program), returned(program)))) == [False, True]
    assert torch_compat.typical_size(returned(program).shape[0]) == 3
    assert torch_compat.size_range(given(program).shape[0])[1] is None
    assert torch_compat.ASSERT_SCALAR in targets(program)


def test_graphs(trace):
    program = trace(lambda x: x.to(torch.float64) + 1)
    assert torch_compat.ASSERT_METADATA in targets(program)
    assert torch_compat.schema(programs.user_outputs(program)[0]).name == "aten::add"
    assert (torch_compat.schema_of(aten.neg.default).name, torch_compat.schema_of(len)) == ("aten::neg", None)
    assert [item.name for item in common.declared_arguments(aten.add.Tensor)] == ["self", "other", "alpha"]
    assert list(map(torch_compat.is_aten_dialect, (aten.neg.default, aten.neg))) == [True, False]
    assert torch_compat.unlift(program)(torch.ones(12)).tolist() == [2] * 12


def test_fake_tensors(trace):
    program, real = trace(torch.neg, Dim.DYNAMIC), torch.ones(2, 3).t()
    fake = torch_compat.fake_tensor(program.graph, real)
    assert list(map(torch_compat.is_plain_fake, (fake, real))) == [True, False]
    assert torch_compat.sizes_of(fake) == (torch.float32, (3, 2), (1, 3))
    with torch_compat.fake_mode(program.graph):
        assert torch.ones(1).fake_mode is fake.fake_mode is given(program).fake_mode
        assert isinstance(nn.functional.pad(given(program), (1, 1)).shape[0], torch.SymInt)
    module = torch_compat.traced(program.graph, nn.functional.linear, [fake, fake])
    (call,) = (node for node in module.graph.nodes if node.op == "call_function")
    assert (call.target, len(call.all_input_nodes)) == (aten.linear.default, 2)


def test_a_write_through_a_view_is_traced_as_a_new_tensor(trace):
    def with_a_zero(x):
        x = x.clone()
        x[1:2].mul_(0)
        return x

    program = trace(torch.neg)
    module = torch_compat.traced(program.graph, with_a_zero, [given(program)])
    assert not any(map(writes.written, module.graph.nodes))
    assert module(torch.ones(4)).tolist() == [1, 0, 1, 1]


def test_pending_sizes_are_forgotten(trace):
    program = trace(torch.neg, Dim.DYNAMIC)
    mode = given(program).fake_mode
    with mode:
        given(program).nonzero()
    assert mode.shape_env.pending_fresh_unbacked_symbols
    torch_compat.forget_pending_sizes(program.graph)
    assert not mode.shape_env.pending_fresh_unbacked_symbols


def test_tensors_and_buffers():
    assert [torch_compat.write_count(value) for value in (torch.ones(1), torch.ones(1).add_(1), 3)] == [0, 1, 0]
    slots = [guards.buffer_slots(nn.BatchNorm1d(1, track_running_stats=tracks)) for tracks in (True, False)]
    assert [item["running_mean"] for item in slots] == [True, False]


def test_the_operators_of_control_flow(trace):
    from torch._higher_order_ops import map, scan, while_loop

    def function(x):
        x = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))
        (x,) = while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (x,))
        return scan(lambda total, item: (total + item, total * item), torch.zeros(()), map(lambda x: x * 2, x))

    assert {torch_compat.COND, torch_compat.WHILE_LOOP, torch_compat.MAP, torch_compat.SCAN} <= targets(trace(function))


def test_the_operators_of_modes(trace):
    def function(x):
        with torch.no_grad():
            x = x + 1
        with torch.autocast("cpu"):
            return x @ x

    assert {torch_compat.GRAD_MODE, torch_compat.AUTOCAST} <= targets(trace(function))


def test_the_operators_that_decomposition_makes():
    norm = torch.export.export(nn.BatchNorm1d(2).eval(), (torch.ones(3, 2),))
    assert torch_compat.FUNCTIONAL_BATCH_NORM in targets(norm.run_decompositions())
    flatten = torch.export.export(nn.Flatten(0), (torch.ones(3, 2).t(),))
    assert torch_compat.UNSAFE_VIEW in targets(flatten.run_decompositions({}))


def test_a_functional_call_returns_what_it_writes_after_its_result():
    with torch.library._scoped_library("etx_test", "DEF") as library:
        library.define("bump(Tensor(a!) x) -> Tensor")
        library.impl("bump", lambda x: -x.add_(1), "CompositeExplicitAutograd")
        x = torch.ones(1)
        assert [*torch_compat.FUNCTIONAL_CALL(torch.ops.etx_test.bump.default, x=x), x] == [-2, 2, 1]


def test_the_real_fourier_transform():
    x = torch.randn(2, 8)
    assert torch.equal(common.real_fft(x), torch.fft.rfft(x))


def test_onednns_linear_and_the_cast():
    x, weight, bias = torch.randn(2, 3, 8), torch.randn(8, 5).T, torch.randn(5)
    torch.testing.assert_close(common.onednn_linear(x, weight, bias), nn.functional.linear(x, weight, bias))
    assert torch.equal(common.CAST(x, dtype=torch.float16), x.half())


def test_functional_variants():
    assert torch_compat.functional_variant("aten", "add", "out")[0] is aten.add.Tensor
    assert torch_compat.functional_variant("aten", "full", "out")[0] is aten.full.default
    assert torch_compat.functional_variant("aten", "topk", "values")[2]


def test_the_quantized_operators_are_defined():
    torch_compat.define_quantized_operators()
    assert torch.ops.quantized_decomposed.quantize_per_tensor(torch.ones(1), 0.5, 0, -8, 7, torch.int8) == 2


def test_intercepting_operators():
    one = torch.ones(1)
    with torch_compat.intercepting_operators(lambda operator, args, kwargs: operator(*args, **kwargs) * 2):
        result = one.neg()
    assert result.item() == -2


def test_assertions_can_be_muted(module_of):
    model = module_of(lambda _, x: torch._check(x.item() < 3) or x + 1)
    module = torch_compat.unlift(torch.export.export(model, (torch.tensor(1),)))
    restore = programs.mute_assertions(module)
    assert module(torch.tensor(7)) == 8
    restore()
    with pytest.raises(RuntimeError, match="assertion"):
        module(torch.tensor(7))


def fixing(x):
    return x * (2 if x.shape[0] == 4 else 3)


FIXING_LINE = inspect.getsourcelines(fixing)[1] + 1


def test_a_fixed_axis_is_recognized_and_located(trace):
    with pytest.raises(RuntimeError) as raised:
        trace(fixing, Dim("length", max=9))
    assert "length" in torch_compat.violated_constraint([raised.value])
    assert torch_compat.violated_constraint([RuntimeError("another")]) is None
    assert torch_compat.place_that_fixed(trace(fixing, Dim.AUTO)) == (__file__, FIXING_LINE)
    assert torch_compat.place_that_fixed(trace(torch.neg, Dim.AUTO)) is None


@pytest.mark.parametrize(
    ("function", "needed"),
    [
        (lambda x: x if x.sum() > 0 else -x, "condition"),
        (lambda x: [x, x][x.long().sum().item()], "number"),
        (lambda x: x if len(x[x > 0]) else -x, "count"),
        (lambda x: x.numpy(), None),
    ],
)
def test_the_messages_of_tracing_that_needs_values(trace, function, needed):
    with pytest.raises(RuntimeError) as raised:
        trace(function)
    assert (diagnostics.needed_value(raised.value), diagnostics.is_of_numpy(raised.value)) == (needed, needed is None)


def test_a_failed_graph_is_not_printed(trace, capsys):
    def printed():
        with pytest.raises(RuntimeError):
            trace(lambda x: x if x.sum() > 0 else -x)
        return "".join(capsys.readouterr())

    with torch_patches.without_printing_graphs():
        assert "def forward" not in printed()
    assert "def forward" in printed()


def test_a_nodes_stack_has_its_innermost_line():
    class Net(nn.Module):
        def forward(self, x):
            return fixing(x)

    def stack():
        return programs.user_outputs(torch.export.export(Net(), (torch.ones(2, 2),)))[0].meta["stack_trace"]

    with torch_patches.recording_innermost_lines():
        assert "else 3" in stack()
    assert "else 3" not in stack()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_without_the_fast_path_padding_is_not_zero():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    x, mask = torch.randn(1, 2, 4), torch.tensor([[False, True]])
    with torch.no_grad():
        assert not encoder(x, src_key_padding_mask=mask)[0, 1].any()
        with torch_patches.without_fast_paths():
            assert encoder(x, src_key_padding_mask=mask)[0, 1].all()


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_composite_operator_gets_its_shapes_from_a_function():
    def shapes(x, state, *_):
        return x.new_empty(7), state.new_empty(1)

    def shape():
        return returned(torch.export.export(nn.GRU(2, 2), (torch.ones(3, 1, 2),))).shape

    assert shape() == (3, 1, 2)
    with models.with_shapes_from({aten.gru.input: shapes}), ThreadPoolExecutor(1) as other:
        assert shape() == (7,)
        assert other.submit(shape).result() == (3, 1, 2)
        assert (torch._dynamo.config.allow_rnn, other.submit(lambda: torch._dynamo.config.allow_rnn).result()) == (1, 0)
    assert shape() == (3, 1, 2)


def test_an_eager_kernel_is_replaced_only_inside_the_block_and_in_this_thread():
    with torch.library._scoped_library("etx_test", "DEF") as library:
        with generation.eager_kernel("etx_test", "same", torch.neg), ThreadPoolExecutor(1) as other:
            library.define("same(Tensor x) -> Tensor")
            library.impl("same", torch.clone, "CompositeExplicitAutograd")
            assert torch.ops.etx_test.same(torch.ones(1)) == -1
            assert other.submit(torch.ops.etx_test.same, torch.ones(1)).result() == 1
        assert torch.ops.etx_test.same(torch.ones(1)) == 1


def test_operators_are_read_once_for_each_list_and_a_new_one_is_in_the_next(monkeypatch):
    from torch._export import utils

    program, reads, read = torch.export.export(nn.ReLU(), (torch.ones(1),)), [], utils._materialize_cpp_cia_ops
    program.run_decompositions()  # torch lists ATen's operators only once.
    monkeypatch.setattr(utils, "_materialize_cpp_cia_ops", lambda: reads.append(read()))
    with torch.library._scoped_library("etx_test", "DEF") as library:
        with workarounds.listing_operators_once():
            program.run_decompositions()
            assert len(reads) == 2
            library.define("late(Tensor x) -> Tensor")
            library.impl("late", torch.neg, "CompositeImplicitAutograd")
            listed = set(torch.export.default_decompositions())
        assert torch.ops.etx_test.late.default in listed
        assert listed == set(torch.export.default_decompositions())
    assert len(reads) > 10


def test_tracing_takes_sizes_that_depend_on_values():
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

    with FakeTensorMode(shape_env=ShapeEnv()):
        with workarounds.tracing_any_size():
            found = torch.ones(5, 2).nonzero()
            assert found.stride() == (2, 1)
            assert torch_compat.size_range(aten.slice_copy.Tensor(found, 0, 0, 3).shape[0])[0] == 0
        assert torch.ones(5, 2).nonzero().stride()[0] == 1
        with pytest.raises(GuardOnDataDependentSymNode):
            aten.slice_copy.Tensor(found, 0, 0, 4)


def test_decompositions_and_what_they_call():
    x = torch.empty(3, device="meta")
    assert common.schema(aten.sum.default).name == "aten::sum"
    assert common.lowering_decomposition(aten.sum.dim_IntList) is None
    for operator, inner in (
        (aten.sum.default, aten.sum.dim_IntList),
        (aten.linalg_vander.default, aten.cumprod.default),
    ):
        expand = common.lowering_decomposition(operator)
        assert inner in [call[0] for call in common.operators_called(lambda expand=expand: expand(x))]
    assert common.further_decomposition(aten.addmv.default)(torch.ones(1), torch.ones(1, 2), torch.ones(2)) == 3
    assert [operator(torch.ones(1, 1, 4, 4), [2, 2], False, None).sum() for operator in common.ANTIALIASED] == [4, 4]


def test_a_typical_size_is_the_examples_or_three(trace):
    program = trace(lambda x: x[x > 0], Dim.DYNAMIC)
    assert [common.typical_size(x.shape[0]) for x in (given(program), returned(program))] == [4, 3]


def test_a_number_is_read_by_one_operator(trace):
    program = trace(lambda x: x * x.long().max().item()).run_decompositions()
    assert program.graph.find_nodes(op="call_function", target=torch_compat.READ_NUMBER)


def test_the_python_body_of_a_custom_operator():
    torch.library.custom_op("compat::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor")
    torch.library.define("compat::thrice", "(Tensor x) -> Tensor")
    torch.library.impl("compat::thrice", "CPU", lambda x: x * 3)
    torch.library.register_fake("compat::thrice", lambda x: x.clone())
    assert {"compat.twice.default", "compat.thrice.default"} <= set(models.custom_operator_names())
    found = [models.python_body(operator.default) for operator in (torch.ops.compat.twice, torch.ops.compat.thrice)]
    assert [(body(torch.ones(())), file) for body, file in found] == [(2, __file__), (3, __file__)]
    assert models.python_body(aten.relu.default) is None


def test_the_choice_of_a_convolution_makes_a_guard(trace):
    def guards_of():
        x = given(trace(torch.neg, Dim.DYNAMIC))
        with x.fake_mode:
            image, weight = x.new_empty(1, 64, x.shape[0], 1), x.new_empty(8, 64, 1, 1)
            torch.ops.aten.convolution(image, weight, None, [2, 1], [0, 0], [1, 1], False, [0, 0], 1)
        return len(guards.guards(x.shape[0]))

    with workarounds.choosing_convolutions_without_guards():
        patched = guards_of()
    assert patched < guards_of()


def test_a_size_inside_a_loop_is_forgotten():
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with FakeTensorMode(shape_env=ShapeEnv()) as mode, workarounds.forgetting_sizes_inside_loops():
        torch_compat.SCAN(lambda row: [row.nonzero().sum()], [], [torch.ones(3, 2)], ())
    assert not mode.shape_env.pending_fresh_unbacked_symbols


def test_what_capturing_a_python_branch_needs_of_the_tracer(trace, module_of):
    with pytest.raises(Exception, match="data-dependent") as raised:
        trace(lambda x: x if x.sum() > 0 else -x)
    assert control_flow.needs_a_value(raised.value)
    assert not control_flow.needs_a_value(RuntimeError())
    assert not control_flow.tracer()
    failing, called = module_of(lambda _, x: x.item(), count=torch.ones(1)), []
    assert control_flow.attributes(failing)[1].keys() == {"count"}

    def function(x):
        depth = len(control_flow.tracer().module_stack)
        with control_flow.keeping_the_module_stack():
            control_flow.tracer().module_stack["left behind"] = "", nn.Module
        assert len(control_flow.tracer().module_stack) == depth
        assert control_flow.has_known_value(torch.tensor(1))
        assert not control_flow.has_known_value(x)
        before, first = control_flow.known_sizes(), x.nonzero()
        control_flow.forget_counts()
        second = x.nonzero()
        assert len(control_flow.known_sizes() - before) == 2
        with control_flow.ignoring_checks_of_known_sizes(lambda symbols: True):
            torch._check(first.shape[0] <= 1)
        assert torch_compat.size_range(first.shape[0]) == (0, 4)
        with torch.no_grad():
            assert any(map(control_flow.is_mode_switch, control_flow.tracer().graph.nodes))
        return (
            control_flow.record_call(aten.split.Tensor, (control_flow.node_of(x), 2), [x[:2], x[2:]])[1],
            first,
            second,
        )

    with control_flow.around_each_module(lambda call, layer, *args: called.append(layer) or call(layer, *args)):
        program = trace(function)
    assert called
    assert program.module()(torch.arange(4.0))[0].tolist() == [2, 3]
