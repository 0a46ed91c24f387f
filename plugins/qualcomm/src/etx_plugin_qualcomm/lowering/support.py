"""Decide which operators of an Edge graph the NPU can run, by translating each and asking QNN's validator."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

import etx
from etx.graph import Constants, Editor, fold_constants, is_float, is_tensor, make_pass, op_name, stays_on_cpu
from etx_plugin_qualcomm import operators
from etx_plugin_qualcomm.lowering import encodings
from etx_plugin_qualcomm.lowering.graph import UnsupportedError
from etx_plugin_qualcomm.lowering.translate import translate
from etx_plugin_qualcomm.native import compiler
from etx_plugin_qualcomm.options import SOCS
from etx_plugin_qualcomm.quantization import marks
from etx_plugin_qualcomm.records import Operator

_REFUSAL = "qualcomm_refusal"
_STORED = "qualcomm_stored"
_IN_FLOAT = "it is left in float32, which the NPU lacks"
_TYPES = (torch.float32, torch.int32, torch.int64, torch.bool)
_LARGEST_SCALE = 2.0**100
_LARGE_CONSTANT = 1024


def refusal(node: Node) -> str | None:
    """Return why ``check_support`` found that the NPU cannot run ``node``, or None."""
    if marks.is_in_float(node):
        return _IN_FLOAT
    return node.meta.get(_REFUSAL) if operators.kind(node) else "the NPU has no such operator"


def refuse(node: Node, reason: str) -> None:
    node.meta[_REFUSAL] = reason


def is_stored(node: Node) -> bool:
    """Tell whether ``check_support`` found ``node`` to be a constant, or the dequantized value of one."""
    return bool(node.meta.get(_STORED))


def check_support(_method: str, program: ExportedProgram) -> ExportedProgram:
    """Record on each operator its encodings, and any reason why it must stay on the CPU.

    A partitioner could not do that, since it sees no weights and may not change the graph.
    """
    # The conversion to the Edge dialect has made tensors of numbers, and casts them as the program runs.
    return make_pass(fold_constants, _record, functional=False)(program, etx.Context()).program


def _record(editor: Editor) -> None:
    graph, constants, target = editor.graph, editor.constants, compiler.target()
    graph.eliminate_dead_code()
    if not target.is_float:
        encodings.fold(editor)  # With --debug, and for the staged tester, it has not been done yet.
        encodings.bind(editor)
    _separate_weights(graph, constants)
    alike: dict[Hashable, list[Node]] = {}
    for node in filter(operators.kind, graph.nodes):
        node.meta[_REFUSAL] = _plain_refusal(node, constants)
        if not node.meta[_REFUSAL] and operators.kind(node) != "getitem":
            alike.setdefault(_form(node, constants), []).append(node)
    translated, reasons = dict[Hashable, list[Operator]](), dict[Hashable, str]()
    for form, (node, *_) in alike.items():
        inputs = [item for item in node.all_input_nodes if not is_stored(item)]
        try:
            translated[form] = translate(inputs, [node], [node], constants, SOCS[target.soc])[0]
        except UnsupportedError as error:
            reasons[form] = str(error)
    for form, is_valid in zip(translated, compiler.accepts([*translated.values()]), strict=True):
        if not is_valid:
            reasons[form] = f"QNN does not take these types or shapes on the {target.soc}"
    for form, reason in reasons.items():
        for node in alike[form]:
            refuse(node, reason)


def _plain_refusal(node: Node, constants: Constants) -> str | None:
    """Return a reason that needs no translation to be found."""
    if operators.kind(node) == "getitem":
        return None
    if stays_on_cpu(node):
        return "it is kept on the CPU"
    variables = [item for item in node.all_input_nodes if not encodings.is_stored(item, constants)]
    if not variables:
        return "it reads only constants"
    result: Any = node.meta.get("val")
    if isinstance(result, tuple | list):
        if any(op_name(user) != "getitem" or user.args[1] for user in node.users):
            return "the NPU gives only its first result"
        result = result[0]
    tensors: list[Any] = [result, *(item.meta.get("val") for item in node.all_input_nodes)]
    if not all(isinstance(x, torch.Tensor) and all(type(size) is int and size for size in x.shape) for x in tensors):
        return "the NPU takes only tensors of a fixed size that are not empty"
    if odd := next((x.dtype for x in tensors if x.dtype not in _TYPES), None):
        return f"the NPU does not take {odd}"
    if not all(x.is_contiguous() for x in (result, *(item.meta["val"] for item in variables))):
        return "the NPU takes only contiguous tensors"
    return None if compiler.target().is_float else _float_refusal(node, variables, result)


def _separate_weights(graph: Graph, constants: Constants) -> None:
    """Give each reader of a quantized constant its own dequantize node, which then goes where that reader goes."""
    for node in [node for node in graph.nodes if encodings.is_stored(node, constants)]:
        node.meta[_STORED] = True
        for user in list(node.users)[1:] if node not in constants else ():
            with graph.inserting_before(user):
                user.replace_input_with(node, graph.node_copy(node))


def _float_refusal(node: Node, variables: list[Node], result: torch.Tensor) -> str | None:
    """Refuse an operator of a quantized graph that is in float. The NPU would compute it in float16, if at all."""
    known = encodings.of(node)
    pairs = zip(encodings.operands(node), known.inputs, strict=True)
    is_encoded = all(encoding or item not in variables or not is_float(item) for item, encoding in pairs)
    is_encoded &= bool(known.result) or not result.is_floating_point()
    if not all(0 < item.scale < _LARGEST_SCALE for item in (*known.inputs, known.result) if item):
        return "the samples give it a range that is not finite"
    return None if is_encoded else _IN_FLOAT


def _form(node: Node, constants: Constants) -> Hashable:
    """Return what decides whether the NPU takes a node. Of a large constant, only the type and the shape do."""

    def described(item: Node) -> Any:
        value = item.meta["val"]
        if item in constants and value.numel() <= _LARGE_CONSTANT and not is_float(item):
            return constants[item].tolist(), value.dtype
        is_finite = item not in constants or bool(constants[item].isfinite().all())
        stored = (
            (op_name(item) if item.op == "call_function" else True) if encodings.is_stored(item, constants) else None
        )
        inner = torch.fx.map_arg(item.args[1:], lambda x: x.meta["val"].shape) if isinstance(stored, str) else None
        return stored, inner, is_finite, value.dtype, tuple(value.shape) if is_tensor(item) else None

    known = encodings.of(node)
    bits = [item and (item.low, item.high) for item in (*known.inputs, known.result)]
    return op_name(node), repr((torch.fx.map_arg((node.args, node.kwargs), described), bits))
