"""The staged tester, on portable kernels and ExecuTorch's own XNNPACK classes."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from torch import nn

import etx
from etx import testing
from etx.testing import StageType, Tester

DELEGATE = "torch.ops.higher_order.executorch_call_delegate"
X = (torch.linspace(-1, 1, 16).reshape(4, 4),)


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def recipe(**lowering):
    return etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(partitioners=[XnnpackPartitioner()], **lowering))


class TanhToSine(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        swap = {
            ops.edge.aten.tanh.default: ops.edge.aten.sin.default,
            torch.ops.aten.tanh.default: torch.ops.aten.sin.default,
        }
        return super().call_operator(swap.get(op, op), args, kwargs, meta)


def test_the_chain_gives_the_bytes_of_an_export():
    model = net()
    tester = Tester(model, X, recipe()).export().check("aten.linear").check_node_count({torch.ops.aten.tanh.default: 1})
    tester.to_edge_transform_and_lower().check_not(["aten_linear"]).check_count({DELEGATE: 1})
    tester.to_executorch().run_method_and_compare_outputs(num_runs=3).serialize().run_method_and_compare_outputs()
    assert tester.get_artifact() == etx.export(model, X, recipe(), verify=False).buffer


def test_to_edge_and_partition_leave_earlier_artifacts_and_the_module_alone():
    model = nn.Sequential(nn.BatchNorm1d(4), net()).train()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    tester, texts = Tester(model, X, recipe()), {}
    for stage in ("export", "to_edge", "run_passes", "partition", "to_executorch"):
        artifact = getattr(tester, stage)(*[[ExportPass]] * (stage == "run_passes")).get_artifact()
        texts[stage] = artifact, str(getattr(artifact, "exported_program", lambda a=artifact: a)())
        tester.run_method_and_compare_outputs()
    for stage, (artifact, text) in texts.items():
        assert tester.get_artifact(stage) is artifact
        assert str(getattr(artifact, "exported_program", lambda a=artifact: a)()) == text
    assert model.training
    torch.testing.assert_close(dict(model.state_dict()), state)
    tester.check(DELEGATE)


@pytest.mark.parametrize("is_qat", [False, True])
def test_quantize_takes_a_quantizer_samples_and_training(is_qat):
    config, wide = get_symmetric_quantization_config(is_qat=is_qat), (X[0] * 10,)
    tester = Tester(nn.Linear(4, 4), X, recipe())
    tester.quantize(XNNPACKQuantizer(), config, calibration_samples=[wide], is_qat=is_qat).check("quantize_per_tensor")
    tester.export().to_edge_transform_and_lower().to_executorch().run_method_and_compare_outputs(qtol=1)
    tester.run_method_and_compare_outputs(inputs=wide, atol=0.3, against_float=True)
    with pytest.raises(AssertionError, match="differs"):
        tester.run_method_and_compare_outputs(inputs=wide, against_float=True)


def test_quantize_with_nothing_to_quantize_with():
    with pytest.raises(etx.UsageError, match="Give a quantizer"):
        Tester(net(), X).quantize()


@pytest.mark.parametrize(("given", "sines"), [(None, 1), ([], 0)])
def test_an_empty_list_of_transform_passes_means_none(given, sines):
    own = etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(edge_transform_passes=[TanhToSine()]))
    tester = Tester(net(), X, own).export().to_edge_transform_and_lower(transform_passes=given)
    tester.check_node_count({"aten.sin.default": sines})


def test_a_compile_configuration_and_an_etrecord_are_honoured(module_of):
    tester = Tester(module_of(lambda _, x: x.double()), X).export()
    tester.to_edge_transform_and_lower(EdgeCompileConfig(_skip_dim_order=True), generate_etrecord=True)
    tester.check_not("dim_order").to_executorch()
    assert tester.get_artifact().get_etrecord().edge_dialect_program is not None


def test_dynamic_shapes_are_run_at_their_bounds(module_of):
    shapes = ({0: torch.export.Dim("n", max=9)},)
    tester = Tester(net(), X, recipe(), dynamic_shapes=shapes).export().to_edge_transform_and_lower().to_executorch()
    tester.run_method_and_compare_outputs().run_method_and_compare_outputs(inputs=(torch.randn(7, 4),))
    branchy = module_of(lambda _, x: x + 1 if x.shape[0] > 1 else x - 1)
    with pytest.raises(AssertionError, match=r"x of shape \[1, 4\]"):
        Tester(branchy, X).export(testing.Export(shapes)).run_method_and_compare_outputs()


def test_a_wrong_result_shows_the_worst_element():
    tester = Tester(nn.Tanh(), (torch.tensor([[0.0, 3.0, 0.5]]),)).export().run_passes([TanhToSine])
    with pytest.raises(AssertionError, match=r"2 of 3 elements .* worst is at \[0, 1\]: 0\.1411.*has 0\.995"):
        tester.to_edge().to_executorch().run_method_and_compare_outputs()


@pytest.mark.parametrize(
    ("check", "argument", "message"),
    [
        ("check", ["aten.sin"], "aten.sin is not in"),
        ("check_not", ["aten.tanh"], "aten.tanh is in"),
        ("check_count", {"aten.tanh": 2}, "1 times, not 2"),
        ("check_node_count", {torch.ops.aten.sin.default: 1}, "0 times, not 1"),
    ],
)
def test_a_failed_check_shows_the_graph(check, argument, message):
    with pytest.raises(AssertionError, match=f"(?s){message}.*def forward"):
        getattr(Tester(nn.Tanh(), X).export(), check)(argument)


def test_a_stage_out_of_order_says_what_must_come_first():
    with pytest.raises(etx.UsageError, match=r"before it is export\(\)"):
        Tester(net(), X).to_edge()
    tester = Tester(net(), X).export()
    with pytest.raises(etx.UsageError, match=r"to_edge_transform_and_lower\(\) or partition\(\)"):
        tester.to_executorch()
    with pytest.raises(etx.UsageError, match=r"quantize\(\) cannot follow export\(\)"):
        tester.quantize()
    with pytest.raises(etx.UsageError, match=r"Call serialize\(\) first"):
        tester.get_artifact(StageType.SERIALIZE)


def test_stages_can_be_replaced_by_subclasses_and_by_executorchs_own():
    from executorch.backends.test.harness import stages as theirs

    class Swapping(testing.ToEdge):
        def run(self, artifact, inputs=None):
            super().run(artifact, inputs)
            self.artifact = self.artifact.transform([TanhToSine()])

    Tester(net(), X, stage_classes={StageType.TO_EDGE: Swapping}).export().to_edge().check("aten_sin")
    quantize = theirs.Quantize(XNNPACKQuantizer(), get_symmetric_quantization_config())
    tester = Tester(net(), X, recipe()).quantize(quantize).export().to_edge_transform_and_lower()
    tester.to_executorch(theirs.ToExecutorch()).run_method_and_compare_outputs(qtol=1)
    Tester(net(), X).export(theirs.Export()).to_edge().to_executorch().run_method_and_compare_outputs()


def test_dump_artifact(tmp_path, capsys):
    tester = Tester(net(), X).export().dump_artifact().to_edge().to_executorch().serialize()
    tester.dump_artifact(tmp_path / "a.pte").dump_artifact(tmp_path / "graph.txt", StageType.EXPORT)
    assert (tmp_path / "a.pte").read_bytes() == tester.get_artifact()
    assert (tmp_path / "graph.txt").read_text().strip() == capsys.readouterr().out.strip() != ""
