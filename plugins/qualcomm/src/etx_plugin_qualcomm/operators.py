"""This module lists the operators that run on the NPU, by names that fit both the ATen and the Edge dialect.

The passes, the quantizer and the partitioner all ask here, so they agree.
"""

from __future__ import annotations

from torch.fx import Node

from etx.graph import op_name, packet_name

# Each name on the left is an operator that becomes the one on the right, in the Edge dialect or on the NPU.
_SAME = {
    **dict.fromkeys(["reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "reshape_as", "_unsafe_view"], "view"),
    **dict.fromkeys(["contiguous", "alias", "detach", "_clone_dim_order"], "clone"),
    **dict.fromkeys(["transpose", "t", "movedim", "swapaxes", "mT", "numpy_T"], "permute"),
    **dict.fromkeys(["conv2d", "conv_transpose2d"], "convolution"),
    **dict.fromkeys(["_to_copy", "_to_dim_order_copy"], "cast"),
    **dict.fromkeys(["mm", "bmm"], "product"),
    **dict.fromkeys(["bitwise_and", "logical_and"], "and"),
    **dict.fromkeys(["bitwise_or", "logical_or"], "or"),
    **dict.fromkeys(["bitwise_not", "logical_not"], "not"),
    "narrow": "slice",
    "hardtanh": "clamp",
    "constant_pad_nd": "pad",
    "_softmax": "softmax",
    "native_layer_norm": "layer_norm",
    "native_group_norm": "group_norm",
    "max_pool2d_with_indices": "max_pool2d",
}
_NOT_SAME = {"aten.view.dtype", "aten.view_copy.dtype", "aten.pad.default", "aten.conv2d.padding"}

VIEWS = {"view", "clone", "permute", "expand", "slice", "select", "getitem"}
# The results of these operators are some of their first operand's values, or 0, and so keep its encoding.
SELECTIONS = {*VIEWS, "index_select", "relu", "max_pool2d", "upsample_nearest2d", "reflection_pad2d", "amax", "amin"}
LAYERS = {"linear", "convolution"}
NORMS = {"layer_norm", "rms_norm", "group_norm"}
FUNCTIONS = {
    *("relu", "gelu", "sigmoid", "tanh", "hardswish", "hardsigmoid", "elu"),
    *("abs", "neg", "exp", "log", "sqrt", "rsqrt", "sin", "cos"),
}
ARITHMETIC = {"add", "sub", "mul", "div", "maximum", "minimum"}
COMPARISONS = {"eq", "ne", "gt", "ge", "lt", "le"}
LOGIC = {"and", "or", "not"}
REDUCTIONS = {"mean", "sum", "amax", "amin"}
IMAGES = {"max_pool2d", "avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d", "reflection_pad2d"}
ALL = {
    *(*SELECTIONS, *LAYERS, *NORMS, *FUNCTIONS, *ARITHMETIC, *COMPARISONS, *LOGIC, *REDUCTIONS, *IMAGES),
    *("product", "softmax", "cat", "pad", "clamp", "leaky_relu", "prelu", "where", "cast", "embedding"),
}
# Only these operators may have 8 bits. One step of a norm's, a softmax's or a quotient's operand can matter greatly.
NARROW = {
    *(*SELECTIONS, *LAYERS, *IMAGES, "product", "add", "sub", "mul", "mean", "cat", "pad", "clamp"),
    *("leaky_relu", "prelu", "gelu", "sigmoid", "tanh", "hardswish", "hardsigmoid"),
}


def kind(node: Node) -> str:
    """Return the name under which this module knows a node's operator, or "" if the NPU does not run it."""
    if node.op != "call_function" or op_name(node) in _NOT_SAME:
        return ""
    namespace, _, rest = op_name(node).partition(".")
    name = rest.partition(".")[0] if namespace == "dim_order_ops" else packet_name(node)
    name = _SAME.get(name) or _SAME.get(name.removesuffix("_copy"), name.removesuffix("_copy"))
    return name if name in ALL else ""


def fixed_range(name: str, high: int) -> tuple[float, int] | None:
    """Return the scale and the zero point that the NPU prescribes for a result with codes up to ``high``, if any."""
    if name == "tanh":
        return 2 / (high + 1), (high + 1) // 2
    return (1 / (high + 1), 0) if name in ("sigmoid", "hardsigmoid", "softmax") else None
