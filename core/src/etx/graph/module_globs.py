"""Find the user's module that a node came from, and match nodes against globs such as ``encoder.layer.5.*``."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable

from torch.fx import Node

from etx.errors import UsageError, suggest

# The name of the model itself, for operators that are in none of its modules.
ROOT = "(model)"


def module_paths(node: Node) -> list[str]:
    """Return the ``named_modules()`` names of the modules around ``node``, outermost first and without the model."""
    stack = (node.meta.get("nn_module_stack") or {}).values()
    return [path for path, _ in stack if path and not path.startswith("_empty_nn_module_stack")]


def module_name(node: Node) -> str:
    """Return the name of the innermost module that ``node`` came from, or ``(model)``."""
    return [ROOT, *module_paths(node)][-1]


def _with_containers(paths: Iterable[str]) -> list[str]:
    """Add each path's ancestors. A container such as ModuleList is never called, so no node's stack has it."""
    return [path.rsplit(".", cut)[0] for path in paths for cut in range(path.count("."), -1, -1)] or [ROOT]


def matches_any(paths: Iterable[str], globs: Iterable[str]) -> bool:
    """Tell whether a glob matches one of these modules, or a module that contains one."""
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs for name in _with_containers(paths))


def in_modules(node: Node, globs: Iterable[str]) -> bool:
    """Tell whether ``node`` is a call inside a module that a glob matches. Globs work as in ``--keep-float``."""
    return node.op == "call_function" and matches_any(module_paths(node), globs)


def check_globs(option: str, globs: Iterable[str], nodes: Iterable[Node]) -> None:
    """Raise a ``UsageError`` that names ``option`` if one of its globs matches none of the nodes."""
    calls = [node for node in nodes if node.op == "call_function"]
    for glob in globs:
        if not any(in_modules(node, [glob]) for node in calls):
            known = list(dict.fromkeys(name for node in calls for name in _with_containers(module_paths(node))))
            listing = f"The modules are: {', '.join(known[:12])}{', ...' if len(known) > 12 else '.'}"
            raise UsageError(
                f"{option} {glob} matches no module that computes anything.",
                suggest(glob, known, listing),
                code="unknown-module",
            )
