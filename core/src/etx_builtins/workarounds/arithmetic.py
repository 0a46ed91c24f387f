"""Rewrite the operators for which the runtime's kernels compute other results than Python and PyTorch do.

This concerns arithmetic on sizes, on integers and on NaN. For example, the kernels' remainders have C's sign, and some
kernels convert an integer to a float. Each such operator is rewritten into kernels that are exact.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etx._compat import executorch_compat, torch_compat
from etx.graph import programs
from etx.graph.builder import Builder, stays_on_cpu
from etx.graph.nodes import COMPARISONS, arguments, calls, is_float, is_integer, is_tensor, op_name, shape, short_name


def make_exact(program: ExportedProgram) -> None:
    modules = set[Any]()
    for node in list(calls(program.graph_module)):
        if (new := _replacement(node)) is not None:
            node.replace_all_uses_with(new)
            modules.add(node.graph.owning_module)
            node.graph.erase_node(node)
    for module in modules:
        module.recompile()
    if modules:
        programs.repair(program)


def _replacement(node: Node) -> Node | None:
    if not is_tensor(node):
        return _rewrite_size_arithmetic(node)
    name = short_name(node)
    if name == "sum" and (is_integer(node) or _dtype(node) == torch.float64):
        return _sum(_Kernels(node), **arguments(node))
    if name == "_log_softmax" and _dtype(node) == torch.float64:
        return _log_softmax(_Kernels(node), *list[Any](node.args[:2]))
    if is_float(node) and stays_on_cpu(node):
        return _rewrite_for_non_finite(_Kernels(node), node)
    if name in COMPARISONS and all(map(is_integer, node.args)):
        return _comparison(node)
    if name == "scalar_tensor" and _dtype(node) == torch.int32:
        return _size_as_tensor(node)
    rewrite = _ON_INTEGERS.get(name) if is_integer(node) else None
    return rewrite(_Kernels(node), *node.args, **node.kwargs) if rewrite else None


def _dtype(node: Any) -> torch.dtype:
    return node.meta["val"].dtype


def _rewrite_size_arithmetic(node: Node) -> Node | None:
    add, args = Builder(node), list[Any](node.args)
    if node.target is operator.mod:
        # Memory is planned from the bounds of a size, and the usual a - a // b * b has far wider bounds.
        return add(operator.mod, add(operator.add, add(operator.mod, *args), args[1]), args[1])
    if node.target is torch.sym_sum:  # The runtime adds two numbers at a time.
        terms = args[0] if isinstance(args[0], list | tuple) else args
        return functools.reduce(functools.partial(add, operator.add), terms)
    if node.target is operator.pow and not isinstance(args[1], Node):  # Lowering attention makes this for its scale.
        kernels = _Kernels(node, torch.float64)
        return add(torch_compat.READ_NUMBER, kernels("pow.Tensor_Scalar", kernels.typed(args[0]), args[1]))
    if node.target is operator.ne:
        return add(torch.sym_not, add(operator.eq, *args))
    if node.target is math.floor:  # The runtime has no kernel for it.
        return add(operator.neg, add(math.ceil, add(operator.neg, *args)))
    return None


def _size_as_tensor(node: Node) -> Node | None:
    """Convert a size to an int64 tensor if it may not fit the int32 that ExecuTorch always uses for one."""
    size: Any = node.args[0]
    if not isinstance(size, Node) or not all(op_name(user).startswith(("aten.", "dim_order")) for user in node.users):
        return None
    value, limits = size.meta["val"], torch.iinfo(torch.int32)
    if statically_known_true(value >= limits.min) and statically_known_true(value <= limits.max):
        return None
    return _Kernels(node)("full", [], size, dtype=torch.int64)


class _Kernels:
    """A builder of Edge operators: ``add("mul.Tensor", a, b)`` inserts that operator before ``node``."""

    def __init__(self, node: Node, dtype: torch.dtype | None = None) -> None:
        self._add, self.dtype = Builder(node), dtype or _dtype(node)

    def __call__(self, name: str, *args: Any, **kwargs: Any) -> Node:
        return self._add(executorch_compat.edge_operator("aten", *name.split(".")), *args, **kwargs)

    def typed(self, value: Any) -> Node:
        """Return a number or a tensor as a tensor of the result's dtype."""
        if not is_tensor(value):
            return self("full", [], value, dtype=self.dtype)
        return value if _dtype(value) == self.dtype else self("_to_copy", value, dtype=self.dtype)


def _sum(add: _Kernels, self: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node | None:
    """Rewrite a sum over one dimension as a sum over two.

    The optimized kernel accumulates a sum over one dimension in float32. It leaves a sum over two to the exact kernel.
    """
    if len(dim or ()) != 1 or not shape(self) or _dtype(self) != add.dtype:
        return None
    axis = dim[0] % len(shape(self))
    total = add("sum.dim_IntList", add("unsqueeze_copy", self, axis), [axis, axis + 1], dtype=dtype)
    return add("unsqueeze_copy", total, axis) if keepdim else total


def _log_softmax(add: _Kernels, x: Node, dim: int) -> Node:
    """The optimized kernel of ExecuTorch 1.5 takes no float64."""
    distances = add("sub.Tensor", x, add("amax", x, [dim], True))
    growth = add("exp", distances)
    return add("sub.Tensor", distances, add("log", _sum(add, growth, [dim], True) or growth))


def _rewrite_for_non_finite(add: _Kernels, node: Node) -> Node | None:
    """Rewrite an operator whose kernel treats NaN or Inf differently than PyTorch does."""
    name, (x, *others) = short_name(node), list[Any](node.args) or [None]
    if name == "sign":  # In PyTorch, the sign of NaN is 0.
        return add("sub.Tensor", *(add.typed(add(test, x, 0)) for test in ("gt.Scalar", "lt.Scalar")))
    # In PyTorch, this power of -Inf is NaN.
    if name == "pow" and isinstance(others[0], float) and abs(others[0]) == 0.5:
        return add("sqrt" if others[0] > 0 else "rsqrt", x)
    if node.target is operator.getitem and short_name(x) == "max_pool2d_with_indices":
        nan, build = add("full", [], math.nan, dtype=add.dtype), Builder(node)
        has_nan = build(operator.getitem, build(x.target, add.typed(add("isnan", x.args[0])), *x.args[1:]), 0)
        return add("where.self", add("gt.Scalar", has_nan, 0), nan, build(operator.getitem, x, 0))
    return None


def _comparison(node: Node) -> Node | None:
    """Cast a 0-dimensional operand to the other operand's dtype, even a narrower one, as PyTorch does."""
    a, b = node.all_input_nodes[0], node.all_input_nodes[-1]
    if _dtype(a) == _dtype(b) or bool(shape(a)) == bool(shape(b)):
        return None
    add = _Kernels(node, _dtype(a if shape(a) else b))
    return Builder(node)(node.target, add.typed(a), add.typed(b))


def _floor_divide(add: _Kernels, a: Node, b: Node) -> Node:
    return add("div.Tensor_mode", a, b, rounding_mode="floor")


def _truncating_divide(add: _Kernels, a: Node, b: Node) -> Node:
    quotient = _floor_divide(add, a, b)
    is_inexact = add("ne.Tensor", add("mul.Tensor", quotient, b), a)
    return add("add.Tensor", quotient, add.typed(add("logical_and", is_inexact, add("lt.Scalar", quotient, 0))))


def _remainder(divide: Callable[..., Node], add: _Kernels, a: Any, b: Any) -> Node:
    a, b = add.typed(a), add.typed(b)
    return add("sub.Tensor", a, add("mul.Tensor", divide(add, a, b), b))


def _quotient(add: _Kernels, a: Any, b: Any, rounding_mode: str) -> Node | None:
    is_exact = rounding_mode == "floor" or add.dtype != torch.int64
    return None if is_exact else _truncating_divide(add, add.typed(a), add.typed(b))


def _power(add: _Kernels, base: Any, exponent: Any) -> Node:
    """Compute an integer power by repeated squaring."""
    base = add.typed(base)
    result = add("full_like", base, 1)
    if isinstance(exponent, int):
        for bit in f"{exponent:b}":
            result = add("mul.Tensor", result, result)
            result = add("mul.Tensor", result, base) if bit == "1" else result
        return result
    exponent = add.typed(exponent)
    # A negative power is 0, unless the base is 1 or -1.
    is_whole = add("logical_or", add("ge.Scalar", exponent, 0), add("eq.Scalar", add("abs", base), 1))
    for place in reversed(range(torch.iinfo(add.dtype).max.bit_length())):
        result = add("mul.Tensor", result, result)
        is_set = add("ne.Scalar", add("bitwise_and.Scalar", exponent, 1 << place), 0)
        result = add("where.self", is_set, add("mul.Tensor", result, base), result)
    return add("mul.Tensor", result, add.typed(is_whole))


def _shift(direction: str, add: _Kernels, a: Any, b: Any) -> Node:
    """Rewrite a shift as ``bitwise_left_shift`` or ``bitwise_right_shift``, the only names that the runtime has.

    In PyTorch, a shift by a negative amount or by all bits moves every bit out. In the kernel it is undefined.
    """
    name, bits = f"bitwise_{direction}_shift.Tensor", torch.iinfo(add.dtype).bits
    if isinstance(b, int) and 0 <= b < bits:
        return add(name, add.typed(a), add.typed(b))
    a, b = add.typed(a), add.typed(b)
    is_inside = add("logical_and", add("ge.Scalar", b, 0), add("lt.Scalar", b, bits))
    shifted = add(name, a, add("where.self", is_inside, b, add.typed(bits - 1)))
    keeps_sign = direction == "right" and add.dtype.is_signed
    return shifted if keeps_sign else add("mul.Tensor", shifted, add.typed(is_inside))


_ON_INTEGERS: dict[str, Callable[..., Node | None]] = {
    "remainder": functools.partial(_remainder, _floor_divide),
    "fmod": functools.partial(_remainder, _truncating_divide),
    "div": _quotient,
    "pow": _power,
    **dict.fromkeys(("__lshift_", "bitwise_left_shift"), functools.partial(_shift, "left")),
    **dict.fromkeys(("__rshift_", "bitwise_right_shift"), functools.partial(_shift, "right")),
    **dict.fromkeys(("floor", "ceil", "trunc"), lambda add, x: add("mul.Scalar", x, 1)),
}
