"""The patches of torchao that quantization needs."""

from __future__ import annotations

import contextlib

from etx._compat.patching import replaced


def without_folding_trained_norms() -> contextlib.AbstractContextManager[None]:
    """For any graph with a batch norm, ``convert_pt2e`` spends ten seconds on patterns that only training makes."""
    from torchao.quantization.pt2e import quantize_pt2e

    return replaced(quantize_pt2e, "_fold_conv_bn_qat", lambda module: module)
