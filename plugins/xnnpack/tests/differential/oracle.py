"""Whether a program is right, decided on inputs and by measures that etx's own verification does not use."""

import copy
import math
import random

import torch

from .graphs import LARGEST_BATCH, LARGEST_LENGTH, pieces

# Each takes normal noise.
EXTREMES = {
    "usual": lambda x: x,
    "large": lambda x: x * 3000,
    "tiny": lambda x: x * 1e-7,
    "zero": torch.zeros_like,
    "constant": lambda x: torch.full_like(x, 0.7),
    "offset": lambda x: x - 300,
    "sparse": lambda x: x * (x > 1.5) * 20,
    "outlier": lambda x: x.masked_fill(x == x.max(), -500),
}
_TOLERANCE, _MARGIN, _TRIALS = 0.01, 8, 6


def calls(graph, count, seed):
    """Normal noise, at random sizes on a dynamic axis."""
    choices, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    ranges = {"batch": (1, LARGEST_BATCH), "length": (2, LARGEST_LENGTH)}
    sizes = [{graph.dynamic: choices.randint(*ranges[graph.dynamic])} if graph.dynamic else {} for _ in range(count)]
    return [torch.randn(graph.shape(**size), generator=generator) for size in sizes]


def results(model, function, inputs):
    with torch.no_grad():
        return [[piece.double().clone() for piece in pieces(model, function(x.clone()))] for x in inputs]


def float_fault(model, start, more=()):
    """``start`` gives the program in its initial state. Places that rounding alone can move are allowed as much."""
    sequences = {name: list(map(change, calls(model.graph, 4, 1))) for name, change in EXTREMES.items()}
    for name, inputs in (sequences | dict(more)).items():
        expected, found = results(model, copy.deepcopy(model), inputs), results(model, start(), inputs)
        others = []
        while wrong := _first_wrong(expected, found, others):
            if len(others) == _TRIALS:
                return f"on {name} values, {wrong}"
            others.append(_rounded_otherwise(model, inputs, len(others)))
    return None


def _rounded_otherwise(model, inputs, trial):
    """In float64 at first, and then with inputs, weights and results of layers and steps off in their last places."""
    generator, other = torch.Generator().manual_seed(trial), copy.deepcopy(model)
    if not trial:
        return results(model, other.double(), [x.double() for x in inputs])

    def moved(x):
        return x * (1 + 5e-7 * torch.randn(x.shape, generator=generator))

    for parameter in other.parameters():
        parameter.data = moved(parameter.data)
    for layer in other.layers.modules():
        layer.register_forward_hook(lambda _layer, _inputs, result: moved(result))
    other.functions = [lambda *arguments, step=step: moved(step(*arguments)) for step in other.functions]
    return results(model, other, list(map(moved, inputs)))


def _first_wrong(expected, found, others):
    for call, outputs in enumerate(expected):
        for index, wanted in enumerate(outputs):
            if (got := found[call][index]).shape != wanted.shape:
                return f"call {call} gives the shape {list(got.shape)}"
            spreads = [(other[call][index] - wanted).abs().nan_to_num(math.inf, math.inf) for other in others]
            spread = torch.stack([torch.zeros_like(wanted), *spreads]).amax(0).amax(-1, keepdim=True)
            allowed = _TOLERANCE * (wanted.abs() + wanted.abs().nanmedian()) + 1e-5 + _MARGIN * spread
            if (is_wrong := wanted.isfinite() & allowed.isfinite() & ~((got - wanted).abs() <= allowed)).any():
                return f"call {call} gives {got[is_wrong][0]:.6g} for {wanted[is_wrong][0]:.6g} in piece {index}"
    return None


def quantized_fault(model, start, floor_db, channel_floor_db=None):
    """On new inputs like those of calibration, each piece must keep its floor, and each channel its own.

    With a floor for channels, a piece must not be reduced to a few values either.
    """
    inputs = calls(model.graph, 7, 1)
    expected, found = results(model, copy.deepcopy(model), inputs), results(model, start(), inputs)
    for index in range(len(expected[0])):
        pairs = [(wanted[index], got[index]) for wanted, got in zip(expected, found, strict=True)]
        if any(wanted.shape != got.shape for wanted, got in pairs):
            return f"piece {index} has another shape"
        signal = torch.stack([wanted.square().mean() for wanted, _ in pairs]).mean()
        noise = torch.stack([(got - wanted).square().mean().nan_to_num(math.inf) for wanted, got in pairs]).median()
        if noise > 1e-10 and (decibels := 10 * torch.log10(signal / noise)) < floor_db:
            return f"piece {index} has {decibels:.1f} dB"
        if channel_floor_db and any(_loses_a_channel(pairs, axis, channel_floor_db) for axis in (1, -1)):
            return f"piece {index} has lost a channel"
        values = [len(torch.cat([x.flatten() for x in column]).unique()) for column in zip(*pairs, strict=True)]
        if channel_floor_db and values[0] >= 64 and values[1] <= 8:
            return f"piece {index} has collapsed"
    return None


def _loses_a_channel(pairs, axis, floor_db):
    if len({wanted.shape[axis] for wanted, _ in pairs}) > 1:
        return False
    wanted, got = (torch.cat([x.movedim(axis, 0).flatten(1) for x in column], 1) for column in zip(*pairs, strict=True))
    is_alive = wanted.ne(0).double().mean(1) > 0.5
    return bool((is_alive & (wanted.square().sum(1) < (got - wanted).square().sum(1) * 10 ** (floor_db / 10))).any())
