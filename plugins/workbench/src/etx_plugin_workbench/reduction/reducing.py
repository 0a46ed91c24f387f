"""Shrink a failing export to the fewest operators that fail in the same way, and find a flag that avoids it."""

from __future__ import annotations

import bisect
import contextlib
import io
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

import etx
from etx.graph import module_name
from etx_plugin_workbench import flags
from etx_plugin_workbench.reduction import reproducer
from etx_plugin_workbench.reduction.subgraphs import Cutter
from etx_plugin_workbench.workers import Outcome, session

# Flags that say how to export, and so apply to a part of the model as to the whole.
_OF_THE_RECIPE = ("-r", "-O", "--plugin", "--pass", "--skip-pass")
_MOST_TRIED_SINGLY = 24
_MOST_SAMPLES = 4


def _kind(outcome: Outcome) -> Any:
    """Equal for failures that are alike. Names and numbers differ between a model and a part of it."""
    if "exit_code" not in outcome or outcome["code"] == "quantization-loss":
        return None
    return outcome["exit_code"], outcome["code"], outcome["raised"]


def smallest(steps: list[Node], fails: Callable[[Sequence[Node]], bool]) -> list[Node]:
    """Halve while a half fails, trim each end by bisection, and then drop what can be dropped singly."""
    while len(steps) > 1:
        halves = steps[: len(steps) // 2], steps[len(steps) // 2 :]
        if (half := next(filter(fails, halves), None)) is None:
            break
        steps = half
    steps = steps[: 1 + bisect.bisect_left(range(1, len(steps)), True, key=lambda end: fails(steps[:end]))]
    steps = steps[bisect.bisect_left(range(1, len(steps)), True, key=lambda start: not fails(steps[start:])) :]
    for node in steps[1:-1] if len(steps) <= _MOST_TRIED_SINGLY else ():
        if fails(rest := [other for other in steps if other is not node]):
            steps = rest
    return steps


def reduce(arguments: list[str], fault: Outcome, path: Path, timeout: float) -> Outcome:
    draft = etx.Draft(arguments)
    recipe = [
        part
        for pair in zip(arguments[1::2], arguments[2::2], strict=False)
        if pair[0] in _OF_THE_RECIPE
        for part in pair
    ]
    with session(timeout) as call, tempfile.TemporaryDirectory(prefix="etx-") as folder:
        trial, saved = Path(folder, "trial.pt2"), dict[tuple[Node, ...], bytes | None]()

        def export(given: Sequence[str]) -> Outcome:
            return call("export", arguments=[*given, "--no-cache"])

        def fails(steps: Sequence[Node]) -> bool:
            if (key := tuple(steps)) not in saved:
                saved[key], content = None, io.BytesIO()
                with contextlib.suppress(RuntimeError, ValueError, TypeError):  # A part that cannot stand alone.
                    torch.export.save(cutter.cut(steps), content, extra_files={reproducer.MARK: ""})
                    trial.write_bytes(content.getvalue())
                    if _kind(export([str(trial), *recipe])) == _kind(fault):
                        saved[key] = content.getvalue()
            return saved[key] is not None

        steps: list[Node] = []
        for sample in draft.samples[:_MOST_SAMPLES]:
            cutter = Cutter(draft.program, sample)
            if cutter.steps and fails(cutter.steps):
                steps = smallest(cutter.steps, fails)
                break
        found: dict[str, Any] = {"reproducer": None}
        if steps:
            reproducer.KIND.save(path, saved[tuple(steps)] or b"")
            found["reproducer"] = {
                "path": str(path),
                "operators": [str(node.target) for node in steps],
                "modules": list(dict.fromkeys(map(module_name, steps))),
                "command": shlex.join(["etx", "export", str(path), *recipe, "-o", str(path.with_suffix(".pte"))]),
            }

        def mends_part(more: list[str]) -> bool:
            return not steps or "exit_code" not in export([str(path), *recipe, *more])

        candidates = _candidates(arguments[2], fault, steps, mends_part)
        working = next((more for more in candidates if "exit_code" not in export([*arguments, *more])), None)
    return found | {"workaround": working and shlex.join(working)}


def _candidates(
    recipe: str, fault: Outcome, steps: Sequence[Node], mends_part: Callable[[list[str]], bool]
) -> Iterator[list[str]]:
    """The mildest first. The same operator is likely to fail elsewhere in the model too."""
    spec = flags.spec_of(recipe)
    passes = spec.passes if spec else ()
    named = [name for name in passes if name == fault["pass_name"]]
    yield from (["--skip-pass", name] for name in named)
    targets = {node.target for node in steps}
    alike = [node for node in steps[0].graph.nodes if node.target in targets] if steps else []
    scopes = dict.fromkeys(tuple(dict.fromkeys(map(module_name, nodes))) for nodes in (steps, alike) if nodes)
    for flag in ("--keep-on-cpu", "--keep-float"):
        yield from ([part for name in names for part in (flag, name)] for names in scopes)
    if steps:
        yield from filter(mends_part, (["--skip-pass", name] for name in passes if name not in named))
