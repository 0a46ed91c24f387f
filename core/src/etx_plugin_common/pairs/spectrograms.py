"""Implement ``stft`` and ``istft`` on pairs."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from etx_plugin_common import _compat
from etx_plugin_common.pairs.arithmetic import Form, Pair, multiply, split
from etx_plugin_common.pairs.fourier import Fourier, resize, scaled

# If more frames than this overlap, one slice for each costs more than the runtime's own ``unfold``.
_MOST_SLICES = 16


def _window(window: Any, width: int | None, size: int, like: Tensor) -> Any:
    if isinstance(window, Pair):
        return window.each(lambda part: _window(part, width, size, like))
    width = width or size
    window = torch.ones(width, dtype=like.dtype) if window is None else window.to(like.dtype)
    return window if width == size else pad(window, ((size - width) // 2, size - width - (size - width) // 2))


def _frames(x: Tensor, size: int, hop: int) -> Tensor:
    """Split a signal into overlapping frames, with slices where possible, since backends do not take ``unfold``."""
    parts, length = -(-size // hop), x.shape[-1]
    if not isinstance(length, int) or parts > _MOST_SLICES:
        return x.unfold(-1, size, hop)
    count = (length - size) // hop + 1
    rows = resize(x, -1, (count + parts - 1) * hop).unflatten(-1, (-1, hop))
    return torch.cat([rows[..., n : n + count, : min(hop, size - n * hop)] for n in range(parts)], -1)


def _stft(fourier: Fourier, target: Any, *values: Any) -> Pair | Tensor:
    given = dict(zip((item.name for item in _compat.declared_arguments(target)), values, strict=True))
    x, size = given["self"], given["n_fft"]
    like, hop = x.real if isinstance(x, Pair) else x, given["hop_length"] or size // 4
    window = _window(given["window"], given["win_length"], size, like)

    def framed(part: Tensor) -> Tensor:
        if given.get("center"):
            part = pad(part[..., None, :], (size // 2, size // 2), given["pad_mode"])[..., 0, :]
        return _frames(part, size, hop)

    is_real = not isinstance(x, Pair) and not isinstance(window, Pair)
    frames: Any = x.each(framed) if isinstance(x, Pair) else framed(x)
    frames = frames * window if is_real else multiply(frames, window)
    z = (
        fourier.of_real(frames, -1)
        if is_real and given["onesided"] in (None, True)
        else fourier.of_any(frames, -1, False)
    )
    z = z.each(lambda part: scaled(part, size**-0.5 if given["normalized"] else 1).transpose(-1, -2))
    gives_complex = given["return_complex"] or (given["return_complex"] is None and not is_real)
    return z if gives_complex else torch.stack(z, -1)


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Overlap and add the frames, which are the columns, each ``hop`` samples after the previous one.

    Each round adds the second half of the rows to the first.
    """
    while (parts := -(-frames.shape[-2] // hop)) > 1:
        shift = (parts + 1) // 2
        first, second = frames[..., : shift * hop, :], resize(frames[..., shift * hop :, :], -2, shift * hop)
        frames = pad(first, (0, shift)) + pad(second, (shift, 0))
    return resize(frames, -2, hop).transpose(-1, -2).flatten(-2)


def _istft(
    fourier: Fourier,
    _target: Any,
    z: Any,
    size: int,
    hop: int | None,
    width: int | None,
    window: Any,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Any,
    return_complex: bool,
) -> Pair | Tensor:
    z = z if isinstance(z, Pair) else split(z)
    hop, count = hop or size // 4, z.real.shape[-1]
    window = _window(window, width, size, z.real)[:, None]
    weights = window * (size**-0.5 if normalized else 1 / size)
    start = size // 2 if center else 0
    whole = size + hop * (count - 1) - start
    length = whole - start if length is None else length
    # The envelope is 0 past the last frame and where the window is 0. The sum of the frames is also 0 there.
    envelope = _overlap_add((window * window).expand(size, count), hop)[start:]
    envelope = resize(envelope, -1, length).clamp(min=torch.finfo(envelope.dtype).tiny)

    def signal(frames: Tensor) -> Tensor:
        return resize(_overlap_add(frames * weights, hop)[..., start:], -1, length) / envelope

    return fourier.of_any(z, -2, True).each(signal) if return_complex else signal(fourier.to_real(z, -2, size))


def forms(fourier: Fourier) -> dict[str, Form]:
    return {"stft": functools.partial(_stft, fourier), "istft": functools.partial(_istft, fourier)}
