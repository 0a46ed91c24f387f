"""What a plugin returns from the hooks of an export, to teach etx a new kind of model. None of it imports torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.fx import Node

    from etx.data.samples import Sample
    from etx.job.method import Method
    from etx.spec.context import Context
    from etx.spec.metrics import Kind
    from etx.verification.verify import Verification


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


class SampleSource:
    """Reads the samples of a program for which one sample is several calls, such as a recording in windows.

    etx still decides which samples calibrate, which are held out and which verify. They belong to the whole program.
    """

    #: Whether the export may use the very parameters of a model that etx has loaded, in the place of a copy.
    borrows_weights = False

    def read(
        self, role: str, given: Any, method: Method, context: Context, scored_as: Kind | None, for_passes: bool
    ) -> Iterator[Any]:
        """Yield each sample of ``given``, a path or an iterable. ``role``, such as ``calibration``, is for messages."""
        return iter(given)

    def calls(self, method: Method, sample: Any) -> Iterable[Any]:
        """Yield the inputs of each call of ``method`` in one sample, each in the form of an example."""
        raise NotImplementedError


class ProbeSource:
    """Adds made-up inputs to the verification of one method. Give each in the form of an example."""

    def add(self, sample: Sample, is_probe: bool) -> None:
        """Take note of each sample or probe that the program has been compared on."""

    def realistic(self, first: Sample) -> Iterable[Any]:
        """Return inputs that real use may bring. The program must keep its floors on those that the model takes."""
        return ()

    def unusual(self, first: Sample) -> Iterable[Any]:
        """Return inputs that are only checked for faults, so that a quantized program may saturate on them."""
        return ()

    def report(self) -> Mapping[str, Sequence[Any]]:
        """Return lists for the manifest's ``coverage``, or raise ``UnavailableError`` if too little was covered."""
        return {}


class Scorer:
    """Measures one method on the samples that verify it."""

    def add(self, sample: Sample, expected: Sequence[Tensor], actual: Sequence[Tensor]) -> None:
        """Take the model's and the program's outputs for ``sample.tensors``. ``sample.targets`` has its labels."""
        raise NotImplementedError

    def report(self, data: str) -> Mapping[str, Any]:
        """Return keys for the manifest's ``verification``, or raise to fail it. ``data`` names the samples."""
        raise NotImplementedError


@dataclass(frozen=True)
class Verifier:
    """A check of a whole program. ``verify(verification)`` returns keys for the manifest's ``verification``, or raises.

    With ``replaces_comparison``, etx does not compare each method with the model itself. The keys must then include
    the number of ``samples`` that were checked.
    """

    verify: Callable[[Verification], Mapping[str, Any] | None]
    _: KW_ONLY
    replaces_comparison: bool = False
