"""Which of the user's modules a node came from, and which nodes a glob such as ``encoder.layer.5.*`` names."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable

from torch.fx import Node

from etx.errors import UsageError, suggest

# The name of the model itself, for operators that are in none of its modules.
ROOT = "(model)"


def module_paths(node: Node) -> list[str]:
    """The modules that ``node`` came from, as ``named_modules()`` names them, outermost first, without the model."""
    stack = (node.meta.get("nn_module_stack") or {}).values()
    return [path for path, _ in stack if path and not path.startswith("_empty_nn_module_stack")]


def module_name(node: Node) -> str:
    """The innermost of ``module_paths``, or ``(model)``."""
    return [ROOT, *module_paths(node)][-1]


def _with_containers(paths: Iterable[str]) -> list[str]:
    """A container such as ModuleList is never called, so it is in no node's stack."""
    return [path.rsplit(".", cut)[0] for path in paths for cut in range(path.count("."), -1, -1)] or [ROOT]


def names_any(paths: Iterable[str], globs: Iterable[str]) -> bool:
    """Whether a glob names one of these modules, or one that holds it."""
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs for name in _with_containers(paths))


def in_modules(node: Node, globs: Iterable[str]) -> bool:
    """Whether ``node`` is a call inside a module that one of the globs names, as ``--keep-float`` reads them."""
    return node.op == "call_function" and names_any(module_paths(node), globs)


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
