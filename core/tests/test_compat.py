"""Fails when a private name or a message in ``_compat`` moves or changes its meaning."""

import pytest
import torch
from executorch.exir import to_edge
from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter
from executorch.exir.pass_base import ExportPass
from torch.export import Dim

from etx._compat import executorch_compat, executorch_patches, torch_compat, torchao_patches
from etx.graph import programs
from etx_builtins.generation import _compat as generation_compat
from etx_builtins.guards import _compat as guards_compat
from etx_builtins.workarounds import _compat as workarounds_compat


def traced(module_of):
    model = module_of(lambda _, x: x.to(torch.float64) + 1 if x.shape[0] % 2 == 0 else x)
    return torch.export.export(model, (torch.ones(4),), dynamic_shapes=({0: Dim.DYNAMIC(max=9)},))


def test_sizes_and_guards(module_of):
    program = traced(module_of)
    size = programs.user_inputs(program)[0].meta["val"].shape[0]
    assert torch_compat.size_hint(size) == 4
    assert torch_compat.size_expression(size).free_symbols
    assert any("Mod" in str(guard) for guard in guards_compat.guards(size))
    assert [torch_compat.dim_hint(dim) for dim in (Dim.AUTO, Dim.DYNAMIC(max=3), Dim("n"))] == ["AUTO", "DYNAMIC", None]


def test_graphs(module_of):
    program = traced(module_of)
    assert program.graph.find_nodes(op="call_function", target=torch_compat.ASSERT_METADATA)
    assert torch_compat.schema(programs.user_outputs(program)[0]).name == "aten::add"
    assert torch_compat.unlift(program)(torch.ones(12)).tolist() == [2] * 12
    with torch_compat.fake_mode(program.graph):
        assert type(torch.ones(1)).__name__ == "FakeTensor"
    assert type(torch_compat.fake_tensor(program.graph, torch.ones(1))).__name__ == "FakeTensor"
    assert torch_compat.write_count(torch.ones(1).add_(1)) == 1
    assert torch_compat.is_aten_dialect(torch_compat.UNSAFE_VIEW)
    assert not torch_compat.is_aten_dialect(executorch_compat.edge_operator("aten", "relu"))


def test_executorch():
    assert executorch_compat.scalar_type(6) == torch.float32
    assert not executorch_compat.edge_config(None, False)._check_ir_validity
    edge = to_edge(torch.export.export(torch.nn.ReLU(), (torch.ones(1),))).exported_program()
    assert executorch_compat.transform(edge, ExportPass()).module()(-torch.ones(1)) == 0


def test_rejections_are_heard_only_inside_the_block(module_of):
    import logging

    node, heard = programs.user_outputs(traced(module_of))[0], []
    with executorch_patches.rejections(lambda _, reason: heard.append(reason)):
        WhyNoPartition(logging.getLogger())(node, "a")
        WhyNoPartitionReporter().report_reject(node, "b")
    WhyNoPartitionReporter().report_reject(node, "c")
    assert heard == ["a", "b"]


def test_functional_variants():
    assert torch_compat.functional_variant("aten", "add", "out")[0] is torch.ops.aten.add.Tensor
    assert torch_compat.functional_variant("aten", "full", "out")[0] is torch.ops.aten.full.default
    assert torch_compat.functional_variant("aten", "topk", "values")[2]


def test_the_message_of_a_violated_constraint(module_of):
    with pytest.raises(RuntimeError) as raised:
        torch.export.export(
            module_of(lambda _, x: x.reshape(4)), (torch.ones(4),), dynamic_shapes=({0: Dim("length", max=9)},)
        )
    assert "length" in torch_compat.violated_constraint([raised.value])
    assert torch_compat.violated_constraint([RuntimeError("another")]) is None


def test_the_message_of_a_missing_kernel(module_of):
    with torch.library._scoped_library("etx_test", "DEF") as library:
        library.define("alone(Tensor x) -> Tensor")
        library.impl("alone", torch.clone, "CompositeExplicitAutograd")
        program = torch.export.export(module_of(lambda _, x: torch.ops.etx_test.alone(x)), (torch.ones(1),))
        with pytest.raises(RuntimeError) as raised:
            to_edge(program).to_executorch()
    assert executorch_compat.missing_kernels(raised.value) == ["etx_test::alone"]
    assert executorch_compat.missing_kernels(RuntimeError("'another'")) == []


def test_the_message_of_the_runtime():
    from executorch.runtime import Runtime

    buffer = to_edge(torch.export.export(torch.nn.ReLU(), (torch.ones(1),))).to_executorch().buffer
    loaded = Runtime.get().load_program(buffer)
    with pytest.raises(RuntimeError) as raised:
        loaded.load_method("forward").execute([torch.ones(2)])
    assert executorch_compat.runtime_error_number(raised.value) == 0x10


def test_intercepting_operators():
    one = torch.ones(1)
    with torch_compat.intercepting_operators(lambda operator, args, kwargs: operator(*args, **kwargs) * 2):
        result = one.neg()
    assert result.item() == -2


def test_ranges_and_values(module_of):
    model = module_of(lambda _, x: x[x > 0] if x.shape[0] ** 2 != 49 else x)
    program = torch.export.export(model, (torch.ones(4),), dynamic_shapes=({0: Dim.DYNAMIC(max=99)},))
    given, result = (nodes(program)[0].meta["val"] for nodes in (programs.user_inputs, programs.user_outputs))
    assert (torch_compat.depends_on_values(given), torch_compat.depends_on_values(result)) == (False, True)
    guard = next(guard for guard in guards_compat.guards(given.shape[0]) if "49" in str(guard))
    symbol = torch_compat.size_expression(given.shape[0])
    assert [guards_compat.is_always_true(guard, {symbol: ends}) for ends in ((8, 99), (2, 99))] == [True, False]
    assert guards_compat.buffer_slots(torch.nn.BatchNorm1d(1, track_running_stats=False))["running_mean"] is False


def test_conversion_reaches_the_folding_that_is_skipped():
    from torchao.quantization.pt2e import quantize_pt2e

    assert "_fold_conv_bn_qat" in quantize_pt2e.convert_pt2e.__code__.co_names
    original = quantize_pt2e._fold_conv_bn_qat
    with torchao_patches.without_folding_trained_norms():
        assert quantize_pt2e._fold_conv_bn_qat is not original
    assert quantize_pt2e._fold_conv_bn_qat is original


def test_operators_are_read_once_for_each_list_and_a_new_one_is_in_the_next(monkeypatch):
    from torch._export import utils

    program, reads, read = torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), [], utils._materialize_cpp_cia_ops
    program.run_decompositions()  # torch lists ATen's operators only once.
    monkeypatch.setattr(utils, "_materialize_cpp_cia_ops", lambda: reads.append(read()))
    with torch.library._scoped_library("etx_test", "DEF") as library:
        with workarounds_compat.listing_operators_once():
            program.run_decompositions()
            assert len(reads) == 2
            library.define("late(Tensor x) -> Tensor")
            library.impl("late", torch.neg, "CompositeImplicitAutograd")
            listed = set(torch.export.default_decompositions())
        assert torch.ops.etx_test.late.default in listed
        assert listed == set(torch.export.default_decompositions())
    assert len(reads) > 10


def test_an_eager_kernel_is_replaced_only_inside_the_block():
    with torch.library._scoped_library("etx_test", "DEF") as library:
        library.define("same(Tensor x) -> Tensor")
        library.impl("same", torch.clone, "CompositeExplicitAutograd")
        with generation_compat.eager_kernel("etx_test", "same", torch.neg):
            assert torch.ops.etx_test.same(torch.ones(1)) == -1
        assert torch.ops.etx_test.same(torch.ones(1)) == 1


def test_remembered_shapes_are_those_of_the_operators():
    import torchao.quantization.quant_primitives  # noqa: F401

    def shapes(x):
        scale, zero = torch.ops.torchao.choose_qparams_affine(x, "ASYMMETRIC", [1, 4], torch.int8)
        codes = torch.ops.torchao.quantize_affine(x, [1, 4], scale, zero, torch.int8)
        back = torch.ops.torchao.dequantize_affine(codes, [1, 4], scale, zero, torch.int8)
        return [(item.dtype, item.shape, item.stride()) for item in (scale, zero, codes, back)]

    real = [torch.randn(3, 8), torch.randn(3, 8), torch.randn(2, 4)]
    with workarounds_compat.remembering_affine_shapes(), torch._subclasses.FakeTensorMode() as mode:
        fakes = list(map(mode.from_tensor, real))
        found = list(map(shapes, fakes))
    assert found == list(map(shapes, real))
    assert (torch_compat.is_plain_fake(fakes[0]), torch_compat.is_plain_fake(real[0])) == (True, False)


def test_assertions_can_be_muted(module_of):
    model = module_of(lambda _, x: torch._check(x.item() < 3) or x + 1)
    module = torch_compat.unlift(torch.export.export(model, (torch.tensor(1),)))
    restore = programs.mute_assertions(module)
    assert module(torch.tensor(7)) == 8
    restore()
    with pytest.raises(RuntimeError, match="assertion"):
        module(torch.tensor(7))


def test_the_runtimes_kernels_are_listed():
    assert "aten::relu.out" in executorch_compat.kernel_names()
