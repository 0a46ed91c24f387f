"""Represent a complex tensor as two real tensors, and implement each operator on such pairs."""

from __future__ import annotations

import cmath
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etx_plugin_common import _compat

# An operator's implementation for pairs. It receives the operator, and then its arguments in the schema's order.
Form = Callable[..., Any]


class Pair(NamedTuple):
    """The real and the imaginary part of a complex value."""

    real: Any
    imag: Any

    def each(self, function: Callable[[Tensor], Tensor]) -> Pair:
        return Pair(function(self.real), function(self.imag))


def as_pair(value: Any) -> Pair:
    if isinstance(value, Pair):
        return value
    if isinstance(value, Tensor):
        value = value if value.is_floating_point() else value.float()
        return Pair(value, torch.zeros_like(value))
    return Pair(value.real, value.imag) if isinstance(value, complex) else Pair(value, 0)


def is_complex(value: Any) -> bool:
    return isinstance(value, Pair | complex)


def split(pairs: Tensor) -> Pair:
    """Split a tensor whose last dimension holds the two parts. Slices along the first dimension are the fastest."""
    parts = pairs.permute(-1, *range(pairs.dim() - 1))
    return Pair(parts[:1].reshape(pairs.shape[:-1]), parts[1:].reshape(pairs.shape[:-1]))


def to_complex(z: Pair) -> Tensor:
    """Return the pair as a complex tensor.

    Only the FFT kernel can create one, so the result is the second value of a transform of length 4.
    """
    real, imag = z.real[..., None], z.imag[..., None]
    zeros = torch.zeros_like(real)
    return _compat.real_fft(torch.cat([real, zeros, zeros, imag], -1))[..., 1]


def _real_type(value: Any) -> Any:
    return value.to_real() if isinstance(value, torch.dtype) else value


def call(target: Any, *values: Any) -> Any:
    """Call an operator with ``values`` in its schema's order, using the real dtype in place of each complex one."""
    declared = _compat.declared_arguments(target)
    named = {item.name: _real_type(value) for item, value in zip(declared, values, strict=True) if item.kwarg_only}
    return target(*map(_real_type, values[: len(values) - len(named)]), **named)


def _part(value: Any, index: int) -> Any:
    if isinstance(value, list | tuple) and not isinstance(value, Pair):
        return [_part(item, index) for item in value]
    return as_pair(value)[index] if is_complex(value) else value


def _by_parts(*positions: int) -> Form:
    """Return the form of an operator that only moves or adds values, and so applies to each part separately.

    The arguments at ``positions`` are treated as complex even if they are real.
    """

    def form(target: Any, *values: Any) -> Any:
        given = list(values)
        for position in (position for position in positions if position < len(given) and given[position] is not None):
            is_list = isinstance(given[position], list)
            given[position] = list(map(as_pair, given[position])) if is_list else as_pair(given[position])
        real, imag = (call(target, *_part(given, index)) for index in (0, 1))
        return Pair(real, imag) if isinstance(real, Tensor) else list(map(Pair, real, imag))

    return form


def product(function: Callable[..., Any], operands: Sequence[Any]) -> Pair:
    """Apply a function that is linear in each operand, by summing one term for each choice of parts."""
    choices = [list(enumerate(as_pair(item))) if is_complex(item) else [(0, item)] for item in operands]
    sums: list[Any] = [None, None]
    for chosen in itertools.product(*choices):
        turns, term = sum(turn for turn, _ in chosen), function(*(part for _, part in chosen))
        total, is_negative = sums[turns % 2], turns % 4 > 1
        if total is None:
            sums[turns % 2] = -term if is_negative else term
        else:
            sums[turns % 2] = total - term if is_negative else total + term
    return as_pair(sums[0]) if sums[1] is None else Pair(*sums)


def multiply(first: Any, second: Any) -> Pair:
    # In 1j * phase, the real part 0 times an infinity would be NaN.
    if isinstance(second, complex) and not second.real:
        z = as_pair(first)
        return Pair(z.imag * -second.imag, z.real * second.imag)
    return product(operator.mul, (first, second))


def add(first: Any, second: Any, alpha: Any = 1) -> Pair:
    if alpha != 1:
        second = multiply(second, alpha) if is_complex(second) or is_complex(alpha) else second * alpha
    real = _part(first, 0) + _part(second, 0)
    parts = [as_pair(item).imag for item in (first, second) if is_complex(item)]
    imag = functools.reduce(operator.add, parts)
    return Pair(real, imag.to(real.dtype).expand_as(real) if isinstance(imag, Tensor) else torch.full_like(real, imag))


def _squared_magnitude(z: Pair) -> Any:
    return z.real * z.real + z.imag * z.imag


def magnitude(z: Pair) -> Tensor:
    return _squared_magnitude(z).sqrt()


def divide(first: Any, second: Any) -> Pair:
    if not is_complex(second):
        return first.each(lambda part: part / second)
    if isinstance(second, complex):
        return multiply(first, 1 / second)
    # Scale the divisor first, since the square of a small one underflows to 0.
    size = second.real.abs() + second.imag.abs()
    unit = second.each(lambda part: part / size)
    return multiply(first, Pair(unit.real, -unit.imag)).each(lambda part: part / (_squared_magnitude(unit) * size))


def polar(size: Any, angle: Tensor) -> Pair:
    return Pair(size * angle.cos(), size * angle.sin())


def angle(z: Pair) -> Tensor:
    return torch.atan2(z.imag, z.real)


def _exp(z: Pair) -> Pair:
    return polar(z.real.exp(), z.imag)


def _log(z: Pair) -> Pair:
    return Pair(magnitude(z).log(), angle(z))


def _pow(z: Any, exponent: Any) -> Pair:
    if not isinstance(z, Pair | Tensor):
        return _exp(multiply(exponent, cmath.log(z)))
    if exponent in (1, 2, 3) if isinstance(exponent, int | float) else False:
        return functools.reduce(multiply, [as_pair(z)] * int(exponent))
    if is_complex(exponent):
        return _exp(multiply(_log(as_pair(z)), exponent))
    return polar(magnitude(as_pair(z)) ** exponent, angle(as_pair(z)) * exponent)


def _sign(z: Pair) -> Pair:
    size = magnitude(z)
    return z.each(lambda part: part / torch.where(size > 0, size, 1))


def _layer(target: Any, x: Any, weight: Any, bias: Any, *settings: Any) -> Pair:
    result = product(lambda *parts: call(target, *parts, None, *settings), (x, weight))
    places = [1] * (_part(weight, 0).dim() - 2)
    return result if bias is None else add(result, as_pair(bias).each(lambda part: part.reshape(-1, *places)))


def _cast(target: Any, x: Any, *settings: Any) -> Any:
    types = [_part(item, 0).dtype for item in settings if isinstance(item, Pair | Tensor)]
    types += [item for item in settings if isinstance(item, torch.dtype)]
    is_real = types and not (types[0].is_complex or isinstance(settings[0], Pair))
    if is_real:
        return _squared_magnitude(x) != 0 if types[0] == torch.bool else x.real.to(types[0])
    return as_pair(x).each(lambda part: part.to(types[0].to_real())) if types else x


def _fill(target: Any, *values: Any) -> Any:
    """Implement ``zeros``, ``ones_like``, ``full`` and similar operators."""
    names = [item.name for item in _compat.declared_arguments(target)]
    real, dtype = call(target, *_part(values, 0)), values[names.index("dtype")]
    fill = complex(values[names.index("fill_value")]).imag if "fill_value" in names else 0
    return real if dtype is not None and not dtype.is_complex else Pair(real, torch.full_like(real, fill))


def _simple(function: Callable[..., Any]) -> Form:
    return lambda _, *values: function(*values)


_MOVES = (
    "alias clone contiguous detach lift_fresh_copy resolve_conj resolve_neg neg reshape reshape_as flatten unflatten "
    "squeeze unsqueeze expand expand_as broadcast_to repeat repeat_interleave tile permute transpose t movedim "
    "swapaxes numpy_T mT slice select narrow split split_with_sizes chunk tensor_split unbind index index_select "
    "gather masked_select flip roll unfold diagonal diag_embed tril triu sum mean cumsum diff "
    "fft_fftshift fft_ifftshift"
)
_FILLS = "zeros ones full empty zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty eye"
_LAYERS = "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d"

FORMS: dict[str, Form] = {
    **dict.fromkeys(_MOVES.split(), _by_parts()),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), _by_parts(0)),
    **dict.fromkeys(("copy", "fill", "slice_scatter", "select_scatter"), _by_parts(0, 1)),
    **dict.fromkeys(("masked_fill", "constant_pad_nd", "index_put"), _by_parts(0, 2)),
    **{"where": _by_parts(1, 2), "pad": _by_parts(0, 3)},
    **dict.fromkeys(_FILLS.split(), _fill),
    **dict.fromkeys(_LAYERS.split(), _layer),
    **dict.fromkeys(("to", "_to_copy", "type_as"), _cast),
    **dict.fromkeys(
        ("matmul", "mm", "bmm", "mv", "dot", "outer", "tensordot"),
        lambda target, a, b, *rest: product(lambda *parts: call(target, *parts, *rest), (a, b)),
    ),
    "einsum": lambda target, text, items, path: product(lambda *parts: target(text, parts, path=path), items),
    **dict.fromkeys(("conj", "_conj", "conj_physical", "_conj_physical"), _simple(lambda z: Pair(z.real, -z.imag))),
    **dict.fromkeys(("mH", "matrix_H", "adjoint"), _simple(lambda z: Pair(z.real.mT, -z.imag.mT))),
    "complex": _simple(lambda real, imag: Pair(*torch.broadcast_tensors(real, imag))),
    "view_as_complex": _simple(split),
    "view_as_real": _simple(lambda z: torch.cat([z.real[..., None], z.imag[..., None]], -1)),
    "real": _simple(lambda z: z.real),
    "imag": _simple(lambda z: z.imag),
    "sym_size": lambda target, z, axis: target(z.real, axis),
    "add": _simple(add),
    "sub": _simple(lambda a, b, alpha: add(a, b, -alpha)),
    "rsub": _simple(lambda a, b, alpha: add(b, a, -alpha)),
    "mul": _simple(multiply),
    "div": _simple(divide),
    "reciprocal": _simple(functools.partial(divide, 1.0)),
    "square": _simple(lambda z: multiply(z, z)),
    "sqrt": _simple(lambda z: _pow(z, 0.5)),
    "pow": _simple(_pow),
    "exp": _simple(_exp),
    "log": _simple(_log),
    "sin": _simple(lambda z: Pair(z.real.sin() * z.imag.cosh(), z.real.cos() * z.imag.sinh())),
    "cos": _simple(lambda z: Pair(z.real.cos() * z.imag.cosh(), -z.real.sin() * z.imag.sinh())),
    "polar": _simple(polar),
    "abs": _simple(magnitude),
    "angle": _simple(angle),
    "sgn": _simple(_sign),
    "isnan": _simple(lambda z: z.real.isnan() | z.imag.isnan()),
    "isfinite": _simple(lambda z: z.real.isfinite() & z.imag.isfinite()),
    "eq": _simple(lambda a, b: (as_pair(a).real == as_pair(b).real) & (as_pair(a).imag == as_pair(b).imag)),
    "ne": _simple(lambda a, b: (as_pair(a).real != as_pair(b).real) | (as_pair(a).imag != as_pair(b).imag)),
    "linalg_vector_norm": lambda target, z, *rest: call(target, magnitude(z), *rest),
}
