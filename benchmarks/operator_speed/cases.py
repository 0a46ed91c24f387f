"""Operators at sizes that real models have. A case is a function or a layer, followed by its inputs."""

from typing import Any

import torch
from torch import nn, rand, randint, randn
from torch.nn import functional as F

torch.manual_seed(0)
# A transformer's tokens, a convolutional network's features, a picture, attention's scores, a classifier's logits,
# a segmenter's logits, a vocoder's features, and a graph's nodes and edges.
TOKENS, FEATURES, PICTURE, SCORES = (
    randn(1, 197, 384),
    randn(1, 64, 56, 56),
    rand(1, 3, 224, 224),
    randn(1, 6, 197, 197),
)
LOGITS, CLASSES, SIGNAL, VOLUME = randn(1, 32000), randn(1, 21, 128, 128), randn(1, 128, 1000), randn(1, 16, 16, 32, 32)
NODES, SOURCE, TARGET = randn(1000, 32), randint(0, 1000, (5000,)), randint(0, 1000, (5000,))
ROWS, ORDER, BIAS = randint(0, 197, (64,)), torch.randperm(384), randint(0, 169, (49, 49))
CAUSAL, POSITIVE, UNIT = torch.ones(197, 197).tril() == 0, TOKENS.abs() + 0.1, TOKENS.tanh() * 0.9


def _rms_norm(x: torch.Tensor) -> torch.Tensor:
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).pow(-0.5)


def _assign(x: torch.Tensor) -> torch.Tensor:
    y = x.clone()
    y[..., :128] = y[..., :128].sigmoid()
    return y


def _messages(x: torch.Tensor, source: torch.Tensor = SOURCE, target: torch.Tensor = TARGET) -> torch.Tensor:
    return torch.zeros_like(x).index_add(0, target, x[source])


def _largest_message(x: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(x).scatter_reduce(0, TARGET[:, None].expand(-1, 32), x[SOURCE], "amax", include_self=False)


_POINTWISE = "abs neg exp expm1 erf sin cos tan atan sinh cosh asinh tanh sigmoid floor ceil round trunc sign square"
_ACTIVATIONS = "relu relu6 gelu silu mish elu selu celu softplus softsign hardswish hardsigmoid leaky_relu logsigmoid"
_ACTIVATIONS += " glu tanhshrink softshrink"

CASES: dict[str, tuple[Any, ...]] = {
    **{name: (getattr(torch, name), TOKENS) for name in _POINTWISE.split()},
    **{name: (getattr(F, name), TOKENS) for name in _ACTIVATIONS.split()},
    **{
        name: (getattr(torch, name), POSITIVE)
        for name in ["log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "lgamma"]
    },
    **{name: (getattr(torch, name), UNIT) for name in ["acos", "atanh", "erfinv"]},
    **{
        name: (getattr(torch, name), TOKENS, POSITIVE)
        for name in ["add", "mul", "div", "maximum", "atan2", "remainder"]
    },
    "pow(3)": (lambda x: x**3, TOKENS),
    "pow(0.3)": (lambda x: x**0.3, POSITIVE),
    "clamp": (lambda x: x.clamp(-1, 2), TOKENS),
    "lerp": (lambda x, y: x.lerp(y, 0.3), TOKENS, POSITIVE),
    "comparison": (lambda x: x > 0, TOKENS),
    "where": (lambda x, y: torch.where(x > 0, x, y), TOKENS, POSITIVE),
    "masked attention scores": (lambda x: (x @ x.mT).masked_fill(CAUSAL, -1e4).softmax(-1), randn(1, 6, 197, 64)),
    "masked_fill": (lambda x, mask: x.masked_fill(mask, -1e4), SCORES, rand(1, 1, 1, 197) > 0.8),
    "tril": (torch.tril, SCORES),
    "nan_to_num": (torch.nan_to_num, TOKENS),
    "cast to integers": (lambda x: (x * 10).long(), TOKENS),
    "softmax": (lambda x: x.softmax(-1), SCORES),
    "softmax over channels": (lambda x: x.softmax(1), CLASSES),
    "log_softmax": (lambda x: x.log_softmax(-1), TOKENS),
    "logsumexp": (lambda x: x.logsumexp(-1), TOKENS),
    "sum": (lambda x: x.sum(-1), TOKENS),
    "sum over tokens": (lambda x: x.sum(1), TOKENS),
    "mean over tokens": (lambda x: x.mean(1), TOKENS),
    "mean over pixels": (lambda x: x.mean((2, 3)), FEATURES),
    "mean over channels": (lambda x: x.mean(1, keepdim=True), FEATURES),
    "amax": (lambda x: x.amax(-1), TOKENS),
    "amax over tokens": (lambda x: x.amax(1), TOKENS),
    "max over channels": (lambda x: x.max(1, keepdim=True)[0], FEATURES),
    "argmax": (lambda x: x.argmax(-1), LOGITS),
    "argmax over channels": (lambda x: x.argmax(1), CLASSES),
    "var": (lambda x: x.var(-1), TOKENS),
    "std over pixels": (lambda x: x.std((2, 3)), FEATURES),
    "vector_norm": (lambda x: x.norm(dim=-1), TOKENS),
    "normalize": (lambda x: F.normalize(x, dim=1), FEATURES),
    "cosine_similarity": (lambda x, y: F.cosine_similarity(x, y, -1), TOKENS, POSITIVE),
    "cdist": (torch.cdist, randn(1, 256, 64), randn(1, 512, 64)),
    "cumsum": (lambda x: x.cumsum(1), TOKENS),
    "cumprod": (lambda x: x.cumprod(-1), rand(1024, 64)),
    "topk": (lambda x: x.topk(50), LOGITS),
    "sort": (torch.sort, LOGITS),
    "layer_norm": (nn.LayerNorm(384), TOKENS),
    "RMS norm with pow": (_rms_norm, TOKENS),
    "group_norm": (nn.GroupNorm(8, 64), FEATURES),
    "instance_norm": (nn.InstanceNorm2d(64, affine=True), FEATURES),
    "batch_norm": (nn.BatchNorm2d(64), FEATURES),
    "local_response_norm": (nn.LocalResponseNorm(5), FEATURES),
    "linear": (nn.Linear(384, 384), TOKENS),
    "bmm": (lambda x, y: x @ y.mT, TOKENS, POSITIVE),
    "einsum": (lambda x, y: torch.einsum("bnc,bmc->bnm", x, y), TOKENS, POSITIVE),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), randn(1, 6, 197, 64)),
    "conv1d": (nn.Conv1d(128, 128, 3, padding=1), SIGNAL),
    "conv2d": (nn.Conv2d(64, 64, 3, padding=1), FEATURES),
    "conv2d, same padding": (nn.Conv2d(64, 64, 4, padding="same"), FEATURES),
    "conv3d": (nn.Conv3d(16, 16, 3, padding=1), VOLUME),
    "conv_transpose1d": (nn.ConvTranspose1d(128, 64, 16, 8, 4), SIGNAL),
    "conv_transpose2d": (nn.ConvTranspose2d(64, 32, 3, 2, 1, 1), FEATURES),
    "conv_transpose3d": (nn.ConvTranspose3d(16, 8, 2, 2), VOLUME),
    "max_pool1d": (nn.MaxPool1d(2), SIGNAL),
    "max_pool2d": (nn.MaxPool2d(3, 2, 1), FEATURES),
    "max_pool3d": (nn.MaxPool3d(2), VOLUME),
    "avg_pool1d": (nn.AvgPool1d(4, 2, 2), SIGNAL),
    "avg_pool2d": (nn.AvgPool2d(3, 1, 1), FEATURES),
    "avg_pool2d, ceil_mode": (nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False), FEATURES),
    "adaptive_avg_pool2d": (nn.AdaptiveAvgPool2d(6), FEATURES),
    "adaptive_max_pool2d": (nn.AdaptiveMaxPool2d(1), FEATURES),
    "nearest": (nn.Upsample(scale_factor=2), FEATURES),
    "nearest, 1-D": (nn.Upsample(scale_factor=4), SIGNAL),
    "linear resizing": (nn.Upsample(scale_factor=4, mode="linear"), SIGNAL),
    "bilinear": (nn.Upsample(scale_factor=2, mode="bilinear"), FEATURES),
    "bicubic": (nn.Upsample(scale_factor=2, mode="bicubic"), randn(1, 3, 96, 96)),
    "bicubic, large": (nn.Upsample(scale_factor=2, mode="bicubic"), randn(1, 3, 360, 640)),
    "antialias": (lambda x: F.interpolate(x, (224, 224), mode="bilinear", antialias=True), rand(1, 3, 480, 640)),
    "trilinear": (nn.Upsample(scale_factor=2, mode="trilinear"), VOLUME),
    "grid_sample": (lambda x, grid: F.grid_sample(x, grid, align_corners=False), FEATURES, rand(1, 56, 56, 2) * 2 - 1),
    "unfold": (nn.Unfold(3, padding=1), randn(1, 16, 48, 48)),
    "unfold, patches": (nn.Unfold(16, stride=16), PICTURE),
    "unfold, frames": (lambda x: x.unfold(-1, 400, 160).contiguous(), randn(1, 48000)),
    "fold": (nn.Fold(28, 3, padding=1, stride=2), randn(1, 192 * 9, 196)),
    "pixel_shuffle": (nn.PixelShuffle(2), FEATURES),
    "pixel_unshuffle": (nn.PixelUnshuffle(2), FEATURES),
    "channel_shuffle": (nn.ChannelShuffle(2), FEATURES),
    "pad": (nn.ZeroPad2d(1), FEATURES),
    "pad, reflect": (nn.ReflectionPad2d(1), FEATURES),
    "pad, replicate": (nn.ReplicationPad1d(3), SIGNAL),
    "pad, circular": (nn.CircularPad2d(1), FEATURES),
    "transpose": (lambda x: x.mT.contiguous(), TOKENS),
    "cat": (lambda x, y: torch.cat([x, y], -1), TOKENS, POSITIVE),
    "stack": (lambda x, y: torch.stack([x, y], -1), TOKENS, POSITIVE),
    "unbind": (lambda x: sum(x.reshape(197, 3, 128).unbind(1)), TOKENS),
    "strided slice": (lambda x: x[..., ::2] + x[..., 1::2], TOKENS),
    "assigned slice": (_assign, TOKENS),
    "flip": (lambda x: x.flip(-1), FEATURES),
    "roll": (lambda x: x.roll((3, 3), (1, 2)), randn(1, 56, 56, 96)),
    "repeat": (lambda x: x.repeat(1, 4, 1), TOKENS),
    "repeat_interleave": (lambda x: x.repeat_interleave(2, -1), TOKENS),
    "expand": (lambda x: x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2), randn(1, 4, 197, 64)),
    "embedding": (nn.Embedding(30000, 384), randint(0, 30000, (1, 197))),
    "embedding_bag": (nn.EmbeddingBag(30000, 64), randint(0, 30000, (64, 20))),
    "index": (lambda x, rows: x[:, rows], TOKENS, ROWS),
    "index, constant columns": (lambda x: x[..., ORDER], TOKENS),
    "index, constant table": (lambda x: x[:, BIAS], randn(12, 169)),
    "gather of rows": (lambda x, rows: x.gather(1, rows[None, :, None].expand(1, -1, 384)), TOKENS, ROWS),
    "gather": (lambda x, places: x.gather(-1, places), SCORES, randint(0, 197, SCORES.shape)),
    "one_hot": (lambda x: F.one_hot(x, 1000).float(), randint(0, 1000, (197,))),
    "message passing": (_messages, NODES),
    "message passing, edges as input": (_messages, NODES, SOURCE, TARGET),
    "scatter_reduce": (_largest_message, NODES),
    "stft": (lambda x: torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True).abs(), randn(48000)),
    "noise": (lambda x: x + torch.randn_like(x), SIGNAL),
    "LSTM(16, 32)": (nn.LSTM(16, 32), randn(100, 1, 16)),
    "LSTM(128, 256)": (nn.LSTM(128, 256), randn(100, 1, 128)),
    "GRU(128, 256)": (nn.GRU(128, 256), randn(100, 1, 128)),
}
