"""A study of a model whose samples are sequences of calls, such as one that generates."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable

from etx.data.samples import Sample
from etx.data.sequences import CallSequence, Outputs
from etx.errors import boundary
from etx.job.group import Ensemble
from etx.job.selection import Selection
from etx.job.sequences import VERIFIED_SAMPLES, calls_of
from etx.program.artifact import ExportResult
from etx.runtime.child import Child
from etx.runtime.program import signatures_of
from etx.runtime.runners import runner_for
from etx.study.study import Accuracy, Study
from etx.verification.sequences.divergence import Differences

# A tool that limits the samples measures hundreds of graphs, and a step takes as long as a prompt.
_CALLS_IF_LIMITED = 3


class SequenceStudy(Study):
    @functools.cached_property
    def _sequences(self) -> list[CallSequence]:
        return Selection(self._plan.request, self._plan.context).sequences(self._method).for_search()

    @functools.cached_property
    def samples(self) -> list[Sample]:
        found = calls_of(self._method.name, self._method.group, self._sequences)
        return list(itertools.islice(found, VERIFIED_SAMPLES))

    @functools.cached_property
    def _expected_calls(self) -> list[list[Outputs]]:
        return [list(self._method.group.expected(sequence)) for sequence in self._sequences]

    def accuracy(self, in_float: Collection[str], count: int | None) -> Accuracy:
        starts = {name: functools.partial(graph.function, in_float) for name, graph in self._graphs.items()}
        group = self._method.group
        kept = Ensemble(group, starts)  # A model that generates starts anew at position 0.
        with boundary("The quantized graph fails in PyTorch", code="quantization-failed"):
            return self._over(lambda item: item.play(kept if group.generates else Ensemble(group, starts)), count)

    def accuracy_of(self, result: ExportResult) -> Accuracy:
        given = runner_for(result.manifest), result.buffer, signatures_of(result.manifest)
        with Child() as child:
            return self._over(lambda item: child.load_all(*given, bool(self._method.group.shared))(item), None)

    def _over(self, play: Callable[[CallSequence], Iterable[Outputs]], count: int | None) -> Accuracy:
        total = Differences()
        for sequence, expected in zip(self._sequences[:count], self._expected_calls, strict=False):
            played = sequence if count is None else sequence.head(_CALLS_IF_LIMITED)
            total.add(Differences.between(self._methods, played.calls, expected, play(played)))
        divergence = {} if total.kl is None else {"kl_divergence": total.kl}
        return {"sqnr_db": total.sqnr_db, "top1_agreement": total.logits.agreement, **divergence}
