"""Implement the FFT family on pairs.

Each is built from real transforms, by the runtime's kernel or a matrix product.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from etx_plugin_common import _compat
from etx_plugin_common.pairs.arithmetic import Form, Pair, as_pair, split


@dataclass(frozen=True)
class Fourier:
    """Unnormalized Fourier transforms along one dimension.

    Up to the length ``longest_matrix`` they are matrix products.
    """

    longest_matrix: int

    def _matrices(self, length: Any, like: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the cosine and sine matrices, with a row for each non-negative frequency.

        Return None to use the kernel.
        """
        if not isinstance(length, int) or length > self.longest_matrix:
            return None
        turns = np.outer(np.arange(length // 2 + 1), np.arange(length)) % length / length
        dtype = np.float64 if like.dtype == torch.float64 else np.float32
        return tuple(wave(2 * np.pi * turns).round(14).astype(dtype) for wave in (np.cos, np.sin))  # type: ignore[return-value]

    def of_real(self, x: Tensor, axis: int) -> Pair:
        """Transform a real tensor, and return its non-negative frequencies."""
        x = x.movedim(axis, -1)
        if matrices := self._matrices(x.shape[-1], x):
            parts = Pair(linear(x, torch.from_numpy(matrices[0])), linear(x, torch.from_numpy(0 - matrices[1])))
            return parts.each(lambda part: part.movedim(-1, axis))
        pairs = torch.view_as_real(_compat.real_fft(x.contiguous()))
        return split(pairs.movedim(-2, axis % x.dim()))

    def to_real(self, z: Pair, axis: int, length: Any, scale: Any = 1) -> Tensor:
        """Invert ``of_real``. The runtime's kernel for that is not used, since its complex input is slow to create."""
        z = z.each(lambda part: resize(part, axis, length // 2 + 1))
        if matrices := self._matrices(length, z.real):
            counts = np.where(2 * np.arange(length // 2 + 1) % length == 0, 1, 2).astype(matrices[0].dtype)
            cosines, sines = (torch.from_numpy(np.ascontiguousarray(item.T * counts)) for item in matrices)
            z = z.each(lambda part: part.movedim(axis, -1))
            return scaled((linear(z.real, cosines) - linear(z.imag, sines)).movedim(-1, axis), scale)
        # The Hartley transform is its own inverse, and equals a Fourier transform's real part minus its imaginary part.
        is_inner = (2 * torch.arange(length // 2 + 1) % length != 0).to(z.real.dtype)
        z = Pair(z.real, z.imag * is_inner.reshape(-1, *[1] * (z.real.dim() - 1 - axis % z.real.dim())))
        return scaled(_hartley(self.of_real(_hartley(z, axis, length), axis), axis, length), scale)

    def of_any(self, z: Pair | Tensor, axis: int, inverse: bool) -> Pair:
        """Transform a real or complex tensor, and return all its frequencies."""
        if isinstance(z, Tensor):
            half, length = self.of_real(z, axis), z.shape[axis]
            whole = Pair(_mirror(half.real, half.real, axis, length), _mirror(half.imag, -half.imag, axis, length))
            return Pair(whole.real, -whole.imag) if inverse else whole
        if inverse:
            return Pair(*self.of_any(Pair(*z[::-1]), axis, False)[::-1])
        a, b, length = self.of_real(z.real, axis), self.of_real(z.imag, axis), z.real.shape[axis]
        return Pair(
            _mirror(a.real - b.imag, a.real + b.imag, axis, length),
            _mirror(b.real + a.imag, b.real - a.imag, axis, length),
        )


def _mirror(low: Tensor, high: Tensor, axis: int, length: Any) -> Tensor:
    """Return a full spectrum: ``low`` for the non-negative frequencies, and then ``high`` in reverse."""
    if isinstance(length, int) and length < 3:
        return low
    places = torch.arange(length)
    places = torch.where(places <= length // 2, places, length + low.shape[axis] - places)
    return torch.cat([low, high], axis).index_select(axis, places)


def _hartley(z: Pair, axis: int, length: Any) -> Tensor:
    return _mirror(z.real - z.imag, z.real + z.imag, axis, length)


def resize(x: Tensor, axis: int, length: Any) -> Tensor:
    """Return ``x`` cut or padded with zeros to ``length`` along ``axis``."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if statically_known_true(x.shape[axis] == length):
        return x
    if not statically_known_true(x.shape[axis] >= length):
        more = length - x.shape[axis]
        more = more if statically_known_true(more >= 0) else length
        x = torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - axis % x.dim()) + [0, more])
    return x if statically_known_true(x.shape[axis] == length) else x.narrow(axis, 0, length)


def scaled(x: Tensor, scale: Any) -> Tensor:
    return x if isinstance(scale, int) and scale == 1 else x * scale


def scale_of(norm: str | None, inverse: bool, length: Any, like: Tensor) -> Any:
    if norm != "ortho" and inverse == (norm == "forward"):
        return 1
    count = length if isinstance(length, int) else torch.full((1,), length, dtype=like.dtype)
    return count**-0.5 if norm == "ortho" else 1 / count


def _transform(
    fourier: Fourier, kind: str, _target: Any, z: Any, sizes: Any, axes: Any, norm: str | None
) -> Pair | Tensor:
    """Implement one function of ``torch.fft``. ``kind`` is its name without the rank, such as ``irfft``."""
    z = z if isinstance(z, Pair) or z.is_floating_point() else z.float()
    like = z.real if isinstance(z, Pair) else z
    sizes, axes = ([item] if isinstance(item, int | torch.SymInt) else item for item in (sizes, axes))
    axes = axes if axes is not None else range(-len(sizes or like.shape), 0)
    gives_real, takes_real, inverse = kind in ("irfft", "hfft"), kind in ("rfft", "ihfft"), kind.startswith("i")
    usual = [like.shape[axis] for axis in axes]
    usual[-1] = 2 * (usual[-1] - 1) if gives_real else usual[-1]
    sizes = [
        own if isinstance(size, int) and size == -1 else size for own, size in zip(usual, sizes or usual, strict=True)
    ]
    steps: Sequence[Any] = list(zip(axes, sizes, strict=True))
    scale = scale_of(norm, inverse, math.prod(sizes), like)
    for axis, size in steps[: len(steps) - gives_real]:
        fit = functools.partial(resize, axis=axis, length=size)
        z = z.each(fit) if isinstance(z, Pair) else fit(z)
    if takes_real:
        z = fourier.of_real(z, axes[-1])
        z = Pair(z.real, -z.imag) if inverse else z
    for axis, _ in steps[: len(steps) - (gives_real or takes_real)]:
        z = fourier.of_any(z, axis, inverse)
    z = as_pair(z)
    if gives_real:
        return fourier.to_real(z if inverse else Pair(z.real, -z.imag), axes[-1], sizes[-1], scale)
    return z.each(lambda part: scaled(part, scale))


def forms(fourier: Fourier) -> dict[str, Form]:
    kinds = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    return {
        f"fft_{kind}{rank}": functools.partial(_transform, fourier, kind) for kind in kinds for rank in ("", 2, "n")
    }
