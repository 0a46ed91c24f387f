"""Explain why a model cannot be exported, in the model's own terms: the line, the cause, and a rewrite that works."""

from __future__ import annotations

import contextlib
import linecache
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.nn.utils.rnn import PackedSequence

from etx._compat import torch_compat
from etx.errors import ExportError, chain, is_user_code
from etx.graph import control_flow, source_lines
from etx.graph.nodes import is_tensor, shape
from etx_builtins.diagnostics import _compat

_CAPTURE_CODES = ("capture-failed", "bad-dynamic-shapes")
_BRANCH_REMEDY = "Choose between tensors with `torch.where(condition, a, b)`, or between functions with `torch.cond`."
_LOOP_REMEDY = (
    "Write it with `torch.while_loop`, and bound its steps by a counter: end the condition with `& (step < 100)`."
)
_NUMBER_REMEDY = (
    "Keep it a tensor: compute with it, index with it, or mask with it, as in `x * (torch.arange(len(x)) < n)`."
)
_COUNT_REMEDY = "Use `x.shape[0]` for `len(x)`, and let one path take any count: operators take empty tensors too."
_NUMPY_REMEDY = "Use torch's function of the same name, on the tensor."
_PACKED_REMEDY = "Call the layer on one sequence without packing, and make its length dynamic."
_BOUND_REMEDY = "Say how large it may be on the next line, as in `torch._check(result.shape[0] <= 1000)`."
_SELECTION_REMEDY = (
    "Return the values before that selection, and select in the app; or use a recipe that takes dynamic shapes."
)


@contextlib.contextmanager
def explaining_capture() -> Iterator[None]:
    """Reword tracing errors that the model's code caused. Each error keeps its code."""
    try:
        yield
    except ExportError as error:
        if error.code in _CAPTURE_CODES and error.__cause__ and (found := _explain_value_dependence(chain(error))):
            raise ExportError(
                f"The model could not be captured: {found[0]}", found[1], code=error.code
            ) from error.__cause__
        raise


@contextlib.contextmanager
def explaining_sizes(programs: Iterable[ExportedProgram], except_codes: Sequence[str] = ()) -> Iterator[None]:
    """Reword a later step's error if a data-dependent size in ``programs`` may have caused it."""
    nodes = [node for program in programs for node in control_flow.all_calls(program) if is_tensor(node)]
    varying = next(
        (source_lines.quoted(node) for node in nodes if torch_compat.depends_on_values(node.meta["val"])), None
    )
    unbounded = next((source_lines.quoted(node) for node in nodes if _is_unbounded(node)), None)
    del nodes, programs
    try:
        yield
    except ExportError as error:
        if error.code in except_codes:
            raise
        if unbounded and error.code in ("lowering-failed", "serialization-failed"):
            cause = (
                f"A tensor's size depends on values and has no upper bound, which planning memory needs ({unbounded})."
            )
            raise ExportError(cause, _BOUND_REMEDY, code="unbounded-size") from error.__cause__
        if varying and error.__cause__ and any(map(_compat.needed_value, chain(error))):
            cause = f"The recipe needs to know a size that depends on values. The first such is at {varying}."
            raise ExportError(cause, _SELECTION_REMEDY, code=error.code) from error.__cause__
        if varying and error.__cause__ and error.code in ("quantization-failed", "lowering-failed"):
            cause = f"{error.cause} The cause may be a size that depends on values. The first such is at {varying}."
            raise ExportError(cause, _SELECTION_REMEDY, code=error.code) from error.__cause__
        raise


def refuse_unknown_types(program: ExportedProgram) -> None:
    for node in filter(is_tensor, control_flow.all_calls(program)):
        if node.meta["val"].dtype == torch.complex32:
            cause = f"ExecuTorch has no kernels for complex32, which the model makes at {source_lines.quoted(node)}."
            raise ExportError(cause, "Use complex64, as in `x.cfloat()`.", code="no-kernel")


def _is_unbounded(node: Node) -> bool:
    sizes = filter(torch_compat.depends_on_values, shape(node))
    return any(torch_compat.size_range(size)[1] is None for size in sizes)


def _explain_value_dependence(links: Sequence[BaseException]) -> tuple[str, str] | None:
    """Return a cause and a remedy if this chain of exceptions comes from Python code that needs a tensor's values."""
    frames = [frame for link in links for frame in traceback.extract_tb(link.__traceback__)]
    # An error inside a graph or a body of control flow has the user's frames only in its message.
    places = [(frame.filename, frame.lineno or 0) for frame in frames if _is_in_a_model(frame, frames)]
    places += [place for link in links for place in source_lines.frames_in(str(link))]
    where = f" ({source_lines.quoted_line(*places[-1])})" if places else ""
    text = linecache.getline(*places[-1]).strip() if places else ""
    calls = [frame for link in links for frame, _ in traceback.walk_tb(link.__traceback__)]
    if any(isinstance(value, PackedSequence) for call in calls for value in call.f_locals.values()):
        return f"a packed sequence has a layout that depends on the lengths' values{where}.", _PACKED_REMEDY
    if any(map(_compat.is_of_numpy, links)):
        return f"it converts a tensor to NumPy, which a program cannot call{where}.", _NUMPY_REMEDY
    if (kind := next(filter(None, map(_compat.needed_value, links)), None)) is None:
        return None
    if re.match(r"(while|for)\b", text):
        return f"its Python loops as often as a tensor's values say, and tracing knows no values{where}.", _LOOP_REMEDY
    if kind == "count":
        return (
            f"its code depends on how many values were selected, which varies from call to call{where}.",
            _COUNT_REMEDY,
        )
    if kind == "condition":
        return f"its Python decides by a tensor's value, and tracing knows no values{where}.", _BRANCH_REMEDY
    return f"it makes a tensor's value a Python number, and tracing knows no values{where}.", _NUMBER_REMEDY


def _is_in_a_model(frame: traceback.FrameSummary, frames: Sequence[traceback.FrameSummary]) -> bool:
    """Tell whether the frame is in the model's code, and not in a plugin or in the code that called etx."""
    first = next((index for index, other in enumerate(frames) if other.name == "forward"), len(frames))
    return is_user_code(frame.filename) and any(frame is other for other in frames[first:])
