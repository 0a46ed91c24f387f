"""Study a model whose samples are sequences of calls, such as a model that generates."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable

from etx.data.sequences import CallSequence, Outputs
from etx.errors import boundary
from etx.job.selection import Selection
from etx.program.artifact import ExportResult
from etx.runtime.child import Child
from etx.runtime.program import signatures_of
from etx.runtime.runners import runner_for
from etx_builtins.drafts.study import Accuracy, Study
from etx_builtins.generation import generates
from etx_builtins.generation.divergence import Differences
from etx_builtins.generation.eager_methods import EagerMethods, expected_outputs

# With a limit on the samples, only this many calls of each are made. A tool that sets one measures hundreds of graphs,
# and a single step takes as long as a prompt.
_CALLS_IF_LIMITED = 3


class SequenceStudy(Study):
    """A study that measures accuracy on sequences of calls."""

    @functools.cached_property
    def _sequences(self) -> list[CallSequence]:
        return Selection(self._plan.request, self._plan.context).whole_for_search(self._method)

    @functools.cached_property
    def _expected_calls(self) -> list[list[Outputs]]:
        return [list(expected_outputs(self._method.group, sequence)) for sequence in self._sequences]

    def accuracy(self, in_float: Collection[str], count: int | None) -> Accuracy:
        starts = {name: functools.partial(graph.function, in_float) for name, graph in self._graphs.items()}
        group = self._method.group
        kept = EagerMethods(group, starts)  # A generating model restarts at position 0, so it needs no reset.
        with boundary("The quantized graph fails in PyTorch", code="quantization-failed"):
            return self._measure(
                lambda item: item.play(kept if generates(self._method) else EagerMethods(group, starts)), count
            )

    def accuracy_of(self, result: ExportResult) -> Accuracy:
        given = runner_for(result.manifest), result.buffer, signatures_of(result.manifest)
        with Child() as child:
            return self._measure(lambda item: child.load_all(*given, bool(self._method.group.shared))(item), None)

    def _measure(self, play: Callable[[CallSequence], Iterable[Outputs]], count: int | None) -> Accuracy:
        """Return the accuracy of ``play`` on the first ``count`` sequences, or on all if ``count`` is None."""
        total = Differences()
        for sequence, expected in zip(self._sequences[:count], self._expected_calls, strict=False):
            played = sequence if count is None else sequence.head(_CALLS_IF_LIMITED)
            total.add(Differences.between(self._methods, played.calls, expected, play(played)))
        divergence = {} if total.kl is None else {"kl_divergence": total.kl}
        return {"sqnr_db": total.sqnr_db, "top1_agreement": total.logits.agreement, **divergence}
