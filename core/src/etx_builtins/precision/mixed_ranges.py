"""Find the tensors that hold values of very different magnitudes, so that one scale would erase the smaller values.

Examples are a ``cat`` of boxes and scores, and logits with a mask added. Such tensors are left in float.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etx.data.samples import Sample
from etx.errors import UsageError, boundary
from etx.graph import module_globs, writes
from etx.graph.nodes import JOINS, is_tensor, same_shape, shape, short_name
from etx.sqnr import decibels
from etx.steps.quantize.keep_float import ANNOTATION
from etx_builtins.precision import observers

_MASKS = {"add", "sub", "masked_fill", "where"}
# A tensor stays in float if the shared scale alone takes a part of it, or an output, below the first SQNR, and costs at
# least the second value compared with separate scales.
_HARM_DB, _HARM_MARGIN_DB = 25.0, 10.0
# For a tensor inside the model, a trial needs whole runs. It is made only if a part's range is this many times smaller.
_LEAST_RANGE_RATIO = 8
_KEPT_VALUES = 1 << 14


def in_float(
    model: GraphModule, samples: Callable[[], Sequence[Sample]], integer_outputs: bool, note: Callable[[str], None]
) -> set[Node]:
    """Return the nodes that must stay in float, and give ``note`` the reasons.

    ``model`` is annotated, and has no observers yet. It is run only if it has a node that could mix ranges.
    """
    varying = _varying(model)
    reach = {
        node: _carriers_and_readers(node, varying)
        for node in model.graph.nodes
        if node in varying and _may_mix(node, varying) and _level_count(node)
    }
    is_final = {node: any(reader.op == "output" for reader in readers) for node, (_, readers) in reach.items()}
    # An output that must be an integer can have only one scale. Verification then reports what that costs.
    candidates = [node for node in reach if (not integer_outputs if is_final[node] else short_name(node) in JOINS)]
    if not candidates or not (first := samples()):
        return set()
    seen: dict[Node, torch.Tensor] = {}
    watched = {*candidates, *(source for node in candidates for source in _floats(node, varying))}

    def keep(node: Node, value: Any) -> Any:
        """Record some of the node's values, including the lowest and the highest."""
        if node in watched and value.numel():
            flat = value.flatten().nan_to_num(0.0).double()
            some = flat[:: (len(flat) // _KEPT_VALUES) | 1]
            seen[node] = torch.cat([seen.get(node, some[:0]), some, torch.stack(flat.aminmax())])
        return value

    expected = [_run(model, sample, keep) for sample in first][-1]
    found: set[Node] = set()
    for node in (node for node in candidates if node in seen and node not in found):
        parts = [seen[source] for source in _floats(node, varying) if source in seen and seen[source].any()]
        if not (harmed := [part for part in parts if _is_erased(part, seen[node], node)]):
            continue
        largest, smallest = float(seen[node].abs().max()), min(float(part.abs().max()) for part in harmed)
        if not is_final[node] and largest < smallest * _LEAST_RANGE_RATIO:
            continue
        carriers, readers = reach[node]
        layers = {reader for reader in readers if reader.op != "output"}
        is_harmful = functools.partial(_is_harmful, model, node, first[-1], expected)
        chosen = carriers | layers if layers and is_harmful([node]) else carriers if is_final[node] else set()
        # The other readers of a part would get the shared scale too.
        if chosen := chosen or ({node} if is_harmful(node.all_input_nodes) else set()):
            found |= chosen
            note(
                f"{short_name(node)} in {module_globs.module_name(node)} is left in float: it has values up to "
                f"{largest:.3g} beside ones up to {smallest:.3g}, which one scale would erase."
            )
    return found


def _varying(model: GraphModule) -> set[Node]:
    """Return the nodes whose tensors depend on the values of the inputs."""
    found: set[Node] = set()
    for node in model.graph.nodes:
        is_tensors = isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
        is_filled = short_name(node).endswith("_like") or short_name(node).startswith("new_")
        if node.op == "placeholder" or (is_tensors and not is_filled and not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def _floats(node: Node, among: set[Node]) -> list[Node]:
    sources = (source for source in node.all_input_nodes if source in among)
    return [source for source in sources if not is_tensor(source) or source.meta["val"].is_floating_point()]


def _may_mix(node: Node, varying: set[Node]) -> bool:
    if node.op != "call_function" or not is_tensor(node) or not node.meta["val"].is_floating_point():
        return False
    return short_name(node) in JOINS or (short_name(node) in _MASKS and len(_floats(node, varying)) == 1)


def _level_count(node: Node) -> int:
    """Return the number of quantization levels of the node's result, or 0 if it gets no calibrated scale."""
    from torchao.quantization.pt2e.quantizer import SharedQuantizationSpec

    specs = [getattr(node.meta.get(ANNOTATION), "output_qspec", None)]
    specs += [getattr(user.meta.get(ANNOTATION), "input_qspec_map", {}).get(node) for user in node.users]
    for spec in filter(None, specs):
        seen = set()
        while isinstance(spec, SharedQuantizationSpec) and (place := spec.edge_or_node) not in seen:
            seen.add(place)
            owner = (place if isinstance(place, Node) else place[1]).meta[ANNOTATION]
            spec = owner.output_qspec if isinstance(place, Node) else owner.input_qspec_map[place[0]]
        if not getattr(spec, "is_dynamic", False) and (dtype := getattr(spec, "dtype", None)):
            return 0 if dtype.is_floating_point else 2 ** observers.bits(spec)
    return 0


def _carriers_and_readers(start: Node, varying: set[Node]) -> tuple[set[Node], set[Node]]:
    """Return the nodes that pass on the values of ``start`` without mixing in others, and the nodes that read those."""
    carriers, readers, waiting = {start}, set[Node](), [start]
    while waiting:
        node = waiting.pop()
        for user in (user for user in node.users if user not in carriers and (user in varying or user.op == "output")):
            if user.op != "output" and _carries(user, node, varying):
                carriers.add(user)
                waiting.append(user)
            else:
                readers.add(user)
    return carriers, readers - carriers


def _carries(user: Node, source: Node, varying: set[Node]) -> bool:
    if short_name(user) in JOINS or (writes.aliased(user) is source and not writes.written(user)):
        return True
    is_layer = short_name(user).startswith(("linear", "conv", "matmul", "mm", "addmm", "bmm"))
    is_alike = is_tensor(user) and is_tensor(source) and same_shape(shape(user), shape(source))
    return is_alike and not is_layer and _floats(user, varying) == [source]


def _is_harmful(
    model: GraphModule, join: Node, sample: Sample, expected: Sequence[torch.Tensor], sharing: Sequence[Node]
) -> bool:
    """Tell whether the step of ``join`` for the nodes in ``sharing`` loses much more than a step for each part."""
    steps: dict[Node, float] = {}

    def apart(node: Node, value: Any) -> Any:
        if (node is join or node in join.all_input_nodes) and value.numel():
            steps[node] = _step_size(value, join)
        return value if node is join else _round_to_step(value, steps.get(node))

    def shared(node: Node, value: Any) -> Any:
        return _round_to_step(value, steps.get(join)) if node in sharing else value

    results = [_run(model, sample, change) for change in (apart, shared)]
    return any(_loses(*outputs) for outputs in zip(expected, *results, strict=True))


def _is_erased(part: torch.Tensor, whole: torch.Tensor, node: Node) -> bool:
    return _loses(part, _round_to_step(part, _step_size(part, node)), _round_to_step(part, _step_size(whole, node)))


def _loses(wanted: torch.Tensor, apart: torch.Tensor, together: torch.Tensor) -> bool:
    if not wanted.is_floating_point() or not wanted.shape == apart.shape == together.shape:
        return False
    return _decibels(wanted, together) < min(_HARM_DB, _decibels(wanted, apart) - _HARM_MARGIN_DB)


def _step_size(values: torch.Tensor, like: Node) -> float:
    """Return the quantization step for ``values``, with as many levels as ``like`` has. A range always includes 0."""
    return (max(float(values.max()), 0.0) - min(float(values.min()), 0.0)) / _level_count(like)


def _round_to_step(value: torch.Tensor, step: float | None) -> torch.Tensor:
    return (value / step).round() * step if step else value


def _decibels(expected: torch.Tensor, actual: torch.Tensor) -> float:
    signal, noise = (float(item.double().nan_to_num(0, 0, 0).square().sum()) for item in (expected, actual - expected))
    return decibels(signal, noise)


def _run(model: GraphModule, sample: Sample, change: Callable[[Node, Any], Any]) -> Sequence[torch.Tensor]:
    """Run the model on the sample without changing its state, passing each tensor through ``change``."""
    state = {target for node in model.graph.nodes for target in writes.written(node)}

    class Watching(torch.fx.Interpreter):
        def run_node(self, n: Node) -> Any:
            value = super().run_node(n)
            if not isinstance(value, torch.Tensor):
                return value
            return change(n, value.clone() if n.op == "placeholder" or (n.op == "get_attr" and n in state) else value)

    remedy = "Check that the float model runs on it."
    with boundary(f"Calibration failed on {sample.label}", remedy, UsageError, code="bad-samples"), torch.no_grad():
        return Watching(model).run(*sample.tensors)
