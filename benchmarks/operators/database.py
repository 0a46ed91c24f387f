"""Which entries of PyTorch's operator database are tried, and on which of their samples. No rule looks at an export."""

import contextlib
import fnmatch
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

# The database seeds each call of a random operator, which no model does.
common_methods_invocations.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)

DTYPES = {"float32": torch.float32, "int64": torch.int64, "bool": torch.bool}
OPERATORS = {entry.full_name: entry for entry in op_db}
SAMPLES, _MOST_ELEMENTS = 5, 20_000
# What no inference model uses, as globs of the entries' names.
LEFT_OUT = {
    "sparse tensors": "sparse.* to_sparse",
    "matrix factorizations, and what is computed from them": "*cholesky* geqrf ormqr lu lu_* linalg.lu* *svd* "
    "pca_lowrank *pinv* *solve* *logdet linalg.det linalg.cond linalg.eig* linalg.householder_product linalg.ldl_* "
    "linalg.lstsq* linalg.qr linalg.polar linalg.inv* linalg.tensorinv linalg.matrix_rank* linalg.matrix_sqrth "
    "matrix_exp norm.nuc",
    "losses": "*_loss *cross_entropy* *.kl_div",
    "gradients, and random layers for training": "*_backward* *.grad *dropout* *.rrelu *.fractional_max_pool* "
    "_native_batch_norm_legit _batch_norm_with_update",
    "PyTorch's internals, and what runs only on a GPU": "_[a-z]* torch.* jiterator_* *.triton_optimized "
    "*.without_cudnn hash_tensor",
    "memory that is not initialized": "empty* new_empty* resize_*",
    "the special functions of mathematical physics": "special.*bessel* special.*polynomial* special.airy_ai "
    "special.zeta *polygamma* igamma*",
    "functions of shapes alone": "broadcast_shapes",
}
RANDOM = {"bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "uniform", "randint_like"}
RANDOM |= {"normal", "normal.in_place", "normal.number_mean", "rand_like", "randint", "randn", "randn_like"}


@dataclass(frozen=True)
class Sample:
    """One call. ``leaves`` are its flat arguments. ``data`` numbers the tensors that hold values, and not indices."""

    leaves: list[Any]
    nesting: Any
    data: list[int]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def call(self, name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Call the operator with other tensors. A result that is a Python number becomes a tensor."""
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.nesting)
        results = pytree.tree_leaves(OPERATORS[name](*args, **kwargs))
        return [item if isinstance(item, torch.Tensor) else torch.tensor(item) for item in results if item is not None]


class Calls(torch.nn.Module):
    """A model that takes the tensors of several samples, and returns all their results."""

    def __init__(self, name: str, samples: list[Sample]) -> None:
        super().__init__()
        self.name, self.samples = name, samples

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        each = [sample.call(self.name, [next(given) for _ in sample.tensors]) for sample in self.samples]
        return tuple(result for results in each for result in results)


def reason_left_out(name: str) -> str | None:
    matches = (reason for reason, globs in LEFT_OUT.items() if any(fnmatch.fnmatch(name, g) for g in globs.split()))
    return next(matches, None)


def cases() -> list[tuple[str, str]]:
    """Return each operator that is tried, with each type that PyTorch has a CPU kernel for."""
    names = sorted(name for name in OPERATORS if not reason_left_out(name))
    return [(name, key) for name in names for key, dtype in DTYPES.items() if dtype in OPERATORS[name].dtypes]


def samples(name: str, dtype: str, seed: int) -> list[Sample]:
    """Draw a few of the operator's samples."""
    torch.manual_seed(seed)
    found = list(_all_samples(name, DTYPES[dtype]))
    random.Random(f"{name} {seed}").shuffle(found)
    return [sample for sample, _ in zip((s for s in found if _is_tried(name, s)), range(SAMPLES), strict=False)]


def _all_samples(name: str, dtype: torch.dtype) -> Iterator[Sample]:
    def flat(dtype: torch.dtype) -> list[tuple[list[Any], Any]]:
        drawn = OPERATORS[name].sample_inputs("cpu", dtype, set_seed=False)
        return [pytree.tree_flatten(((item.input, *item.args), item.kwargs)) for item in drawn]

    # Indices and masks are the tensors that keep their type when the samples are made for floats.
    in_float = flat(torch.float32) if torch.float32 in OPERATORS[name].dtypes else []
    fixed = {n for leaves, _ in in_float for n, x in enumerate(filter(torch.is_tensor, leaves)) if x.dtype == dtype}
    for leaves, nesting in flat(dtype):
        if any(torch.is_tensor(leaf) and leaf.layout != torch.strided for leaf in leaves):
            continue
        leaves = [_as_input(leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        tensors = enumerate(filter(torch.is_tensor, leaves))
        data = [n for n, x in tensors if x.dtype == dtype and (x.is_floating_point() or n not in fixed)]
        yield Sample(leaves, nesting, data)


def _as_input(x: torch.Tensor) -> torch.Tensor:
    """Return a dense copy with tame values."""
    x = torch.empty(x.shape, dtype=x.dtype).copy_(x.detach())
    return x.nan_to_num(0.5, 2, -2) if x.is_floating_point() else x


def _is_tried(name: str, sample: Sample) -> bool:
    """A sample must be small, have no empty tensor, and run in PyTorch. The rules for operators hold for it too."""
    is_left_out = False

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal is_left_out
            reached = func.overloadpacket.__name__
            is_left_out |= reached in ("_linalg_svd", "linalg_inv_ex")  # As for a spectral norm.
            # These are for training: attention's dropout, and updates of statistics or of a table.
            is_left_out |= reached == "bernoulli_" and name not in RANDOM
            is_left_out |= reached == "embedding_renorm_"
            is_left_out |= reached == "native_batch_norm" and args[5] and args[3] is not None
            return func(*args, **(kwargs or {}))

    with contextlib.suppress(Exception):
        with Recording():
            results = sample.call(name, [x.clone() for x in sample.tensors])
        has_size = all(0 < x.numel() <= _MOST_ELEMENTS for x in (*sample.tensors, *results))
        return bool(results) and has_size and not is_left_out
    return False
