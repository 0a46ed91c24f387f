"""``openvino/scalars``: numbers as constants of the right type.

Lowering makes each a float64 tensor and a cast, which would stay on the CPU.
"""

from etx.graph import fold_constants, make_pass

run = make_pass(fold_constants, functional=False)
