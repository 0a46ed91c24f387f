"""Random graphs in eager PyTorch, in etx with its passes and without, and where etx refuses, in plain ExecuTorch.

``ETX_GRAPHS`` sets how many. A failure is shrunk, and Hypothesis prints the smallest graph that shows it. That
takes minutes, so with ``ETX_SHRINK=0`` each failure is only listed, and the run goes on.
"""

import collections
import contextlib
import copy
import functools
import os
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import to_edge_transform_and_lower
from hypothesis import HealthCheck, assume, given, seed, settings
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etx
from etx.runtime import host
from etx.runtime.child import Child

from . import oracle
from .graphs import GRAPHS, Graph, Model

GRAPH_COUNT = int(os.environ.get("ETX_GRAPHS", "6"))
SHRINKS = os.environ.get("ETX_SHRINK") != "0"
SHARDS = max(2, GRAPH_COUNT // 50)
# etx refuses under 10 dB on its samples. Between the first two, a quantized program is neither plainly wrong nor right.
WRONG_DB, RIGHT_DB, RIGHT_CHANNEL_DB = 5, 20, 10
# Without these, ExecuTorch's own faults are back.
WORKAROUNDS = {"xnnpack/rsqrt", "xnnpack/tanh-gelu", "xnnpack/prelu", "xnnpack/shared-bias"}


def check(graph):
    """What became of the graph, with the passes and without. Raises if etx passed a wrong one or refused a good one."""
    model, recipe = Model(graph), f"xnnpack/{graph.recipe}"
    inputs = oracle.samples(graph, 8 if graph.recipe != "fp32" else 1)
    samples = [oracle.arguments(graph, x, number) for number, x in enumerate(inputs)]
    arguments = {"dynamic_shapes": graph.dynamic_shapes(), "calibration": samples}
    passes = next(spec.passes for spec in etx.list_recipes() if spec.name == recipe)
    outcomes, is_justified = [], False
    for skipped in ((), [name for name in passes if name not in WORKAROUNDS]):
        how = "without its passes" if skipped else "with its passes"
        try:
            with warnings.catch_warnings(action="ignore"):
                result = etx.export(model, example_of(graph), recipe, skip_passes=skipped, **arguments)
        except etx.EtxError as error:
            # A quantized recipe that finds nothing to quantize says so, where ExecuTorch gives a float program.
            # That also leaves some layers in float, so a refusal for loss is held to the program that was refused.
            is_justified = error.code == "nothing-quantized" or (
                error.code == "quantization-loss" and is_poor(model, recipe, skip_passes=skipped, **arguments)
            )
            if not is_justified and is_right_in_plain_executorch(model, samples, error):
                raise AssertionError(f"{how}, etx refuses what plain ExecuTorch gets right: {error}") from error
            outcomes.append(error.code)
            continue
        start = functools.partial(etx.Program, result.buffer, result.manifest)
        fault = fault_of(model, start, WRONG_DB)
        assert fault is None, f"{how}, etx passes a wrong program: {fault}"
        if set(outcomes) - {"passed", "nothing-quantized"} and not is_justified:
            assert fault_of(model, start, RIGHT_DB), f"it is right {how}, and with them it ends in {outcomes[0]}"
        outcomes.append("passed")
        if not any(result.manifest["pass_results"].get(name) == "changed" for name in set(passes) - WORKAROUNDS):
            break  # Without them, it would be the same program.
    return outcomes


def is_poor(model, recipe, **arguments):
    with contextlib.suppress(etx.EtxError), warnings.catch_warnings(action="ignore"):
        result = etx.export(model, example_of(model.graph), recipe, verify=False, **arguments)
        return fault_of(model, functools.partial(etx.Program, result.buffer, result.manifest), RIGHT_DB) is not None
    return False


def example_of(graph):
    return oracle.arguments(graph, torch.randn(graph.shape()), 0)


def fault_of(model, start, floor_db, more=()):
    if fault := oracle.integer_fault(model, start):
        return fault
    if model.graph.recipe == "fp32":
        return oracle.float_fault(model, start, more)
    return oracle.quantized_fault(model, start, floor_db, RIGHT_CHANNEL_DB if floor_db == RIGHT_DB else None)


def is_right_in_plain_executorch(model, samples, error):
    graph, example, more = model.graph, example_of(model.graph), {}
    if path := getattr(error, "inputs_path", None):
        failed = torch.from_numpy(np.load(path)["x"])
        more["etx's"] = list(failed) if failed.dim() > example[0].dim() else [failed]
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), Child() as child:
        program = torch.export.export(copy.deepcopy(model), example, dynamic_shapes=graph.dynamic_shapes())
        if graph.recipe != "fp32":
            config = get_symmetric_quantization_config(True, is_dynamic=graph.recipe == "int8-dynamic")
            module = prepare_pt2e(program.module(check_guards=False), XNNPACKQuantizer().set_global(config))
            with torch.no_grad():
                for sample in samples:
                    module(*sample)
            program = torch.export.export(convert_pt2e(module), example, dynamic_shapes=graph.dynamic_shapes())
        buffer = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer

        def start():
            run = child.load(host.runner(), buffer, "forward")
            return lambda *inputs: run(list(inputs))

        return fault_of(model, start, RIGHT_DB, more) is None
    return False


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_graphs(shard):
    outcomes, failures, seen = collections.Counter(), [], set()

    @seed(shard)
    @settings(max_examples=GRAPH_COUNT // SHARDS, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(GRAPHS)
    def run(graph):
        # Hypothesis draws many graphs that differ in one setting, which only shrinking needs.
        assume(SHRINKS or graph.steps not in seen)
        seen.add(graph.steps)
        try:
            outcomes.update(check(graph))
        except AssertionError as error:
            if SHRINKS:
                raise
            failures.append(f"{graph}: {error}")

    run()
    print(dict(outcomes))
    assert not failures, "\n".join(failures)
    del outcomes["nothing-quantized"]
    assert outcomes["passed"] >= outcomes.total() / 2


def test_a_right_program_passes_and_another_models_is_judged_wrong():
    steps = (("linear", 0, 0, 0), ("two clamps", 0, 1, 0))
    for recipe in ("fp32", "int8-static"):
        graph = Graph(steps, "one", is_image=False, channels=8, dynamic=None, recipe=recipe, seed=0)
        assert set(check(graph)) == {"passed"}
        assert fault_of(Model(graph), lambda graph=graph: Model(replace(graph, seed=1)), WRONG_DB)


def test_wrong_integers_and_sizes_are_judged_wrong():
    steps = (("size remainder", 0, 0, 0), ("relu", 0, 0, 0))
    graph = Graph(steps, "one", False, 8, "length", "fp32", 0, integers=(("remainder", 0),))
    assert set(check(graph)) == {"passed"}
    for changes in ({"integers": (("remainder", 2),)}, {"steps": (("size remainder", 0, 0, 3), steps[1])}):
        assert fault_of(Model(graph), functools.partial(Model, replace(graph, **changes)), WRONG_DB)


def test_a_quantized_input_that_is_one_number():
    steps = (("convolution", 0, 0, 0), ("relu6", 0, 0, 0))
    assert set(check(Graph(steps, "one", False, 8, None, "int8-static", 1, integers=(("sum", 2),)))) == {"passed"}
