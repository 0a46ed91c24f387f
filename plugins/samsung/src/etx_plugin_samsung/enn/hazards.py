"""Operators that ENN takes by name, in a form that ExecuTorch's builders ignore, garble or fail on.

They stay on the CPU. ``test_hazards.py`` fails when a release has mended one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.utils.source_matcher_utils import get_source_partitions

from etx.graph import arguments, module_name, op_name, shape
from etx_plugin_samsung import _compat
from etx_plugin_samsung.enn import support

_PLAIN = "The pass samsung/plain-arguments rewrites it where that changes no result."


@dataclass(frozen=True)
class Hazard:
    """``applies`` gets the node and its arguments by name. A ``harmless`` hazard is only warned of."""

    operators: str
    what: str
    applies: Callable[[Node, Any], object]
    remedy: str = ""
    harmless: bool = False


def _resizes_by_a_fraction(node: Node, given: Any) -> bool:
    """ENN is told to sample at the centres of pixels, and PyTorch samples at their corners."""
    sizes = zip(shape(given.input)[2:], shape(node)[2:], strict=True)
    return any(new % old for old, new in sizes) or any(factor % 1 for factor in given.scale_factors or ())


def _expands_widely(node: Node, given: Any) -> bool:
    old, new = shape(given.self), shape(node)
    if len(old) < len(new):
        return math.prod(old) != math.prod(new)
    return sum(before != after for before, after in zip(old, new, strict=True)) > 1


def _slices_outside(_: Node, given: Any) -> bool:
    size = shape(given.self)[given.dim]
    return any(bound is not None and bound < -size for bound in (given.start, given.end))


def _moves_elements(node: Node, given: Any) -> bool:
    """The ``as_strided`` that a global average pool leaves after its mean is idle, and ENN's lowering drops it."""
    source = given.self
    if op_name(source) != "aten.mean.dim" or shape(source) != shape(node) or given.storage_offset:
        return True
    axes = zip(shape(node), given.stride, source.meta["val"].stride(), strict=True)
    return any(size > 1 and new != old for size, new, old in axes)


def _is_read_further(node: Node) -> bool:
    """The builder names the node's results, and the readers' builders name other tensors, which nothing writes."""
    return any(reader.op != "output" for result in node.users for reader in result.users)


def _follows_a_layer(node: Node, *layers: str) -> bool:
    source = node.all_input_nodes[0]
    return op_name(source) in [f"aten.{layer}.default" for layer in layers] and len(source.users) == 1


def _is_in_a_wide_rms_norm(node: Node, _: Any) -> bool:
    """After partitioning, its operators become one again. The builder refuses that, and nothing takes its place."""
    if "RMSNorm" not in str(node.meta.get("nn_module_stack")):
        return False
    norms = get_source_partitions(node.graph, [torch.nn.RMSNorm]).get(torch.nn.RMSNorm, [])
    means = [item for norm in norms if node in norm.nodes for item in norm.nodes if op_name(item) == "aten.mean.dim"]
    return any(len(arguments(mean)["dim"]) > 1 for mean in means)


_POOLS = "max_pool2d max_pool2d_with_indices avg_pool2d"
_BATCH_NORM = "_native_batch_norm_legit_no_training"

_IN_EVERY_RELEASE = [
    Hazard(
        "add.Tensor add.Scalar sub.Tensor sub.Scalar",
        "alpha",
        lambda _, given: given.alpha != 1,
        "The pass samsung/expand-alpha rewrites it in float32.",
    ),
    Hazard("addmm", "alpha or beta", lambda _, given: given.alpha != 1 or given.beta != 1),
    Hazard(
        "gelu",
        "the tanh approximation",
        lambda _, given: given.approximate != "none",
        "The two forms differ by less than 0.001.",
        harmless=True,
    ),
    Hazard(
        "convolution",
        "output_padding",
        lambda _, given: given.transposed and any(given.output_padding),
        "Choose a kernel that needs none.",
    ),
    Hazard("convolution", "groups and is transposed", lambda _, given: given.transposed and given.groups > 1),
    Hazard("convolution", "three spatial axes", lambda _, given: len(shape(given.input)) > 4),
    Hazard(_POOLS, "ceil_mode", lambda _, given: given.ceil_mode, "Choose a size that the windows fit exactly."),
    Hazard(_POOLS, "an empty stride", lambda node, given: len(node.args) > 2 and not given.stride, _PLAIN),
    Hazard(
        "avg_pool2d",
        "divisor_override",
        lambda _, given: given.divisor_override is not None,
        "Multiply the average instead.",
    ),
    Hazard("max_pool2d_with_indices", "indices", lambda node, _: any(user.args[1] for user in node.users)),
    Hazard("upsample_nearest2d.vec", "a factor that is not whole", _resizes_by_a_fraction),
    Hazard("upsample_bilinear2d.vec", "scale_factor", lambda _, given: given.output_size is None, "Give a size."),
    Hazard("constant_pad_nd", "a padding value other than 0", lambda _, given: given.value != 0, "Pad with 0."),
    Hazard("constant_pad_nd pad", "negative padding", lambda _, given: min(given.pad, default=0) < 0, "Slice instead."),
    Hazard(
        "_to_copy",
        "both dtype and memory_format",
        lambda node, given: "memory_format" in node.kwargs and given.self.meta["val"].dtype != node.meta["val"].dtype,
        "Drop the memory_format.",
    ),
    Hazard("sum.dim_IntList mean.dim amax", "no dim", lambda _, given: not given.dim, "Name the axes."),
    Hazard(
        "sum.dim_IntList mean.dim",
        "dtype",
        lambda _, given: given.dtype not in (None, given.self.meta["val"].dtype),
        "Convert the input first.",
    ),
    Hazard("expand_copy", "a new axis, or several that grow", _expands_widely, "Expand one existing axis at a time."),
    Hazard("slice_copy.Tensor", "a bound before the first element", _slices_outside),
    Hazard("index.Tensor", "several indices", lambda _, given: sum(item is not None for item in given.indices) > 1),
    Hazard("as_strided_copy", "strides of its own", _moves_elements),
    Hazard(
        "topk",
        "dim, largest or sorted",
        lambda _, given: given.dim not in (-1, len(shape(given.self)) - 1) or not (given.largest and given.sorted),
    ),
    Hazard("layer_norm", "several axes", lambda _, given: len(given.normalized_shape) > 1),
    Hazard(
        f"layer_norm native_group_norm {_BATCH_NORM}",
        "no weight or no bias",
        lambda _, given: given.weight is None or given.bias is None,
    ),
    Hazard("native_group_norm", "a result that another operator reads", lambda node, _: _is_read_further(node)),
    Hazard(
        "hardtanh",
        "limits other than 0 and 6, straight after a layer",
        lambda node, given: (
            (given.min_val, given.max_val) != (0, 6) and _follows_a_layer(node, "convolution", "linear")
        ),
        "Use clamp.",
    ),
]
_BEFORE_1_6 = [
    Hazard("upsample_nearest2d.vec", "scale_factor", lambda _, given: given.output_size is None, _PLAIN),
    Hazard("upsample_bilinear2d.vec", "align_corners", lambda _, given: given.align_corners),
    Hazard("convolution", "a batch of more than 1", lambda _, given: shape(given.input)[0] > 1),
    Hazard("permute_copy", "a negative axis", lambda _, given: min(given.dims, default=0) < 0, _PLAIN),
    Hazard("topk", "indices without values", lambda node, _: [user.args[1] for user in node.users][:1] == [1]),
    Hazard("split_with_sizes_copy", "a result that another operator reads", lambda node, _: _is_read_further(node)),
    Hazard(
        _BATCH_NORM,
        "no convolution to be folded into",
        lambda node, _: _is_read_further(node) and not _follows_a_layer(node, "convolution"),
    ),
]
_FROM_1_6 = [
    # Its builder gives ENN the operator that it gives for indexing, whose result has more axes.
    Hazard("gather", "several axes", lambda _, given: len(shape(given.self)) > 1),
    Hazard(
        "pad",
        "a padding value other than 0, in integers",
        lambda _, given: given.value and "dequantize" in op_name(given.self),
        "Pad with 0.",
    ),
    Hazard("pow.Tensor_Scalar mean.dim add.Scalar add.Tensor rsqrt mul.Tensor", "several axes", _is_in_a_wide_rms_norm),
]
HAZARDS = [*_IN_EVERY_RELEASE, *(_FROM_1_6 if _compat.HAS_PASS_MANAGER else _BEFORE_1_6)]


@dataclass(frozen=True)
class Finding:
    node: Node
    hazard: Hazard

    @property
    def reason(self) -> str:
        return f"it has {self.hazard.what}, which this ExecuTorch does not pass on to ENN rightly"

    @property
    def message(self) -> str:
        outcome = "ENN will ignore it" if self.hazard.harmless else "it stays on the CPU, as ENN would not honour that"
        where = f"{op_name(self.node)} in {module_name(self.node)}"
        return f"{where} has {self.hazard.what}: {outcome}. {self.hazard.remedy}".rstrip()


def name_of(node: Node) -> str:
    return getattr(node.target, "__name__", "")


def of(node: Node) -> Iterator[Finding]:
    """The node may be of the ATen or the Edge dialect."""
    name = op_name(node).removeprefix("aten.").removesuffix(".default")
    for hazard in HAZARDS if support.read().takes(op_name(node)) else ():
        if name in hazard.operators.split() and hazard.applies(node, SimpleNamespace(**arguments(node))):
            yield Finding(node, hazard)


def find(program: ExportedProgram) -> list[Finding]:
    return [finding for node in program.graph.nodes for finding in of(node)]


def keeps_on_cpu(node: Node) -> bool:
    return any(not finding.hazard.harmless for finding in of(node))


def is_taken(node: Node) -> bool:
    """As far as can be told without the SDK."""
    if node.target is operator.getitem:
        return is_taken(node.all_input_nodes[0])
    return node.op == "call_function" and support.read().takes(name_of(node)) and not keeps_on_cpu(node)


def kept_whole(program: ExportedProgram, operators: list[Any]) -> tuple[list[Any], Callable[[Node], bool] | None]:
    """For ``ops_to_not_decompose``. ExecuTorch refuses a graph in which one of these is left whole on the CPU."""
    # Upsampling is never decomposed, so it need not be listed.
    operators = [item for item in operators if not str(item).startswith("aten.upsample_")]
    # With any filter at all, ExecuTorch takes a slower route.
    needs_filter = any(keeps_on_cpu(node) for node in program.graph.nodes if node.target in operators)
    return operators, (lambda node: not keeps_on_cpu(node)) if needs_filter else None
