"""Whether a program is right, decided on inputs and by measures that etx's own verification does not use."""

import copy
import itertools
import math
import random

import torch

from .graphs import DATA, LARGEST_BATCH, LARGEST_LENGTH, pieces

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
_SIZES = {"batch": (1, LARGEST_BATCH), "length": (2, LARGEST_LENGTH)}
# A model with state is called far more often than it is calibrated, and judged on its first and its last calls.
_CALLS, _CALLS_WITH_STATE = 7, 70


def calls(graph, count, seed):
    """Normal noise, at random sizes on a dynamic axis."""
    choices, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sizes = [{graph.dynamic: choices.randint(*_SIZES[graph.dynamic])} if graph.dynamic else {} for _ in range(count)]
    return [torch.randn(graph.shape(**size), generator=generator) for size in sizes]


def samples(graph, count):
    """Those that the export is given."""
    inputs = list(map(DATA[graph.data], calls(graph, count, 0)))
    return [x * 300 if graph.data == "one loud" and number == 3 else x for number, x in enumerate(inputs)]


def arguments(graph, x, number, low=3, high=30):
    """Those of that call: ``x``, and the integers if the graph takes any."""
    n = torch.randint(low, high, (4, 4), dtype=graph.integer_type, generator=torch.Generator().manual_seed(number))
    return (x.clone(), n) if graph.integers else (x.clone(),)


def results(model, function, inputs):
    with torch.no_grad():
        outputs = (function(*arguments(model.graph, x, number)) for number, x in enumerate(inputs))
        return [[piece.double().clone() for piece in pieces(model, output)] for output in outputs]


def integer_fault(model, start):
    """Under every recipe, integers are exact: small, negative, beyond float32, and beyond float64."""
    graph = model.graph
    for bits in (4, 10, 27, 31, 58)[: 5 if graph.integer_type == torch.int64 else 3] if graph.integers else ():
        expected, found = copy.deepcopy(model), start()
        for number, x in enumerate(calls(graph, 3, 1)):
            with torch.no_grad():
                wanted, got = (run(*arguments(graph, x, number, -(2**bits), 2**bits))[-1] for run in (expected, found))
            if (wrong := got != wanted).any():
                return f"on integers of {bits} bits, call {number} gives {got[wrong][0]} for {wanted[wrong][0]}"
    return None


def float_fault(model, start, more=()):
    """``start`` gives the program in its initial state. Places that rounding alone can move are allowed as much."""
    sequences = {name: list(map(change, calls(model.graph, 4, 1))) for name, change in EXTREMES.items()}
    sequences["typical"] = list(map(DATA[model.graph.data], calls(model.graph, 4, 2)))
    if axis := model.graph.dynamic:
        shapes = [model.graph.shape(**{axis: size}) for size in range(_SIZES[axis][0], _SIZES[axis][1] + 1)]
        sequences["each size's"] = [torch.randn(shape, generator=torch.Generator().manual_seed(1)) for shape in shapes]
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
    """On new inputs like those of calibration, each piece must keep its floor around the mean of the calls.

    With a floor for channels, each channel and each call must keep that, also on the samples of calibration, and a
    piece must not be reduced to a few values.
    """
    graph = model.graph
    inputs = list(map(DATA[graph.data], calls(graph, _CALLS_WITH_STATE if graph.has_state else _CALLS, 1)))
    for sequence in [inputs, samples(graph, 8)] if channel_floor_db else [inputs]:
        expected, found = results(model, copy.deepcopy(model), sequence), results(model, start(), sequence)
        for index, first in itertools.product(range(len(expected[0])), {0, len(sequence) - _CALLS}):
            pairs = [(wanted[index], got[index]) for wanted, got in zip(expected, found, strict=True)]
            if fault := _poor(pairs[first : first + _CALLS], floor_db, channel_floor_db):
                return f"from call {first} on, piece {index} {fault}"
    return None


def _poor(pairs, floor_db, channel_floor_db):
    if any(wanted.shape != got.shape for wanted, got in pairs):
        return "has another shape"
    wanted = [wanted for wanted, _ in pairs]
    dynamic = [axis for axis in range(wanted[0].dim()) if len({x.shape[axis] for x in wanted}) > 1]
    mean = torch.stack([x.mean(dynamic, keepdim=True) if dynamic else x for x in wanted]).median(0).values
    sizes, signals = (torch.stack([(x - centre).square().mean() for x in wanted]) for centre in (0, mean))
    # What does not vary but for rounding is judged by its size.
    signals = signals if signals.median() > 1e-9 * sizes.median() else sizes
    noises = torch.stack([(got - wanted).square().mean().nan_to_num(math.inf) for wanted, got in pairs])
    if noises.median() > 1e-10 and (decibels := 10 * torch.log10(signals.mean() / noises.median())) < floor_db:
        return f"has {decibels:.1f} dB"
    if not channel_floor_db:
        return None
    if (noises > (signals * 10 ** (-channel_floor_db / 10)).clamp(min=1e-10)).any():
        return "is poor in one call"
    if any(_loses_a_channel(pairs, axis, channel_floor_db) for axis in (1, -1)):
        return "has lost a channel"
    values = [len(torch.cat([x.flatten() for x in column]).unique()) for column in zip(*pairs, strict=True)]
    return "has collapsed" if values[0] >= 64 and values[1] <= 8 else None


def _loses_a_channel(pairs, axis, floor_db):
    if len({wanted.shape[axis] for wanted, _ in pairs}) > 1:
        return False
    wanted, got = (torch.cat([x.movedim(axis, 0).flatten(1) for x in column], 1) for column in zip(*pairs, strict=True))
    is_alive = wanted.ne(0).double().mean(1) > 0.5
    return bool((is_alive & (wanted.square().sum(1) < (got - wanted).square().sum(1) * 10 ** (floor_db / 10))).any())
