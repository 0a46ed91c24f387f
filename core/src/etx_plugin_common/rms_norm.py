"""``common/rms-norm``: replace a norm that is written as a formula with the RMS norm operator.

A backend's kernel keeps the sum of squares in more bits. As tensors of their own, the squares fit no integer range.
"""

from etx.graph import make_pass
from etx_plugin_common.float16.norms import AS_RMS_NORM, UNIT_VECTOR_AS_RMS_NORM

run = make_pass(AS_RMS_NORM, UNIT_VECTOR_AS_RMS_NORM)
