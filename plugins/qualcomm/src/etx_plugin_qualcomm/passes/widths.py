"""``qualcomm/widths``: choose the operators that get 16-bit activations in the int8 recipe.

The operators that write and read a tensor must all have 16 bits for that tensor to gain. So tensors are taken in the
order of the noise that they add, divided by the work of those operators, until the outputs are accurate enough.
"""

from __future__ import annotations

import itertools
import math

from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Editor, PassResult, arguments, is_float, make_pass, module_name, reached, shape
from etx_plugin_qualcomm import operators
from etx_plugin_qualcomm.quantization import marks, sensitivity

_SAMPLES = 16
# An element that a vector unit handles takes about as long as this many multiplications of the matrix unit.
_COST_OF_AN_ELEMENT = 32


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    def choose(editor: Editor) -> None:
        tensors = {node: ends for node in editor.graph.nodes if is_float(node) and (ends := _narrow_ends(node, editor))}
        if not tensors or not (samples := list(itertools.islice(context.samples(), _SAMPLES))):
            return
        noise = sensitivity.noise_of_8_bits(program, editor.constants, list(tensors), samples)
        total = sum(map(_products, editor.graph.nodes))
        wide = _chosen(noise, tensors, total * getattr(context.options, "int16_budget", 0))
        for node in wide:
            marks.widen(node)
        if layers := [node for node in editor.graph.nodes if node in wide and _products(node)]:
            names = list(dict.fromkeys(map(module_name, layers)))
            percent = math.ceil(100 * sum(map(_products, layers)) / total)
            context.note(
                f"{percent}% of the multiplications have 16-bit activations, in "
                f"{', '.join(names[:3])}{f' and {len(names) - 3} more' if len(names) > 3 else ''}."
            )

    return make_pass(choose, functional=False)(program, context)


def _chosen(noise: dict[Node, float], tensors: dict[Node, set[Node]], budget: float) -> set[Node]:
    """Return the operators to widen. The noise of all tensors together should come to at most 1."""
    wide, left = set[Node](), dict(noise)
    work = {
        node: (_products(node), math.prod(shape(node)) * _COST_OF_AN_ELEMENT)
        for ends in tensors.values()
        for node in ends
    }

    def cost(tensor: Node, with_elements: bool) -> float:
        return sum(work[node][0] + with_elements * work[node][1] for node in tensors[tensor] - wide)

    while sum(left.values()) > 1 and (affordable := [tensor for tensor in left if cost(tensor, False) <= budget]):
        best = max(affordable, key=lambda tensor: left[tensor] / (cost(tensor, True) + 1))
        # What is left to gain within the budget may be nothing beside the noise that stays.
        if sum(left[tensor] for tensor in affordable) < sum(left.values()) / 10:
            break
        budget -= cost(best, False)
        wide |= tensors[best]
        left = {tensor: value for tensor, value in left.items() if not tensors[tensor] <= wide}
    return wide


def _narrow_ends(node: Node, editor: Editor) -> set[Node]:
    """Return the operators of 8 bits among the one that writes a tensor and those that read it or its views."""
    is_passed_on = operators.kind(node) in operators.SELECTIONS and operators.kind(node.all_input_nodes[0])
    if node in editor.constants or is_passed_on:
        return set()
    found = reached([node], lambda x: x.users if x is node or operators.kind(x) in operators.SELECTIONS else ())
    return {
        item
        for item in found
        if operators.kind(item) in operators.NARROW - operators.VIEWS and is_float(item) and _is_fixed(item)
    }


def _is_fixed(node: Node) -> bool:
    return all(isinstance(size, int) for size in shape(node))


def _products(node: Node) -> int:
    name = operators.kind(node)
    if name not in (*operators.LAYERS, "product") or not _is_fixed(node):
        return 0
    terms = shape(node.all_input_nodes[0])[-1:] if name == "product" else shape(arguments(node)["weight"])[1:]
    return math.prod(shape(node)) * math.prod(terms) if all(isinstance(size, int) for size in terms) else 0
