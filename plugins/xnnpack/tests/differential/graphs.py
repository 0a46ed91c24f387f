"""Random models. Every step keeps the input's shape, so any step can follow any other, and a failure shrinks well."""

import copy
import math
from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

RECIPES = ["fp32", "fp32", "fp32", "int8-dynamic", "int8-static", "int8-static"]
LARGEST_BATCH, LARGEST_LENGTH = 3, 12


@dataclass(frozen=True)
class Graph:
    """Each step is its name, how many results back its two operands lie, and a number that picks its settings.

    ``data`` names the distribution of the samples. With ``integers``, a second input goes through those steps.
    """

    steps: tuple[tuple[str, int, int, int], ...]
    ending: str
    is_image: bool
    channels: int
    dynamic: str | None
    recipe: str
    seed: int
    data: str = "normal"
    integers: tuple[tuple[str, int], ...] = ()

    @property
    def has_state(self):
        return any(name in STATEFUL for name, *_ in self.steps)

    @property
    def integer_type(self):
        return pick(self.seed, torch.int64, torch.int64, torch.int32)

    def shape(self, batch=2, length=8):
        return (batch, self.channels, length, 6) if self.is_image else (batch, length, self.channels)

    def dynamic_shapes(self):
        axes = {"batch": (0, LARGEST_BATCH), "length": (2 if self.is_image else 1, LARGEST_LENGTH)}
        axis, largest = axes.get(self.dynamic, (None, None))
        return largest and {
            **({"n": None} if self.integers else {}),
            "x": {axis: torch.export.Dim.DYNAMIC(min=1 if axis == 0 else 2, max=largest)},
        }


def pick(number, *choices):
    return choices[number % len(choices)]


def varied(layer):
    for name, tensor in layer.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((-1, 1) if name in ("bias", "running_mean") else (0.5, 1.5)))
    return layer


class Model(nn.Module):
    """A step is a method that takes its own name and number, and returns a function of two tensors."""

    def __init__(self, graph):
        super().__init__()
        torch.manual_seed(graph.seed)
        self.graph, self.width, self.layers = graph, graph.channels, nn.ModuleDict()
        self.functions = [self.function(name, f"s{index}", n) for index, (name, *_, n) in enumerate(graph.steps)]
        self.register_buffer("mask", torch.arange(self.width) % 3 == 1)
        self.register_buffer("tally", torch.zeros(4, 4, dtype=graph.integer_type))
        self.eval()

    def forward(self, x, n=None):
        for name, number in self.graph.integers:
            n = INTEGERS[name](n, self.tally, number)
        if self.graph.integers and self.graph.seed % 2:
            x = x * (1 + n[1, 2] % 3 / 4)
        values = [x]
        for function, (_, first, second, _) in zip(self.functions, self.graph.steps, strict=True):
            values.append(function(self, *(values[-1 - back % len(values)] for back in (first, second))))
        return ENDINGS[self.graph.ending](self, values[-1], values[-2]) + ([n.clone()] if self.graph.integers else [])

    def function(self, name, key, number):
        if name in PLAIN:
            return lambda _, x, y: PLAIN[name](x, y, number)
        if name in OF_SIZES:
            return lambda _, x, y: OF_SIZES[name](x, sum(x.shape[:3]), number)
        if name in STATEFUL:
            for part in "ab":
                self.register_buffer(key + part, torch.randn(self.width))
            return lambda m, x, _: m.last(lambda x: STATEFUL[name](x, getattr(m, key + "a"), getattr(m, key + "b")), x)
        if name.startswith("shared"):
            key = name
        if key not in self.layers:
            self.layers[key] = LAYERS[name](self, number)
        where = Model.last if name in ON_THE_LAST_AXIS else Model.first
        return lambda m, x, _: where(m, m.layers[key], x)

    def last(self, function, x):
        return function(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) if self.graph.is_image else function(x)

    def first(self, function, x):
        return function(x) if self.graph.is_image else function(x.transpose(1, 2)).transpose(1, 2)

    def of_rank(self, name):
        return getattr(nn, f"{name}{1 + self.graph.is_image}d")

    def convolution(self, size, name="Conv", **settings):
        return self.of_rank(name)(self.width, self.width, size, padding=size // 2, **settings)

    def multiple(self, _):
        earlier = [layer for layer in self.layers.values() if isinstance(layer, nn.Linear)]
        layer = copy.deepcopy(earlier[0]) if earlier else nn.Linear(self.width, self.width)
        layer.weight.data *= 4
        return layer


class Product(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.matrix, self.gain = nn.Parameter(torch.randn(width, width) / width**0.5), nn.Parameter(torch.randn(width))

    def forward(self, x):
        return x @ self.matrix * self.gain


class Branches(nn.ModuleList):
    def forward(self, x):
        return self[0](x) + self[1](x)


class Tapped(nn.Module):
    """A convolution with a batch norm, whose result or weight is read elsewhere too."""

    def __init__(self, model, what):
        super().__init__()
        self.layer, self.norm = model.convolution(3), varied(model.of_rank("BatchNorm")(model.width))
        self.what = what

    def forward(self, x):
        y = self.layer(x)
        return self.norm(y) + (y if self.what == "result" else self.layer(x.relu()))


class Attention(nn.Module):
    def __init__(self, width, kind):
        super().__init__()
        self.project, self.kind = nn.Linear(width, 3 * width), kind

    def forward(self, x):
        rows = self.project(x).flatten(1, -2)
        heads = [part.unflatten(-1, (2, -1)).transpose(1, 2) for part in rows.chunk(3, -1)]
        mask = (rows[:, None, None, :, 0] > 0) if self.kind == "masked" else None
        mixed = F.scaled_dot_product_attention(*heads, attn_mask=mask, is_causal=self.kind == "causal")
        return mixed.transpose(1, 2).reshape(x.shape)


def written(x, y, _):
    x = x.clone()
    x[..., :2] += y[..., :2]
    return x.relu_()


def delayed(x, a, b):
    result = x + b
    b.copy_(a)
    a.copy_(x.flatten(0, -2)[0])
    return result


def swapped(x, a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return x * a + old.view(1, -1)


def in_a_ring(x, a, b):
    a.copy_(torch.cat([a[1:], x.flatten(0, -2)[0, :1]]))
    return x + a


def padded(x, size, number):
    longer = F.pad(x.transpose(1, -1), (0, -size % pick(number, 4, 3)), value=1.0)
    return x + longer.mean(-1, keepdim=True).transpose(1, -1)


PLAIN = {
    "relu": lambda x, y, n: x.relu(),
    "relu6": lambda x, y, n: F.relu6(x),
    "hardtanh": lambda x, y, n: F.hardtanh(x, *pick(n, (-1, 1), (0, 6), (-3, 0.5), (0.25, 1), (-50, 50))),
    "clamp": lambda x, y, n: x.clamp(*pick(n, (None, 2), (-0.5, None), (-4, 4))),
    "two clamps": lambda x, y, n: F.dropout(F.hardtanh(x + y, *pick(n, (0, 6), (-2, 2))), training=False).relu(),
    "activation": lambda x, y, n: pick(n, F.silu, F.hardswish, F.leaky_relu, F.elu, F.softplus, F.mish, F.selu)(x),
    "squash": lambda x, y, n: pick(n, torch.sigmoid, torch.tanh, F.hardsigmoid, torch.erf, F.softsign)(x),
    "gelu": lambda x, y, n: F.gelu(x, approximate=pick(n, "none", "tanh")),
    "gelu formula": lambda x, y, n: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    "root": lambda x, y, n: pick(n, torch.rsqrt, torch.sqrt, torch.log1p)(x.abs()).clamp(max=10),
    "exp": lambda x, y, n: x.clamp(-20, 2).exp(),
    "square": lambda x, y, n: x**2,
    "scale": lambda x, y, n: pick(n, x * 0.01, x * 30, x / 7, -x, x * 1),
    "shift": lambda x, y, n: pick(n, x + 0.5, x - 3, 1 - x, x + 0),
    "add": lambda x, y, n: torch.add(x, y, alpha=pick(n, 1, 1, -0.5)),
    "mul": lambda x, y, n: x * y.sigmoid(),
    "extremum": lambda x, y, n: pick(n, torch.maximum, torch.minimum)(x, y * 0.5),
    "where": lambda x, y, n: torch.where(x > 0, x, y * 0.1),
    "softmax": lambda x, y, n: pick(n, F.softmax, F.log_softmax)(x, pick(n // 2, -1, 1)),
    "standardize": lambda x, y, n: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + pick(n, 1e-8, 1e-3)),
    "normalize": lambda x, y, n: F.normalize(x, dim=pick(n, -1, 1)),
    "gate": lambda x, y, n: x * y.mean(list(range(2, y.dim())), keepdim=True).sigmoid(),
    "views": lambda x, y, n: x.flatten(1).unsqueeze(1).contiguous().view(x.shape).transpose(1, -1).transpose(-1, 1),
    "reordered": lambda x, y, n: x.transpose(1, -1).reshape(x.shape),
    "flip": lambda x, y, n: pick(n, x.flip(-1), x.roll(1, 1), x.cumsum(-1)),
    "padded slice": lambda x, y, n: F.pad(x[..., 1:], (1, 0), value=pick(n, 0.0, 1.5)),
    "joined halves": lambda x, y, n: torch.cat([x[..., :2] * pick(n, 1, 100), y[..., 2:]], -1),
    "pooling": lambda x, y, n: getattr(F, f"{pick(n, 'max', 'avg')}_pool{x.dim() - 2}d")(x, 3, 1, 1),
    "written": written,
    "offset": lambda x, y, n: x + pick(n, 68, -20, 1000),
    "gaps": lambda x, y, n: pick(n, x, x - y / 2).sqrt().add(pick(n // 2, 0, 1)).nan_to_num(pick(n // 2, 0.0, 1.0)),
}
# Each takes a number that follows the dynamic axis.
OF_SIZES = {
    "size remainder": lambda x, size, n: x * (1 + pick(n, -size % 4, (3 - size) % 5, -(size % -3), size % 2) / 4),
    "size quotient": lambda x, size, n: x + pick(n, -(-size // 4), (19 - size) // 3, size // -5) / 4,
    "size rounded": lambda x, size, n: x / pick(n, math.ceil, math.floor, round)(size / 4),
    "padded to a multiple": padded,
    "branch on a size": lambda x, size, n: (x.flip(1), x + 0)[n % 2] if size % pick(n // 2, 2, 5) == 1 else x * 1,
}
# Each takes a 4x4 tensor and a buffer like it.
INTEGERS = {
    "shift": lambda x, _, n: pick(n, x - 9, 5 - x, x + 2**26 + 1, -x),
    "product": lambda x, _, n: pick(n, x * 3, x * x.T, x @ x, x.prod(1, keepdim=True) + x),
    "remainder": lambda x, _, n: pick(n, x % 7, x % -5, x.fmod(7), x % (x.T | 1), 1000 % (x | 1)),
    "quotient": lambda x, _, n: x.div(pick(n, 7, -3, x.T | 1), rounding_mode=pick(n // 3, "floor", "trunc")),
    "sum": lambda x, _, n: pick(n, x.sum(1), x.sum(0, keepdim=True), x.sum(), x.cumsum(1)) - 4 * x,
    "power": lambda x, _, n: x ** pick(n, 2, 3, 1),
    "comparison": lambda x, _, n: torch.where(pick(n, x > 2**26 + 1, x == x.T + 1, x <= -3), x, x.flip(0)),
    "extremum": lambda x, _, n: pick(n, x.clamp(-(2**26) - 1, 2**26 + 1), x.amax(1) - x, x.maximum(x.T), x.abs()),
    "bits": lambda x, _, n: pick(n, x ^ x.T, x & 0x5555555, x >> 2, x << 3),
    "tally": lambda x, tally, n: tally.add_(x.to(tally.dtype)) + 0,
}
# Each takes normal noise. With "one loud", one sample of the calibration is 300 times the others.
DATA = {
    "normal": lambda x: x,
    "one loud": lambda x: x,
    "skewed": lambda x: x.exp(),
    "sparse": lambda x: x * (x > 1),
    "offset": lambda x: x + 12,
    "one offset column": lambda x: x + 300 * (torch.arange(x.shape[-1]) == 1),
}
STATEFUL = {
    "delayed": delayed,
    "swapped": swapped,
    "average": lambda x, a, b: x - a.mul_(0.9).add_(x.flatten(0, -2).mean(0), alpha=0.1),
    "total": lambda x, a, b: x + a.add_(x.flatten(0, -2).mean(0).abs()) / 4,
    "peak": lambda x, a, b: x - a.copy_(a.maximum(x.flatten(0, -2).amax(0))),
    "clock": lambda x, a, b: x * (1 + a.add_(1) / 16),
    "ring": in_a_ring,
}
ON_THE_LAST_AXIS = {
    "linear": lambda m, n: nn.Linear(m.width, m.width, bias=pick(n, True, False)),
    "shared linear": lambda m, n: nn.Linear(m.width, m.width, bias=pick(n, False, True)),
    "multiple": Model.multiple,
    "product": lambda m, n: Product(m.width),
    "layer norm": lambda m, n: varied(nn.LayerNorm(m.width, pick(n, 1e-5, 1e-12))),
    "rms norm": lambda m, n: varied(nn.RMSNorm(m.width, pick(n, 1e-6, None))),
    "attention": lambda m, n: Attention(m.width, pick(n, "plain", "causal", "masked")),
}
LAYERS = ON_THE_LAST_AXIS | {
    "convolution": lambda m, n: m.convolution(pick(n, 3, 1), bias=pick(n // 2, True, False)),
    "shared convolution": lambda m, n: m.convolution(3, bias=pick(n, False, True)),
    "two convolutions": lambda m, n: nn.Sequential(m.convolution(1), pick(n, nn.ReLU6, nn.ReLU)(), m.convolution(3)),
    "branches": lambda m, n: Branches([m.convolution(3), m.convolution(pick(n, 1, 3))]),
    "along the rows": lambda m, n: nn.Linear(6, 6) if m.graph.is_image else m.convolution(1),
    "depthwise": lambda m, n: m.convolution(pick(n, 3, 7), groups=m.width),
    "transposed": lambda m, n: m.convolution(3, "ConvTranspose"),
    "batch norm": lambda m, n: varied(m.of_rank("BatchNorm")(m.width)),
    "block": lambda m, n: nn.Sequential(m.convolution(1), varied(m.of_rank("BatchNorm")(m.width)), nn.ReLU(True)),
    "tapped block": lambda m, n: Tapped(m, pick(n, "result", "weight")),
    "group norm": lambda m, n: varied(nn.GroupNorm(pick(n, 2, 1), m.width)),
    "instance norm": lambda m, n: varied(m.of_rank("InstanceNorm")(m.width, affine=pick(n, False, True))),
    "prelu": lambda m, n: nn.PReLU(pick(n, 1, m.width)),
}
# Where a result has pieces, ``pieces`` tells them apart.
ENDINGS = {
    "one": lambda m, x, y: [x],
    "two": lambda m, x, y: [x, y + 1],
    "boxes and scores": lambda m, x, y: [torch.cat([x * 640, y.sigmoid()], -1)],
    "first": lambda m, x, y: [x[:, 0]],
    "offset": lambda m, x, y: [x + 68],
    "pooled": lambda m, x, y: [x.mean(-2)],
    "masked": lambda m, x, y: [m.last(lambda x: x + m.mask * -1e4, x).movedim(1 if m.graph.is_image else -1, -1)],
}


def pieces(model, outputs):
    """Of the float outputs."""
    outputs = outputs[:-1] if model.graph.integers else outputs
    if model.graph.ending == "masked":
        return [outputs[0][..., ~model.mask]]
    return outputs[0].chunk(2, -1) if model.graph.ending == "boxes and scores" else outputs


def with_a_dynamic_axis(graph):
    """Without one, arithmetic on sizes is done before the graph begins."""
    is_needed = not graph.dynamic and any(name in OF_SIZES for name, *_ in graph.steps)
    return replace(graph, dynamic="length") if is_needed else graph


BACK = st.sampled_from([0, 0, 0, 0, 0, 0, 1, 2])
NAMES = st.sampled_from([*PLAIN, *OF_SIZES, *STATEFUL, *LAYERS, *LAYERS])
GRAPHS = st.builds(
    Graph,
    steps=st.lists(st.tuples(NAMES, BACK, st.integers(0, 3), st.integers(0, 11)), min_size=2, max_size=5).map(tuple),
    ending=st.sampled_from(list(ENDINGS)),
    is_image=st.booleans(),
    channels=st.sampled_from([8, 32]),
    dynamic=st.sampled_from([None, None, None, None, "batch", "length"]),
    recipe=st.sampled_from(RECIPES),
    seed=st.integers(0, 99),
    data=st.sampled_from(["normal", "normal", *DATA]),
    integers=st.just(())
    | st.lists(st.tuples(st.sampled_from(list(INTEGERS)), st.integers(0, 11)), max_size=3).map(tuple),
).map(with_a_dynamic_axis)
