"""Each hook of an export, implemented by a plugin from outside with nothing but the public API."""

import re
import sys
from pathlib import Path

import pytest
import torch

import etx
from etx.spec.hooks import HOOKS, pipeline


def test_every_hook_of_an_export_is_implemented_by_a_test_here():
    sources = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*_hooks.py"))
    wanted = {name for name in HOOKS if hasattr(pipeline, name)}
    wanted |= {"get_known_answers", "create_study", "get_environment_variables"}
    assert wanted - set(re.findall(r"@hook\s+(?:@\S+\s+)?def (\w+)", sources)) == set()


def test_the_wrappers_and_the_scopes_surround_their_steps(export):
    source = """
        import contextlib
        events = []

        @contextlib.contextmanager
        def around(name):
            events.append(name)
            yield
            events.append("/" + name)

        @hook
        def wrap_export(proceed):
            with around("export"):
                return proceed()

        @hook
        def export_scope():
            return around("scope")

        @hook
        def tracing_scope(module, model, example):
            assert module is not model.module and example.args[0].shape == (2, 4)
            return around("tracing")

        @hook
        def wrap_tracing(proceed):
            with around("torch.export"):
                return proceed()

        @hook
        def wrap_verification(buffer, proceed):
            with around("verification"):
                return proceed(buffer=bytes(buffer))

        @hook
        def finish_step(step):
            events.append(step)

        @hook
        def wrap_build(methods, proceed):
            with around("build " + methods[0].name):
                return proceed()

        @hook
        def wrap_lowering(proceed):
            with around("lowering"):
                return proceed()
    """
    assert export(source).manifest["verification"]["status"] == "passed"
    assert sys.modules["etx_plugin_p"].events == [
        *("export", "scope", "tracing", "torch.export", "/torch.export", "/tracing", "trace", "capture"),
        *("build forward", "rewrite", "quantize", "lowering", "verification", "/verification"),
        *("/lowering", "/build forward", "/scope", "/export"),
    ]


def test_a_plugin_changes_the_request(export):
    source = """
        import dataclasses

        @hook
        def prepare_request(request):
            return dataclasses.replace(request, min_sqnr=request.min_sqnr or 90)
    """
    assert export(source).manifest["verification"]["min_sqnr_db"] == 90


def test_a_plugin_refuses_a_model_and_sees_a_first_sample_that_is_not_lost(export):
    source = """
        @hook
        def check_model(model, first_samples):
            if first_samples["evaluation"][0][0].min() < 0:
                raise etx.UsageError("Negative.", code="p/negative")

        @hook
        def check_methods(methods):
            if methods[0].signature.inputs[0].shape[0] > 2:
                raise etx.UsageError("Too many rows.", code="p/rows")
    """
    samples = [(torch.rand(2, 4),) for _ in range(3)]
    assert export(source, evaluation=iter(samples)).manifest["verification"]["samples"] == 3
    with pytest.raises(etx.UsageError, match="Negative"):
        export(evaluation=iter([(-torch.rand(2, 4),)]))
    with pytest.raises(etx.UsageError, match="Too many rows"):
        export(example=(torch.rand(3, 4),), evaluation=[(torch.rand(3, 4),)])


def test_a_sample_source_cuts_each_sample_into_calls_and_etx_holds_some_out(export, model, int8):
    source = """
        class Windows(etx.SampleSource):
            def calls(self, method, sample):
                return [(window,) for window in sample.split(2)]

        @hook
        def create_sample_source():
            return Windows()
    """
    recordings = (torch.randn(6, 4) for _ in range(10))
    whole = etx.Model(model, (torch.randn(2, 4),), preprocess=lambda item: item)
    manifest = export(source, whole, recipe=int8, calibration=recordings).manifest
    assert manifest["quantization"]["calibration_samples"] == 8 * 3
    assert (manifest["verification"]["data"], manifest["verification"]["samples"]) == ("held-out", 2 * 3)
    with pytest.raises(etx.UsageError, match="input 0 from a plugin"):
        export(evaluation=[torch.randn(2, 5)])


def test_a_capture_rewrite_reaches_into_control_flow_and_may_decline(export, module_of):
    source = """
        import torch

        def rewrite(call):
            return call.trace(lambda x: x.exp() - 1, *call.node.args) if call.node.meta["val"].dim() == 2 else None

        @hook
        def get_capture_rewrites():
            return [etx.CaptureRewrite([torch.ops.aten.expm1.default], rewrite)]
    """
    inside = module_of(lambda _, x: torch.cond(x.sum() > 0, lambda x: x.expm1(), lambda x: x * 2, (x,)))
    manifest = export(source, inside).manifest
    assert manifest["verification"]["status"] == "passed"
    assert {"aten::exp.out", "aten::expm1.out"} & set(manifest["operators"]) == {"aten::exp.out"}
    assert export(module=inside, example=(torch.randn(4),)).manifest["operators"].count("aten::expm1.out") == 1


def test_a_wrong_capture_rewrite_fails_verification(export):
    source = """
        @hook
        def get_capture_rewrites():
            return [etx.CaptureRewrite(["aten.relu.default"], lambda call: call.trace(abs, *call.node.args))]
    """
    with pytest.raises(etx.VerificationError) as raised:
        export(source)
    assert raised.value.code == "wrong-capture"


def test_an_aligner_pairs_rows_and_their_values_are_still_compared(export, module_of):
    source = """
        import torch

        class AnyOrder(etx.OutputAligner):
            row_axes, row_name = {0: 0}, "points"

            def align(self, expected, actual, is_exact):
                return [actual[0][torch.cdist(expected[0].double(), actual[0].double()).argmin(1)]]

            def pair(self, expected, actual, is_exact):
                return etx.PairedOutputs(expected, self.align(expected, actual, is_exact), paired=len(actual[0]))

        factor = 1

        @hook
        def get_capture_rewrites():
            def shuffled(x):
                return x.flip(0) * 2 * factor

            return [etx.CaptureRewrite(["aten.add.Tensor"], lambda call: call.trace(shuffled, call.node.args[0]))]

        @hook
        def create_output_aligners():
            return [AnyOrder()]
    """
    doubling = module_of(lambda _, x: x + x)
    assert export(source, doubling).manifest["verification"]["top1_agreement"] == 1
    sys.modules["etx_plugin_p"].factor = 1.01
    with pytest.raises(etx.VerificationError, match="SQNR of 40"):
        export(module=doubling)


def test_a_plugin_reads_the_observers_and_keeps_a_layer_in_float(export, int8):
    source = """
        import etx.graph

        @hook
        def wrap_calibration(plan, proceed):
            method, module = proceed()
            seen = [item for item in module.modules() if hasattr(item, "max_val") and item.max_val.isfinite().all()]
            plan.context.note(f"{len(seen)} observers")
            return method, module

        @hook
        def choose_float_nodes(module, first_samples):
            assert len(first_samples()) == 4
            return [node for node in module.graph.nodes if etx.graph.module_name(node) == "2"]
    """
    manifest = export(source, recipe=int8, calibration=[(torch.randn(2, 4),) for _ in range(6)]).manifest
    assert manifest["notes"] == ["3 observers"]
    assert manifest["quantization"]["weight_share"] == round(32 / 56, 4)


def test_a_plugin_converts_edits_and_describes_the_program(export, module_of):
    source = """
        import etx.graph

        @hook
        def convert_to_edge(programs, config, plan):
            from executorch.exir import to_edge

            plan.context.note("converted")
            return {name: to_edge(item, compile_config=config).exported_program() for name, item in programs.items()}

        @hook
        def finish_lowering(method, manager):
            from executorch.exir.dialects._ops import ops

            module = manager.exported_program(method.name).graph_module
            for node in module.graph.find_nodes(op="call_function", target=ops.edge.aten.relu.default):
                node.target, node.args = ops.edge.aten.clamp.default, (node.args[0], 0.0)
            module.recompile()

        @hook
        def edit_program(buffer):
            return buffer + b"signed"

        @hook
        def describe_export(methods, verification):
            return {"p": {methods[0].name: verification["status"]}, "recipe": "mine"}
    """
    result = export(source, module_of(lambda _, x: x.relu()))
    assert (result.manifest["notes"], result.manifest["operators"]) == (["converted"], ["aten::clamp.out"])
    assert result.buffer.endswith(b"signed")
    assert result.manifest["bytes"] == len(result.buffer)
    assert (result.manifest["p"], result.manifest["recipe"]) == ({"forward": "passed"}, "custom")


def test_a_plugins_probe_finds_a_fault_that_the_others_miss(export, module_of):
    source = """
        import torch

        class Sevens(etx.ProbeSource):
            def {kind}(self, first):
                return [(torch.full((2, 4), 7.25),)] if is_on else []

            def report(self):
                return {{"p": ["sevens"]}}

        is_on = False

        @hook
        def get_capture_rewrites():
            def wrong_once(x):
                return torch.where(x == 7.25, x, 0 - x)

            return [etx.CaptureRewrite(["aten.neg.default"], lambda call: call.trace(wrong_once, *call.node.args))]

        @hook
        def create_probe_source():
            return Sevens()
    """
    negating = module_of(lambda _, x: -x)
    assert export(source.format(kind="unusual"), negating).manifest["verification"]["coverage"]["p"] == ["sevens"]
    plugin = sys.modules["etx_plugin_p"]
    plugin.is_on = True
    with pytest.raises(etx.VerificationError, match="a probe with input 0 from a plugin"):
        export(module=negating)
    plugin.Sevens.realistic = plugin.Sevens.unusual
    with pytest.raises(etx.VerificationError, match=r"SQNR of .* on input 0 from a plugin"):
        export(module=negating)


def test_a_scorer_sees_each_sample_and_may_fail_the_export(export):
    source = """
        class Rows(etx.Scorer):
            count = 0

            def add(self, sample, expected, actual):
                self.count += len(actual[0])

            def report(self, data):
                if self.count < 4:
                    raise etx.VerificationError("Too few rows.", code="p/rows")
                return {"p": {data: self.count}}

        @hook
        def create_scorer():
            return Rows()
    """
    samples = [(torch.randn(2, 4),) for _ in range(3)]
    assert export(source, evaluation=samples).manifest["verification"]["p"] == {"evaluation": 6}
    with pytest.raises(etx.VerificationError, match="Too few rows"):
        export()


@pytest.mark.parametrize("replaces", [False, True])
def test_a_verifier_runs_the_program_beside_the_comparison_or_in_its_place(export, replaces):
    source = f"""
        def verify(verification):
            method = verification.methods[0]
            data, samples = verification.samples.for_verification(method)
            run, reference = verification.load(method.name), method.reference()
            close = [bool(run(item.tensors)[0].allclose(reference(item.tensors)[0], atol=1e-5)) for item in samples]
            return {{"p": close, "samples": len(close), "data": data}}

        @hook
        def create_verifier():
            return etx.Verifier(verify, replaces_comparison={replaces})
    """
    result = export(source, evaluation=[(torch.randn(2, 4),)] * 2)
    section = result.manifest["verification"]
    assert (section["status"], section["p"], section["sqnr_db"] is None) == ("passed", [True, True], replaces)
    assert "passed on 2 evaluation samples" in result._repr_mimebundle_()["text/plain"]


def test_a_module_is_transformed_before_tracing_and_compared_with_the_original(export, model):
    source = """
        import torch
        layer = None

        @hook
        def transform_module(module):
            module[1] = layer
    """
    with pytest.raises(etx.VerificationError):
        export(source.replace("layer = None", "layer = torch.nn.Tanh()"))
    sys.modules["etx_plugin_p"].layer = torch.nn.Hardtanh(0, 1e30)
    assert "aten::hardtanh.out" in export().manifest["operators"]
    assert isinstance(model[1], torch.nn.ReLU)


def test_a_method_is_changed_before_verification(export):
    source = """
        import dataclasses

        @hook
        def prepare_verification(methods):
            return [dataclasses.replace(item, reference=lambda: lambda x: [x[0][:, :3]]) for item in methods]
    """
    with pytest.raises(etx.VerificationError):
        export(source)
    assert export(plugins=[]).manifest["verification"]["status"] == "passed"
