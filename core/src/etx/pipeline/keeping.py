"""Which of the user's modules ``--keep-float`` and ``--keep-on-cpu`` name."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence

from torch.export import ExportedProgram
from torch.fx import Node

from etx import graphs
from etx.errors import UsageError, suggest
from etx.job import Request


def _with_containers(paths: Iterable[str]) -> list[str]:
    """A container such as ModuleList is never called, so it is in no node's stack."""
    return [path.rsplit(".", cut)[0] for path in paths for cut in range(path.count("."), -1, -1)] or [graphs.ROOT]


def named(paths: Iterable[str], globs: Iterable[str]) -> bool:
    """Whether a glob names one of these modules, or one that holds it."""
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs for name in _with_containers(paths))


def matches(node: Node, globs: Iterable[str]) -> bool:
    return node.op == "call_function" and named(graphs.module_paths(node), globs)


def check(request: Request, programs: Sequence[ExportedProgram]) -> None:
    nodes = [node for program in programs for node in graphs.calls(program.graph_module)]
    for flag, globs in (("--keep-float", request.keep_float), ("--keep-on-cpu", request.keep_on_cpu)):
        for glob in globs:
            if not any(matches(node, [glob]) for node in nodes):
                known = list(
                    dict.fromkeys(name for node in nodes for name in _with_containers(graphs.module_paths(node)))
                )
                listing = f"The modules are: {', '.join(known[:12])}{', ...' if len(known) > 12 else '.'}"
                raise UsageError(
                    f"{flag} {glob} matches no module that computes anything.", suggest(glob, known, listing)
                )
