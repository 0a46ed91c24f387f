"""This is the toolkit for writing graph passes. It imports torch, so import it inside the hook that needs it.

A ``Rule`` holds a pattern, a check and a rewrite. ``make_pass`` turns rules into a function for ``transform_graph`` to
call. ``etx.testing.check_pass`` compares the results before and after a pass.
"""

from etx.graph.builder import (
    Builder,
    get_mark,
    keep_on_cpu,
    mark,
    prefer_float,
    prefers_dynamic,
    prefers_float,
    stays_on_cpu,
)
from etx.graph.constants import Constants
from etx.graph.editor import Editor, PassResult, make_pass
from etx.graph.float16.reach import FLOAT16_MASK, grows_with_inputs
from etx.graph.float16.survey import Float16Survey, survey_float16
from etx.graph.folding import drop_neutral, fold_constants
from etx.graph.layers import channel_axis, fold_into_layer, layer_weights
from etx.graph.module_globs import check_globs, in_modules, module_name, module_paths
from etx.graph.nodes import (
    arguments,
    is_float,
    is_pointwise,
    is_pure,
    is_tensor,
    op_name,
    packet_name,
    permutation,
    reached,
    same_shape,
    same_size,
    shape,
    short_name,
)
from etx.graph.rules import Match, Rule
from etx.graph.tracing import constant_value, trace
from etx.graph.writes import aliased, written

__all__ = [
    "FLOAT16_MASK",
    "Builder",
    "Constants",
    "Editor",
    "Float16Survey",
    "Match",
    "PassResult",
    "Rule",
    "aliased",
    "arguments",
    "channel_axis",
    "check_globs",
    "constant_value",
    "drop_neutral",
    "fold_constants",
    "fold_into_layer",
    "get_mark",
    "grows_with_inputs",
    "in_modules",
    "is_float",
    "is_pointwise",
    "is_pure",
    "is_tensor",
    "keep_on_cpu",
    "layer_weights",
    "make_pass",
    "mark",
    "module_name",
    "module_paths",
    "op_name",
    "packet_name",
    "permutation",
    "prefer_float",
    "prefers_dynamic",
    "prefers_float",
    "reached",
    "same_shape",
    "same_size",
    "shape",
    "short_name",
    "stays_on_cpu",
    "survey_float16",
    "trace",
    "written",
]
