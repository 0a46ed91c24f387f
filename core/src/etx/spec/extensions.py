"""What a plugin returns from the hooks of an export, to teach etx a new kind of model. None of it imports torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.fx import Node


@dataclass(frozen=True)
class CaptureRewrite:
    """Replaces some operators as soon as a model is captured, under every recipe and inside control flow too.

    ``operators`` are overloads such as ``aten.linalg_eigh.default``, or their names. ``where(node)`` narrows them.
    ``rewrite(call)`` returns the nodes that take the place of ``call.node``, or None to leave it. Usually that is
    ``call.trace(function, *call.node.args)``, which inserts the operators that a plain PyTorch function calls.
    """

    operators: Sequence[Any]
    rewrite: Callable[[Any], Any]
    _: KW_ONLY
    where: Callable[[Node], object] | None = None


@dataclass(frozen=True)
class PairedOutputs:
    """The model's and the program's outputs, cut down to the rows that correspond, with a count of the rows.

    A row is ``wrong`` if it has no partner, and ``tied`` if a near tie explains why it has none.
    """

    expected: Sequence[Tensor]
    actual: Sequence[Tensor]
    _: KW_ONLY
    paired: int = 0
    wrong: int = 0
    tied: int = 0


class OutputAligner:
    """Undoes the differences between two results that are both right, such as an arbitrary sign or order.

    Verification aligns the program's outputs with the model's, and then compares their values as it always does.
    ``is_exact`` tells whether the program computes in float32 throughout.
    """

    #: For outputs whose number of rows may differ from the model's: each one's number, with its axis of rows.
    row_axes: Mapping[int, int] = {}
    #: What messages call those rows.
    row_name = "rows"

    def align(self, expected: Sequence[Tensor], actual: Sequence[Tensor], is_exact: bool) -> Sequence[Tensor]:
        """Return all of the ``actual`` outputs, arranged as the ``expected`` ones are."""
        raise NotImplementedError

    def pair(self, expected: Sequence[Tensor], actual: Sequence[Tensor], is_exact: bool) -> PairedOutputs:
        """Override this if you set ``row_axes``. The counts are reported for the first output in it."""
        return PairedOutputs(expected, self.align(expected, actual, is_exact))
