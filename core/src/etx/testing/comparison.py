"""Make the inputs on which the tester compares outputs, and compare those outputs element by element."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from etx.data.samples import Sample, split_call
from etx.graph import programs
from etx.graph.nodes import is_tensor, op_name
from etx.job.method import Method
from etx.spec.context import Context
from etx.verification import probes
from etx.verification.expectation import Expectation, ExpectedResults, Start, run_calls

_PROBE_FLOOR_DB = 50.0


def made_from_example(method: Method, shuffles: int) -> Iterator[Sample]:
    example = Sample("the example", method.example)
    yield example
    yield from (probe for probe in probes.at_other_sizes(method, example) if probe.required)
    generator = torch.Generator().manual_seed(0)
    for number in range(1, shuffles + 1):
        tensors = [
            x.flatten()[torch.randperm(x.numel(), generator=generator)].view(x.shape) if x.is_floating_point() else x
            for x in method.example
        ]
        yield Sample(f"shuffle {number} of the example", tensors)


def given(method: Method, calls: Iterable[Any]) -> Iterator[Sample]:
    for call in calls:
        yield Sample("the given inputs", method.signature.check(method.signature.bind(*split_call(call))))


def assert_same_on_probes(
    method: Method, before: Start, after: Start, context: Context, atol: float, rtol: float, rounding: float = 0.0
) -> None:
    count = len(method.signature.outputs)
    floor = min(_PROBE_FLOOR_DB, -20 * math.log10(rtol or 1e-9))
    expectation = Expectation("the graph before it", before, floor, [0.0] * count, [atol] * count, rounding)
    if not method.state:
        expectation, after = dataclasses.replace(expectation, reference=functools.cache(before)), functools.cache(after)
    sample = probes.varied(Sample("the example", method.example))
    for probe in probes.with_other_values(sample, probes.largest_factor(method, context)):
        if expected := run_calls(expectation.reference, [probe]):
            if fault := ExpectedResults(method, expectation, [probe], expected).fault([after()(probe.tensors)]):
                raise AssertionError(f"After the pass, on a probe with {probe.label}, {fault[1]}.")


def has_half_precision(program: ExportedProgram) -> bool:
    return any(is_tensor(node) and node.meta["val"].dtype == torch.float16 for node in program.graph.nodes)


def output_steps(program: ExportedProgram) -> list[float]:
    """Return the quantization scale of each output, or 0 for an output that is not quantized."""
    return [
        node.args[1] if op_name(node) == "quantized_decomposed.dequantize_per_tensor.default" else 0.0
        for node in programs.user_outputs(program)
    ]


def assert_close(name: str, actual: torch.Tensor, expected: torch.Tensor, atol: float, rtol: float) -> None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        found, wanted = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (actual, expected))
        raise AssertionError(f"{name} is {found}, and the reference is {wanted}.")
    if not (expected.is_floating_point() or expected.is_complex()):
        atol = rtol = 0
    wide = torch.complex128 if expected.is_complex() else torch.float64
    got, reference = actual.to(wide), expected.to(wide)
    wrong = ~torch.isclose(got, reference, rtol=rtol, atol=atol, equal_nan=True)
    if not wrong.any():
        return
    error = (got - reference).abs().nan_to_num(math.inf)
    worst = tuple(map(int, torch.unravel_index(torch.where(wrong, error, -1).argmax(), wrong.shape or (1,))))
    index: Sequence[int] = worst[: wrong.dim()]
    raise AssertionError(
        f"{name} differs in {int(wrong.sum())} of {wrong.numel()} elements (atol {atol:g}, rtol {rtol:g}). "
        f"The worst is at {list(index)}: {actual[index].item():.7g}, "
        f"where the reference has {expected[index].item():.7g}, a difference of {error[index].item():.3g}."
    )
