"""Add nodes to a graph, each with its fake value and with the module and source line of the node that it replaces."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from etx._compat import torch_compat
from etx.graph.nodes import same_shape, shape

aten = torch.ops.aten
PREFERS_FLOAT = "etx_prefers_float"
PREFERS_DYNAMIC = "etx_prefers_dynamic"
# No quantizer may quantize a node with this mark.
EXACT = "etx_exact"
# No partitioner may delegate a node with this mark.
_ON_CPU = "etx_on_cpu"


def mark(node: Node, name: str, value: object = True) -> None:
    """Set a mark that survives retracing. Start ``name`` with your plugin's prefix, and use plain data as ``value``."""
    node.meta["custom"] = {**node.meta.get("custom", {}), name: value}


def marking(*names: str) -> AbstractContextManager[None]:
    """Return a context manager that sets these marks on every node that is traced inside it."""
    return torch.fx.traceback.annotate(dict.fromkeys(names, True))


def get_mark(node: Node, name: str) -> Any:
    """Return the value that ``mark`` has set on ``node``, or None."""
    return node.meta.get("custom", {}).get(name)


def is_marked(node: Node, name: str) -> bool:
    return bool(get_mark(node, name))


def prefer_float(node: Node) -> None:
    """Mark ``node`` as inaccurate in integers. A quantizer should skip it if the backend can run it in float."""
    mark(node, PREFERS_FLOAT)


def prefers_float(node: Node) -> bool:
    """Tell whether ``prefer_float`` has marked ``node``, or the node that it replaced."""
    return is_marked(node, PREFERS_FLOAT)


def prefers_dynamic(node: Node) -> bool:
    """Tell a quantizer whether ``node`` needs dynamic quantization, because no calibrated range suits it.

    A quantizer that can choose ranges at run time should annotate the node that way. Otherwise etx leaves it in float.
    """
    return is_marked(node, PREFERS_DYNAMIC)


def keep_on_cpu(node: Node, reason: str = "") -> None:
    """Mark ``node`` so that it, and any node that replaces it, runs unquantized on the CPU.

    A backend gives its ``reason``, which goes into the manifest, and the user's CPU recipe may then take the node.
    Without a reason, the node runs on the runtime's own kernels under every recipe.
    """
    mark(node, _ON_CPU, reason if reason and not needs_own_kernel(node) else True)
    for name in (PREFERS_FLOAT, EXACT):
        mark(node, name)


def cpu_reason(node: Node) -> str:
    """Return the reason that ``keep_on_cpu`` was given for ``node``, if any."""
    reason = get_mark(node, _ON_CPU)
    return reason if isinstance(reason, str) else ""


def needs_own_kernel(node: Node) -> bool:
    """Tell whether any backend could lose a NaN, an Inf or an integer's low bits in ``node``."""
    return stays_on_cpu(node) and not cpu_reason(node)


def stays_on_cpu(node: Node) -> bool:
    """Tell whether ``keep_on_cpu`` has marked ``node``, as etx does for arithmetic that must be exact."""
    return is_marked(node, _ON_CPU)


class Builder:
    """A builder inserts nodes: after ``add = Builder(origin)``, ``add(aten.relu.default, x)`` goes before ``origin``.

    Each new node belongs to the module of ``origin``. Its shape and dtype are computed at once.
    """

    def __init__(self, origin: Node, *, prefer_float: bool = False) -> None:
        self._origin = origin
        self._prefers_float = prefer_float

    @property
    def _graph(self) -> Graph:
        return self._origin.graph

    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        node = self._unevaluated(target, args, kwargs)
        values, named = torch.fx.map_arg((args, kwargs), lambda source: source.meta["val"])
        with torch_compat.fake_mode(node.graph):
            node.meta["val"] = target(*values, **named)
        return node

    def _unevaluated(self, target: Any, args: Any, kwargs: Any) -> Node:
        origin = self._origin
        with origin.graph.inserting_before(origin):
            node = origin.graph.call_function(target, args, kwargs)
        node.meta.update({key: origin.meta[key] for key in ("nn_module_stack", "stack_trace") if key in origin.meta})
        if self._prefers_float or prefers_float(origin):
            prefer_float(node)
        if stays_on_cpu(origin):
            keep_on_cpu(node, cpu_reason(origin))
        return node

    def _attribute(self, module: GraphModule) -> Node:
        owner: Any = self._graph.owning_module
        name = next(name for number in itertools.count() if not hasattr(owner, name := f"body_{number}"))
        owner.add_module(name, module)
        with self._graph.inserting_before(self._origin):
            return self._graph.get_attr(name)

    def size(self, node: Node, axis: int) -> int | Node:
        """Return a size of ``node`` for use as an argument: an int, or a new node if the size is dynamic."""
        size = shape(node)[axis]
        return size if isinstance(size, int) else self(aten.sym_size.int, node, axis % len(shape(node)))

    def reshape(self, node: Node, sizes: Sequence[int | tuple[Node, int]]) -> Node:
        """Return ``node`` reshaped to ``sizes``. Each size is an int, or a pair of a node and one of its axes.

        Backends tend to delegate a reshape only if its sizes are constants, so a single dynamic size is written as -1.
        """
        known = [size if isinstance(size, int) else shape(size[0])[size[1]] for size in sizes]
        if same_shape(known, shape(node)):
            return node
        varying = [index for index, size in enumerate(known) if not isinstance(size, int) or size == -1]
        if len(varying) == 1:
            known[varying[0]] = -1
            return self(aten.reshape.default, node, known)
        return self(aten.reshape.default, node, [size if isinstance(size, int) else self.size(*size) for size in sizes])
