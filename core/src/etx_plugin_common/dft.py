"""``common/dft``: as ``common/complex``, with Fourier transforms as matrix products.

A microcontroller's runtime has no kernel for the FFT, and an NPU takes a product.
"""

from __future__ import annotations

import functools

from etx_plugin_common import complex

# Its two matrices have four million values.
run = functools.partial(complex.run, longest_matrix=2048)
