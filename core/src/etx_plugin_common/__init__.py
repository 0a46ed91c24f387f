"""Passes that suit any backend. They ship with the core, and are a plugin like any other.

Each pass is in the module of the same name, which defines ``run(program, context)``.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx.graph import PassResult

ETX_API = 1

_FITTING = ["common/smooth", "common/equalize", "common/rotate", "common/rounding", "common/gptq"]
# The passes are listed in the order in which they work best.
_PASSES = [
    etx.PassSpec("dft", "As common/complex, with Fourier transforms as matrix products", before=["common/complex"]),
    etx.PassSpec("complex", "Complex values, the FFT family, stft and istft on pairs of real tensors"),
    etx.PassSpec(
        "resize", "Resizing as matrix products, and grid sampling as lookups", before=["common/missing-kernels"]
    ),
    etx.PassSpec("indexing", "Indexing as slices, joins and lookups of whole rows", before=["common/missing-kernels"]),
    etx.PassSpec("missing-kernels", "Operators that ExecuTorch has no kernel for, such as sort, made of others"),
    etx.PassSpec("linears", "Products with a constant matrix as linear layers, which are then quantized"),
    etx.PassSpec("simplify", "Constants folded, repeated work done once, idle casts and copies dropped"),
    etx.PassSpec("fold-products", "Linears of constants stored, even if the program grows", after=["common/simplify"]),
    etx.PassSpec("batch-norm", "Batch norm folded into the layer before it"),
    etx.PassSpec("conv2d", "One-dimensional and transposed convolutions as plain two-dimensional ones"),
    etx.PassSpec("transposed", "Also transposed convolutions of stride 1 or 2 as plain ones", after=["common/conv2d"]),
    etx.PassSpec(
        "transposed-1d", "Strided 1-D transposed convolutions as one plain convolution", after=["common/batch-norm"]
    ),
    etx.PassSpec("conv3d", "Three-dimensional convolutions as two-dimensional ones", after=["common/batch-norm"]),
    etx.PassSpec("gelu", "A GELU that is written as a formula, as one operator"),
    etx.PassSpec("rms-norm", "A norm that is written as a formula, as one operator"),
    etx.PassSpec("fold-scales", "Attention's scale and layer scales folded into weights"),
    etx.PassSpec("fold-norms", "A norm's scale and shift folded into the linears that read it"),
    etx.PassSpec("first-token", "Where one token of the last layer is read, that layer computed for it alone"),
    etx.PassSpec(
        "float16-range",
        "Masks, sums of squares and large or tiny tensors rescaled, so that float16 holds them",
        after=["common/simplify", "common/batch-norm", "common/fold-scales", "common/fold-norms"],
    ),
    etx.PassSpec(
        "attention",
        "Attention as two matrix products and a softmax, with one mask for all layers and no infinity",
        after=["common/fold-scales", "common/first-token", "common/float16-range"],
    ),
    etx.PassSpec("smooth", "The outliers and means of a linear's inputs moved into its weights and bias", "quantized"),
    etx.PassSpec(
        "equalize",
        "Channels made alike across layers, static ranges chosen by error, and biases corrected",
        "quantized",
        after=["common/smooth"],
    ),
    etx.PassSpec(
        "rotate",
        "The inputs of 4-bit linears rotated in blocks, and their weights back, which spreads the outliers of both",
        "quantized",
        after=["common/smooth", "common/equalize"],
    ),
    etx.PassSpec(
        "rounding",
        "Weights rounded so that the errors of each kernel and row cancel, with no samples",
        "quantized",
        before=["common/gptq"],
        after=["common/smooth", "common/equalize", "common/rotate"],
    ),
    etx.PassSpec(
        "gptq",
        "Weights rounded so that their errors cancel on the samples",
        "quantized",
        after=["common/smooth", "common/equalize", "common/rotate"],
    ),
    etx.PassSpec(
        "narrow-cache",
        "A key-value cache in 16 or 8 bits, as the recipe's option cache_bits says",
        "quantized",
        before=["common/shortlist", "common/guesses"],
        after=_FITTING,
    ),
    etx.PassSpec(
        "shortlist",
        "An output layer that scores every token in 4 bits and the best in 8, and shares both with its table",
        "quantized",
        after=_FITTING,
    ),
    etx.PassSpec(
        "guesses",
        "A language model that can give logits for its last few tokens, so that one call checks guesses",
        "quantized",
        after=[*_FITTING, "common/shortlist"],
    ),
]


@etx.hookimpl
def get_supported_passes() -> list[etx.PassSpec]:
    return _PASSES


@etx.hookimpl
def transform_graph(name: str, program: ExportedProgram, context: etx.Context) -> PassResult:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}").run(program, context)


@etx.hookimpl
def get_environment_variables() -> list[str]:
    return []
