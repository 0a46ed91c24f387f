"""Convert one operator alone, evaluate the MIL on made-up values, and compare that with PyTorch.

coremltools chooses a translation by the operator's name, and many translations fail on some arguments or ignore them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch.fx import Node

import etx
from etx.graph import is_tensor, op_name, shape
from etx_plugin_coreml import _compat
from etx_plugin_coreml.evaluation import operators
from etx_plugin_coreml.evaluation.function import Evaluator
from etx_plugin_coreml.lowering import nodes, rules
from etx_plugin_coreml.lowering.translation import Subgraph, translate

# An integer may be an index or a divisor, so these ranges are tried until PyTorch accepts one.
_INTEGER_RANGES = ((-7, 8), (1, 8), (-2, 2), (0, 8), (0, 2), (0, 1))
_TOLERANCE = 3e-5
# Floats are tried at these magnitudes, since a formula may be right only for small values. A product is linear.
_MAGNITUDES, _PRODUCTS = (2, 100), ("linear", "convolution", "matmul", "bmm", "mm", "addmm", "embedding")
# The values of a float constant with more elements do not decide how it is translated.
_FEW_VALUES = 8
_FAILS = "coremltools cannot convert it with these arguments"


class Trials:
    """This tries each distinct operator once. ``constants`` has the values that the translation may rely on."""

    def __init__(self, constants: Mapping[Node, torch.Tensor], target: int) -> None:
        self._constants, self._target = constants, target
        self._results: dict[Hashable, str | None] = {}

    def refusal(self, node: Node) -> str | None:
        """Return the reason why Core ML must not get ``node``, or None."""
        if reason := rules.refusal(node):
            return reason
        if any(rules.is_flat(x) for item in (node, *node.all_input_nodes) for x in nodes.tensors(item)):
            return None  # It only moves values, and cannot be an input or an output.
        outputs = [node] if is_tensor(node) else [user for user in node.users if user.target is operator.getitem]
        calls = list(dict.fromkeys([*nodes.with_attached(node), *outputs]))
        sources = list(dict.fromkeys(x for call in calls for x in call.all_input_nodes if x not in calls))
        if (key := self._describe(calls, sources)) not in self._results:
            inputs = [source for source in sources if source not in self._constants]
            self._results[key] = self._try(Subgraph(calls, inputs, outputs, self._constants))
        return self._results[key]

    def _describe(self, calls: list[Node], sources: list[Node]) -> Hashable:
        numbers = {node: f"%{number}" for number, node in enumerate([*sources, *calls])}
        steps = [(op_name(call), torch.fx.map_arg((call.args, call.kwargs), numbers.get)) for call in calls]
        values: list[Any] = [(x.meta["val"].dtype, shape(x), x in self._constants) for x in sources]
        for value in (self._constants[source] for source in sources if source in self._constants):
            if value.numel() <= _FEW_VALUES or value.dtype in (torch.int32, torch.int64, torch.bool):
                values.append(value.tolist())
        return repr((steps, values))

    def _try(self, graph: Subgraph) -> str | None:
        try:
            with _compat.building():
                evaluate = Evaluator(translate(graph, self._target).functions["main"])
        except etx.UnavailableError:
            return "etx could not verify coremltools' conversion of it"
        except Exception:  # noqa: BLE001  (coremltools raises every kind.)
            return _FAILS
        magnitudes = _MAGNITUDES[: 1 if nodes.kind(graph.calls[-1]) in _PRODUCTS else None]
        return next(filter(None, (self._compare(graph, evaluate, magnitude) for magnitude in magnitudes)), None)

    def _compare(self, graph: Subgraph, evaluate: Evaluator, magnitude: float) -> str | None:
        if (found := self._example(graph, magnitude)) is None:
            return "etx found no values on which to try coremltools' conversion of it"
        inputs, expected = found
        try:
            results = evaluate({n: torch.atleast_1d(x).numpy() for n, x in zip(graph.input_names, inputs, strict=True)})
        except Exception:  # noqa: BLE001  (So do numpy and torch, on the operands of a wrong conversion.)
            return _FAILS
        is_right = all(map(_agree, expected, map(operators.tensor, results.values())))
        return None if is_right else "coremltools' conversion of it does not give PyTorch's result"

    def _example(self, graph: Subgraph, magnitude: float) -> tuple[list[torch.Tensor], list[torch.Tensor]] | None:
        """Return inputs that PyTorch accepts, and its outputs for them."""
        is_pointwise = torch.Tag.pointwise in getattr(graph.calls[-1].target, "tags", ())
        for ends in _INTEGER_RANGES:
            seeded = torch.Generator().manual_seed(0)
            inputs = [_made_up(node, ends, magnitude, is_pointwise, seeded) for node in graph.inputs]
            values = dict(zip(graph.inputs, inputs, strict=True))
            read: Callable[[Node], Any] = lambda node: values[node] if node in values else self._constants[node]  # noqa: B023, E731
            try:
                with torch.no_grad():
                    for call in graph.calls:
                        args, kwargs = torch.fx.map_arg((call.args, call.kwargs), read)
                        values[call] = call.target(*args, **kwargs)  # type: ignore[operator]
            except (RuntimeError, IndexError):
                continue
            if "empty" in nodes.kind(graph.calls[-1]):  # Its values are arbitrary, and must not decide the program.
                values[graph.calls[-1]].zero_()
            return inputs, [values[node] for node in graph.outputs]
        return None


def _made_up(node: Node, ends: tuple[int, int], magnitude: float, with_ties: bool, seeded: Any) -> torch.Tensor:
    """With ``with_ties``, half the floats are multiples of 0.5, the edge cases of rounding and comparisons."""
    sizes: Any = list(map(_compat.example_size, shape(node)))
    dtype = node.meta["val"].dtype
    if not dtype.is_floating_point:
        low, high = {torch.bool: (0, 2), torch.uint8: (0, 256)}.get(dtype, ends)
        return torch.randint(low, high, sizes, generator=seeded).to(dtype)
    values = torch.randn(sizes, generator=seeded) * magnitude
    if with_ties:
        values.view(-1)[1::2].mul_(2).round_().div_(2).add_(0.0)
    return values.to(dtype)


def _agree(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    """Compare the values that are finite in PyTorch."""
    if (expected := torch.atleast_1d(expected)).shape != actual.shape:
        return False
    if not expected.is_floating_point():
        return torch.equal(expected, actual.to(expected.dtype))
    is_finite = expected.isfinite()
    sizes = expected.float().nan_to_num(0, 0, 0).abs()
    typical = sizes.flatten()[:: sizes.numel() // 4096 | 1].quantile(0.9)
    return bool((((actual - expected).abs() <= _TOLERANCE * (sizes + typical) + 1e-7) | ~is_finite).all())
