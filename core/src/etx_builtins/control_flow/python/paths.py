"""Call a module once for each path through its decisions, and join the paths where it returns."""

from __future__ import annotations

import linecache
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etx._compat import torch_compat
from etx.errors import ExportError, is_user_code
from etx.graph import source_lines
from etx_builtins.control_flow import _compat
from etx_builtins.control_flow.outline import MOST_PATHS
from etx_builtins.control_flow.python import joins
from etx_builtins.control_flow.python.sides import CannotJoin, Recording, Side

_BRANCH_REMEDY = "Choose between tensors with `torch.where(condition, a, b)`, or between functions with `torch.cond`."
_LOOP_REMEDY = (
    "Compute all steps at once, or write it with `torch.while_loop`, and bound its steps by a counter: end the "
    "condition with `& (step < 100)`."
)


class _Undecided(BaseException):
    """This stops a run at a decision that has no answer yet. The model's own ``except Exception`` lets it pass."""

    def __init__(self, condition: torch.Tensor) -> None:
        self.condition = condition
        frames = [frame for frame in traceback.extract_stack() if is_user_code(frame.filename)]
        self.place = (frames[-1].filename, frames[-1].lineno or 0) if frames else ("the model", 0)


class _GiveUp(BaseException):
    """The paths through a module cannot be joined where it returns, so the module that called it must try."""

    def __init__(self, reason: str, place: tuple[str, int]) -> None:
        self.reason, self.place = reason, place


@dataclass
class _Run:
    """One call of a module, which gives ``answers`` to its decisions in turn, and stops at the next one."""

    answers: tuple[bool, ...]
    # The conditions that were answered, and the last node before each.
    conditions: list[tuple[torch.Tensor, Node]] = field(default_factory=list)
    facts: dict[Any, tuple[bool, Any]] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    result: Any = None
    stop: _Undecided | None = None
    # The model's own ``raise`` or ``assert``.
    refusal: Exception | None = None
    # The symbols that the run did not make itself.
    older_sizes: set[Any] = field(default_factory=set)


class Paths:
    """The runs that are under way in one tracing, the innermost last."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []
        # The decisions of these modules count as their callers'.
        self._transparent: set[torch.nn.Module] = set()
        self.recording = Recording()

    @property
    def is_active(self) -> bool:
        return bool(self._runs)

    def is_conditional(self, symbols: Any) -> bool:
        """Tell whether a check of these symbols is made on one path only, and so says nothing of them elsewhere."""
        return any(run.conditions and symbols <= run.older_sizes for run in self._runs)

    def decide(self, value: torch.Tensor | torch.SymBool) -> bool:
        if isinstance(value, torch.Tensor):
            key = id(value), torch_compat.write_count(value)
        elif statically_known_true(value) or statically_known_true(torch.sym_not(value)):
            return statically_known_true(value)
        else:
            key = torch_compat.size_expression(value)  # type: ignore[arg-type]
        if known := next((run.facts[key] for run in self._runs if key in run.facts), None):
            return known[0]
        run = self._runs[-1]
        condition = value.reshape(()).bool() if torch.is_tensor(value) else torch.scalar_tensor(value, dtype=torch.bool)
        if len(run.conditions) == len(run.answers):
            run.conditions.append((condition, self.recording.last()))
            raise _Undecided(condition)
        run.facts[key] = run.answers[len(run.conditions)], value  # The value is kept, so that its id stays its own.
        run.conditions.append((condition, self.recording.last()))
        return run.facts[key][0]

    def call(self, module: torch.nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if module in self._transparent:
            return forward(*args, **kwargs)
        start, restore = self.recording.last(), _snapshot(module)

        def run(answers: tuple[bool, ...]) -> _Run:
            restore()
            return self._run(_Run(answers), lambda: forward(*args, **kwargs))

        while True:
            count = len(self._transparent)
            try:
                result = _Tree(run, self.recording, module).follow(run(())).result
                self.recording.check(self.recording.since(start) if not self._runs else ())
                return result
            except CannotJoin as error:
                raise _refusal(_GiveUp(str(error), ("the model", 0))) from None
            except _GiveUp as error:
                self.recording.discard(self.recording.since(start))
                restore()
                if len(self._transparent) == count:  # It is this module's, and not that of one inside it.
                    if not self._runs:
                        raise _refusal(error) from None
                    self._transparent.add(module)
                    raise

    def _run(self, run: _Run, forward: Callable[[], Any]) -> _Run:
        start = self.recording.last()
        if run.answers:
            _compat.forget_counts()
            run.older_sizes = _compat.known_sizes()
        self._runs.append(run)
        try:
            with _compat.keeping_the_module_stack():
                run.result = forward()
        except _Undecided as stop:
            run.stop = stop
        except Exception as error:
            if not (run.answers and _is_raised_by_the_model(error)):
                raise
            run.refusal = error
        finally:
            self._runs.pop()
        run.nodes = self.recording.since(start)
        return run


class _Tree:
    """The paths through one call of a module."""

    def __init__(self, run: Callable[[tuple[bool, ...]], _Run], recording: Recording, module: torch.nn.Module) -> None:
        self._run, self._recording, self._module, self._forks = run, recording, module, 0

    def follow(self, run: _Run) -> Side:
        """Return all that happens from the start of ``run`` to the module's end, on every path that goes on from it."""
        first_check = len(run.answers)
        while run.stop:
            place, keep = run.stop.place, _snapshot(self._module)
            self._forks += 1
            if self._forks >= MOST_PATHS:
                raise _GiveUp(f"there are more than {MOST_PATHS} paths", place)
            try:
                both = [self._again(run, answer) for answer in (True, False)]
                if not any(other.refusal for other in both):
                    side = self._join(run, both)
                    keep()
                    return self._checked(side, run, first_check)
            except CannotJoin as error:
                raise _GiveUp(str(error), place) from None
            # The model raises an error on one side. So this is a check, and the run goes on along the other side.
            self._recording.discard([node for other in (run, *both) for node in other.nodes])
            if all(other.refusal for other in both):
                raise both[0].refusal  # type: ignore[misc]
            run = self._run((*run.answers, not both[0].refusal))
        return self._checked(Side(run.nodes, run.result), run, first_check)

    def _again(self, run: _Run, answer: bool) -> _Run:
        before = list(self._module.buffers())
        other = self._run((*run.answers, answer))
        if len(other.conditions) < len(other.answers):
            raise CannotJoin("the module does not do the same when it is called again")
        self._recording.match(*(_up_to(item, len(run.answers)) for item in (other, run)))
        if any(old is not new for old, new in zip(before, self._module.buffers(), strict=True)):
            raise CannotJoin("the module assigns a new tensor to a buffer")
        return other

    def _join(self, run: _Run, both: Sequence[_Run]) -> Side:
        sides = [self.follow(other) for other in both]
        start = self._recording.last()
        for side in sides:
            # A check that followed has replaced the run, so its nodes are matched only now.
            side.shared = self._recording.match(side.nodes, _up_to(run, len(run.answers)))
        assert run.stop
        result = joins.join(self._recording, run.stop.condition, sides, run.stop.place)
        return Side([*run.nodes, *self._recording.since(start)], result)

    def _checked(self, side: Side, run: _Run, first: int) -> Side:
        """Make the program fail where the model would raise an error."""
        start = self._recording.last()
        checks = [(condition, answer) for (condition, _), answer in zip(run.conditions, run.answers, strict=False)]
        result = joins.failing_unless(checks[first:], side.result) if checks[first:] else side.result
        return Side([*side.nodes, *self._recording.since(start)], result)


def _up_to(run: _Run, decision: int) -> list[Node]:
    """Return the nodes that a run made before a decision."""
    last = run.conditions[decision][1]
    return run.nodes[: run.nodes.index(last) + 1] if last in run.nodes else []


def _snapshot(module: torch.nn.Module) -> Callable[[], None]:
    """Return a function that gives the module and those inside it the attributes that they have now."""
    saved = [(table, dict(table)) for part in module.modules() for table in _compat.attributes(part)]

    def restore() -> None:
        for table, old in saved:
            table.clear()
            table.update(old)

    return restore


def _is_raised_by_the_model(error: Exception) -> bool:
    last = traceback.extract_tb(error.__traceback__)[-1]
    return is_user_code(last.filename) and bool(re.search(r"\b(raise|assert)\b", last.line or ""))


def _refusal(error: _GiveUp) -> ExportError:
    is_loop = re.search(r"\b(while|for)\b", linecache.getline(*error.place))
    what = "loops as often as a tensor's values say" if is_loop else "decides by a tensor's value"
    where = f" ({source_lines.quoted_line(*error.place)})" if error.place[1] else ""
    return ExportError(
        f"The model could not be captured: its Python {what}, and {error.reason}{where}.",
        _LOOP_REMEDY if is_loop else _BRANCH_REMEDY,
        code="capture-failed",
    )
