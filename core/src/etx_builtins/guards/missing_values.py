"""Make NaN and Inf reach the operators at which a model looks for them, such as ``nan_to_num`` and ``isnan``.

Integers cannot hold these values, and a delegate's kernels clamp a NaN to a number. So each operator through which they
can reach such a check stays on the CPU, in float. A layer with weights would be far too slow there. It receives only
the finite values, and the others are put back into its result.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import control_flow, module_globs, programs, writes
from etx.graph.builder import EXACT, Builder, keep_on_cpu, mark
from etx.graph.constants import Constants
from etx.graph.control_flow import ControlFlow
from etx.graph.nan_checks import carriers, checks_in, has_infinite_argument, is_torchao_op
from etx.graph.nodes import arguments, is_tensor, op_name, reached, short_name
from etx.graph.tracing import trace
from etx.job.method import Method
from etx.job.plan import Plan

# These operators are finite for positive values, but not for all others.
_NEED_POSITIVE = {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "pow", "float_power"}
_DIVISIONS = {"div", "true_divide", "floor_divide", "remainder", "fmod"}
_UNBOUNDED = {
    *("exp", "exp2", "expm1", "sinh", "cosh", "tan", "acos", "asin", "acosh", "atanh", "logit", "erfinv", "xlogy"),
    *("prod", "cumprod", "addcdiv", "nanmean", "nanmedian", "nanquantile", "lgamma", "digamma"),
}
_NEVER_NEGATIVE = {"abs", "square", "relu", "exp", "sigmoid", "softplus", "var", "std", "norm", "linalg_vector_norm"}
# These operators turn an Inf into a NaN.
_NORMS = {"layer_norm", "rms_norm", "group_norm", "instance_norm", "softmax"}
_LAYERS = {"linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}
# Up to this many operators may stay on the CPU without a warning.
_FEW_OPERATORS = 32


def protect_method(method: Method, plan: Plan) -> Method:
    """Protect a captured method, and warn if that keeps many of its operators from the backend."""
    flows = list(method.control_flow)
    program, kept = protect(method.program, flows, method.model.module, plan.will_train)
    if kept > _FEW_OPERATORS:
        plan.context.warn(
            f"The model looks for NaN or Inf after {kept} operators that can pass one on. A backend would lose it, so "
            "they run in float, and all but the layers on the CPU. Look right where it arises, or drop the check.",
            code="late-nan-check",
        )
    return dataclasses.replace(method, program=program, control_flow=tuple(flows))


def protect(
    program: ExportedProgram, flows: list[ControlFlow], model: Any, will_train: bool
) -> tuple[ExportedProgram, int]:
    """Return the protected program, and the number of operators that were kept in float.

    Each branch or loop that had to be replaced by an exact one is appended to ``flows``.
    """
    if not checks_in(program):
        return program, 0
    program = writes.without_writes(program)
    constants, upstream = Constants(program), carriers(program)
    makers = [node for node in upstream if _can_create_non_finite(node, constants)]
    with_nan = _spread(makers, upstream, {"nan_to_num"})
    with_inf = _spread(makers, upstream, {"nan_to_num", *_NORMS})
    kept = [node for node in program.graph.nodes if node.op == "call_function" and node in upstream]
    kept = [node for node in kept if with_nan.intersection((node, *node.all_input_nodes)) and not is_torchao_op(node)]
    bodies = dict(control_flow.find_flows(program))
    for node in kept:
        if (
            short_name(node) in _LAYERS
            and not will_train
            and (weight := _finite_weight(node, constants, model)) is not None
        ):
            _bypass_non_finite(node, weight, constants, node.args[0] in with_inf)
            continue
        keep_on_cpu(node)
        if flow := bodies.get(node):
            for inner in (inner for body in flow.bodies for inner in control_flow.all_calls(body)):
                keep_on_cpu(inner)
            flows.append(dataclasses.replace(flow, site=dataclasses.replace(flow.site, is_exact=True)))
            node.update_arg(0, flows[-1].key)
    programs.repair(program)
    return program, len(kept)


def _spread(makers: Iterable[Node], upstream: Collection[Node], stops: Collection[str]) -> set[Node]:
    """Return the nodes in ``upstream`` that ``makers`` reach without passing an operator in ``stops``."""

    def readers(node: Node) -> Iterable[Node]:
        return (user for user in node.users if user in upstream and short_name(user) not in stops)

    return reached(makers, readers)


def _can_create_non_finite(node: Node, constants: Constants) -> bool:
    """Tell whether the node's result can hold NaN or Inf even if all tensors that it reads are finite."""
    name, args = short_name(node), list[Any](node.args)
    if node.op == "placeholder":
        return node not in constants or not constants[node].isfinite().all()
    if name in _DIVISIONS:
        return not (args[1] if isinstance(args[1], int | float) else _is_positive(args[1], constants))
    if name in _NEED_POSITIVE:
        is_product = name == "pow" and isinstance(args[1], int | float) and args[1] in range(9)
        return not (is_product or _is_positive(args[0], constants))
    return name in _UNBOUNDED or has_infinite_argument(node) or node.target is control_flow.CALL


def _is_positive(x: Any, constants: Constants, or_zero: bool = False) -> bool:
    """Tell whether the graph proves ``x`` to be positive, as it does for a variance plus an epsilon."""
    if not is_tensor(x) or x in constants:
        lowest = constants[x].min() if is_tensor(x) else x if isinstance(x, int | float) else -1
        return bool(lowest > 0 or (or_zero and lowest == 0))
    name, args = short_name(x), list[Any](x.args)
    if name == "add" and not x.kwargs:
        return _is_positive(args[0], constants, True) and _is_positive(args[1], constants, or_zero)
    if name in ("clamp", "clamp_min"):
        return _is_positive(arguments(x)["min"], constants, or_zero)
    if name in ("mean", "sum", "sqrt", "to", "expand", "expand_as"):
        return _is_positive(args[0], constants, or_zero)
    return or_zero and (name in _NEVER_NEGATIVE or (name == "pow" and args[1] == 2))


def _finite_weight(layer: Node, constants: Constants, model: Any) -> torch.Tensor | None:
    """Return the layer's float weight if the weight and the bias are constant and finite, and None otherwise."""
    weight, bias = (arguments(layer)[name] for name in ("weight", "bias"))
    stored = weight.all_input_nodes if is_torchao_op(weight) else [weight]
    if not all(node in constants and constants[node].isfinite().all() for node in filter(None, [*stored, bias])):
        return None
    if weight in constants:
        return constants[weight]
    # Quantization has rounded small weights to zero, but their signs matter too.
    return model.get_submodule(next(reversed(module_globs.module_paths(layer)), "")).weight.detach().float()


def _bypass_non_finite(layer: Node, weight: torch.Tensor, constants: Constants, may_be_infinite: bool) -> None:
    """Give the layer only finite values, and put NaN and Inf back into the outputs that they would have reached."""
    x, readers, users = layer.all_input_nodes[0], {layer}, list(layer.users)
    while is_torchao_op(x):
        x = x.all_input_nodes[0]
        readers = set(filter(is_torchao_op, x.users))
    on_cpu = functools.partial(_trace_on_cpu, min(readers), constants)
    finite, is_missing = on_cpu(_split_non_finite, x)
    for reader in readers:
        reader.replace_input_with(x, finite)

    def through(name: str, values: Node, weights: torch.Tensor) -> Node:
        """Insert a float copy of the layer that has other weights and no bias."""
        stored = constants.add(name, weights, is_weight=False)
        mark(node := Builder(layer, prefer_float=True)(layer.target, values, stored, None, *layer.args[3:]), EXACT)
        return node

    is_grouped, axis = arguments(layer).get("groups", 1) > 1, int("transpose" in op_name(layer))
    counts = through("ones", is_missing, torch.ones_like(weight if is_grouped else weight.narrow(axis, 0, 1)))
    signs = through("signs", on_cpu(_signs_of_infinities, x), weight.sign()) if may_be_infinite else None
    result = _trace_on_cpu(layer.next, constants, _restore_non_finite, layer, counts, signs, origin=layer)
    for user in users:
        user.replace_input_with(layer, result)


def _trace_on_cpu(before: Node, constants: Constants, function: Any, *args: Any, origin: Node | None = None) -> Any:
    """Trace ``function`` into the graph before the node ``before``, and keep the new nodes on the CPU."""
    last = before.prev
    results = trace(Builder(before), constants, function, *args)
    while (last := last.next) is not before:
        keep_on_cpu(last)
        last.meta["nn_module_stack"] = (origin or before).meta.get("nn_module_stack", {})
    return results


def _split_non_finite(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return ``x`` with zeros in place of NaN and Inf, and a mask of those elements."""
    is_finite = x.abs() < math.inf
    return torch.where(is_finite, x, x.new_zeros(())), is_finite.logical_not().to(x.dtype)


def _signs_of_infinities(x: torch.Tensor) -> torch.Tensor:
    return (x == math.inf).to(x.dtype) - (x == -math.inf).to(x.dtype)


def _restore_non_finite(result: torch.Tensor, counts: torch.Tensor, signs: torch.Tensor | None) -> torch.Tensor:
    """Put NaN and Inf back into a layer's result. ``counts`` says how many non-finite terms each sum had.

    A sum is infinite if all those terms are infinities of the same sign, and NaN otherwise.
    """
    missing = result.new_full((), math.nan)
    if signs is not None:
        missing = torch.where(signs.abs() > counts - 0.5, signs * math.inf, missing)
    return torch.where(counts > 0.5, missing, result)
