"""This module holds the private names and the patches of torchao that quantization needs."""

from __future__ import annotations

from contextlib import AbstractContextManager

from etx._compat.patching import patch


def is_annotated(annotation: object) -> bool:
    """Return whether a quantizer has claimed the node that has this annotation, which may be None."""
    return getattr(annotation, "_annotated", False)


def without_folding_trained_norms() -> AbstractContextManager[None]:
    """Keep ``convert_pt2e`` from spending ten seconds on patterns of batch norms that only training makes."""
    from torchao.quantization.pt2e import quantize_pt2e

    return patch(quantize_pt2e, "_fold_conv_bn_qat", lambda _, module: module)
