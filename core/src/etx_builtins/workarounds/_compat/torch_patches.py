"""This module holds the patches of torch and torchao that make tracing faster, or let it take any size."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from etx._compat.patching import Function, patch
from etx._compat.torch_compat import SCAN, depends_on_values, is_plain_fake, map_tensors, size_range, sizes_of


@contextlib.contextmanager
def listing_operators_once() -> Iterator[None]:
    """Have ``run_decompositions`` read all operators once for each list of them, and not once for each namespace.

    That saves a third of a small export. Nothing is kept between lists, since a backend may define an operator later.
    """
    from torch._export import utils
    from torch.export import decomp_utils, exported_program

    def collect(original: Function) -> set[Any]:
        utils._materialize_cpp_cia_ops()
        with patch(utils, "_materialize_cpp_cia_ops", lambda _: None):
            return original()

    name = "_collect_all_valid_cia_ops"
    with patch(decomp_utils, name, collect), patch(exported_program, name, collect):
        yield


@contextlib.contextmanager
def tracing_any_size() -> Iterator[None]:
    """Correct the results that tracing gives for some operators when a size depends on a tensor's values.

    ``slice_copy`` must know on which side of the size its ends lie. ``slice`` need not, so it supplies the shape.
    ``select_copy`` must know that its index is in range, which on one side of a branch only that side knows.
    ``masked_select`` gives no bound if its tensor is tiny, and too low a bound if its mask is the larger.
    ``unique_consecutive`` gives a wrong shape for a negative dimension.
    Tracing says that ``nonzero`` gives a transposed tensor, but the runtime's kernel gives a contiguous one.
    """
    from torch._subclasses.fake_impls import op_implementations_dict as rules

    aten, before = torch.ops.aten, dict(rules)

    def contiguous(original: Function, mode: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(mode, *args, **kwargs)
        with mode:
            return result.new_empty(result.shape)

    def slice_copy(original: Function, mode: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(depends_on_values, (*args, *kwargs.values()))):
            count = len(pending := mode.shape_env.pending_fresh_unbacked_symbols)
            result = contiguous(before[aten.slice.Tensor], mode, aten.slice.Tensor, *args, **kwargs)
            # A copy has no offset, for which the slice may have made a symbol.
            pending[count:] = [symbol for symbol in pending[count:] if symbol in free_unbacked_symbols(result)]
            return result
        return original(mode, operator, *args, **kwargs)

    def select_copy(original: Function, mode: Any, operator: Any, x: Any, dim: int, index: Any) -> Any:
        if not (depends_on_values(x) or depends_on_values(index)):
            return original(mode, operator, x, dim, index)
        with mode:
            return x.new_empty([size for axis, size in enumerate(x.shape) if axis != dim % x.dim()])

    def masked_select(original: Function, mode: Any, operator: Any, x: Any, mask: Any) -> Any:
        with mode:
            x = x.expand(torch.broadcast_shapes(x.shape, mask.shape))
        result = original(mode, operator, x, mask)
        if (most := size_range(x.numel())[1]) is not None:
            torch._check(result.shape[0] <= most)
        return result

    def unique_consecutive(original: Function, mode: Any, operator: Any, x: Any, *settings: Any) -> Any:
        dims = [dim if dim is None else dim % max(x.dim(), 1) for dim in settings[2:]]
        return original(mode, operator, x, *settings[:2], *dims)

    try:
        with (
            patch(rules, aten.unique_consecutive.default, unique_consecutive),
            patch(rules, aten.masked_select.default, masked_select),
            patch(rules, aten.select_copy.int, select_copy, default=lambda *args, **kwargs: NotImplemented),
            patch(rules, aten.slice_copy.Tensor, slice_copy, default=lambda *args, **kwargs: NotImplemented),
            patch(rules, aten.nonzero.default, contiguous),
        ):
            yield
    finally:
        # ``run_decompositions`` deletes torch's own rules for composite operators, which the next tracing needs.
        rules.update(before | rules)


def forgetting_sizes_inside_loops() -> contextlib.AbstractContextManager[None]:
    """Let a loop's body have sizes that depend on values. Tracing would look for them among the loop's results."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    def scan(original: Function, mode: Any, *args: Any, **kwargs: Any) -> Any:
        with mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext():
            return original(mode, *args, **kwargs)

    return patch(SCAN.python_key_table, FakeTensorMode, scan)


def choosing_convolutions_without_guards() -> contextlib.AbstractContextManager[None]:
    """Keep eager's choice of a convolution's kernel from narrowing a dynamic size, for which memory is then planned."""

    def choose(original: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        environment = x.fake_mode.shape_env if is_plain_fake(x) else None
        with environment.suppress_guards() if environment else contextlib.nullcontext():
            return original(x, *args, **kwargs)

    return patch(torch._C, "_select_conv_backend", choose)


@contextlib.contextmanager
def remembering_affine_shapes() -> Iterator[None]:
    """Remember the shapes that torchao's operators give. To find one, tracing runs a dozen other operators."""
    from torch._inductor.decomposition import decompositions
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    known: dict[Any, Any] = {}

    def call(body: Function, *args: Any, **kwargs: Any) -> Any:
        if not is_plain_fake(args[0]) or get_proxy_mode() or depends_on_values(args[0]):
            return body(*args, **kwargs)
        key = body, args[0].fake_mode, repr((list(map(sizes_of, args)), kwargs))
        if key not in known:
            known[key] = body(*args, **kwargs)
        return map_tensors(lambda x: args[0].new_empty_strided(x.shape, x.stride(), dtype=x.dtype), known[key])

    names = ("choose_qparams_affine", "quantize_affine", "dequantize_affine")
    bodies = {name: decompositions[getattr(torch.ops.torchao, name).default] for name in names}
    with contextlib.ExitStack() as stack, torch.library._scoped_library("torchao", "IMPL") as library:
        for name in names:
            # The dispatcher has one table for all threads, so the kernel that it gets is the patch's switch.
            stack.enter_context(patch(bodies, name, call))
            library.impl(name, bodies[name], "CompositeImplicitAutograd", allow_override=True)
        yield
