"""``coreml/float16``: mark the operators that must stay in float32. They remain inside the Core ML partition."""

from __future__ import annotations

import operator
from collections.abc import Iterator

from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import (
    Editor,
    Float16Survey,
    PassResult,
    get_mark,
    is_float,
    is_tensor,
    make_pass,
    mark,
    packet_name,
    reached,
    shape,
    survey_float16,
)
from etx_plugin_coreml import marks
from etx_plugin_coreml.lowering import nodes

# The methods that share no layer and no state with another.
SEPARATE_METHODS = "coreml/separate-methods"
_INFINITE = "it reads a mask that may hold -Inf, or a number that float16 does not have"
# A step in the input of these is a whole unit of their result.
_STEPS = {"floor", "ceil", "round", "trunc", "frac", "remainder", "fmod", "floor_divide", "bucketize", "searchsorted"}
_CASTS = {"to", "_to_copy", "type_as"}
_WAVES, _LARGEST_ANGLE = {"sin", "cos", "tan"}, 8
# A position or an angle that comes out of these is no more exact than float16 makes it.
_LAYERS = ("linear", "conv", "layer_norm", "group_norm", "rms_norm", "batch_norm", "softmax", "embedding")


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    if not context.shares_tensors:
        context.state.setdefault(SEPARATE_METHODS, set()).add(context.method)
    program = make_pass()(program, context).program  # Without in-place operators and dropout.
    found: dict[Node, str] = {}

    def choose(editor: Editor) -> None:
        calls = [node for node in editor.graph.nodes if node.op == "call_function" and _has_floats(node)]
        survey = survey_float16(program, context, calls)
        context.largest_outlier = min(context.largest_outlier, survey.largest_outlier)
        found.update(
            dict.fromkeys(_positions(calls, survey), "it computes a position or an angle, which must be exact")
        )
        found.update({node: reason for node in calls if (reason := survey.reason(node))})
        found.update({node: _INFINITE for node in calls if get_mark(node, "common/reads-infinity")})
        found.update({node: "--keep-float names it" for node in calls if context.keeps_float(node)})
        for node, reason in found.items():
            mark(node.all_input_nodes[0] if node.target is operator.getitem else node, marks.FLOAT32)
            editor.decline(node, reason)
        if survey.unbounded.intersection(calls):
            names = ", ".join(node.name for node in survey.unknown_inputs)
            context.note(
                f"What {names} reaches before a norm stays in float32 and off the Neural Engine, since no sample shows "
                "its range. Give real inputs with --calibrate."
            )

    return make_pass(choose, functional=False)(program, context)


def _has_floats(node: Node) -> bool:
    return bool(nodes.tensors(node)) and any(
        x.is_floating_point() for item in (node, *node.all_input_nodes) for x in nodes.tensors(item)
    )


def _positions(calls: list[Node], survey: Float16Survey) -> Iterator[Node]:
    """Yield what computes a coordinate, an index or an angle. float16 holds 1,000 only to within a quarter."""
    for node in calls:
        name, sources = packet_name(node), list(filter(is_float, node.all_input_nodes))
        if name.startswith("grid_sampler"):
            yield from (node, *_formula(sources[1:]))
        elif name in _STEPS or node.kwargs.get("rounding_mode") or (name in _CASTS and not is_float(node)):
            yield from (node, *_formula(sources))
        elif name in _WAVES:
            formula = _formula(sources)
            # Later positions may be larger than those in the samples.
            counts = any(is_tensor(x) and not is_float(x) for item in formula for x in item.all_input_nodes)
            if counts or any(survey.largest.get(source, 0) > _LARGEST_ANGLE for source in sources):
                yield from (node, *formula)


def _formula(ends: list[Node]) -> list[Node]:
    """Return the operators that compute ``ends`` from the results of layers, or from integers."""

    def is_part(node: Node) -> bool:
        name = packet_name(node)
        is_product = name in ("matmul", "bmm", "mm") and str(shape(node.all_input_nodes[0])[-1]) != "1"
        return bool(name) and is_float(node) and not name.startswith(_LAYERS) and not is_product

    return sorted(reached(filter(is_part, ends), lambda node: filter(is_part, node.all_input_nodes)))
