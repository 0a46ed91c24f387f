"""``common/dft``: do what ``common/complex`` does, and compute Fourier transforms as matrix products.

A microcontroller's runtime has no FFT kernel, and an NPU can take a matrix product.
"""

from __future__ import annotations

import functools

from etx_plugin_common import complex

# At this length, the two matrices have four million values.
run = functools.partial(complex.run, longest_matrix=2048)
