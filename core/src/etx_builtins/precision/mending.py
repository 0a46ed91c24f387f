"""Mend a quantized program that missed a default floor, by keeping the few layers that caused it more precise."""

from __future__ import annotations

import contextlib
import copy
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from etx.data.samples import Sample
from etx.errors import EtxError, VerificationError, boundary
from etx.graph import programs
from etx.job.method import DYNAMIC, FLOAT, Method
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.selection import Selection
from etx.pipeline import run as pipeline
from etx.program.artifact import ExportResult
from etx.spec.context import Context
from etx.steps.quantize import pt2e
from etx.steps.quantize.keep_float import needs_a_range, reads_integers
from etx_builtins.precision import observers, widening
from etx_builtins.precision.margins import FloorMargins
from etx_builtins.precision.rounding import PartlyRoundedGraph
from etx_builtins.precision.widening import WIDE

# The search stops this far above the floors. It rejects a choice whose total gain is less than the second value.
_GOAL_DB, _LEAST_GAIN_DB = 10.0, 3.0
# Of two choices, the one with fewer layers is preferred unless it is worse by more than this.
_AS_GOOD_DB = 1.5
# At most this fraction of the layers and of their weights may be in float, since more would amount to another recipe. A
# small model may always have the given numbers of layers and weights in float.
_FLOAT_SHARE, _FEWEST_LAYERS, _FEWEST_WEIGHTS = 0.25, 2, 20_000
_RANKED_ON, _CALLS = 2, 8


def lower_and_mend(
    methods: list[Method], finish: Callable[[], ExportResult], plan: Plan, recorder: Recorder
) -> ExportResult:
    """Call ``finish``, which lowers and verifies ``methods``. If one misses a default floor, mend it and try again.

    Each method is mended at most once. If that does not help, the first error is raised, because its remedy applies to
    the export as the user requested it.
    """
    context, first = plan.context, None
    unquantized = {method.name: method.unquantized for method in methods if method.unquantized}
    before_lowering = {name: copy.copy(getattr(context, name)) for name in ("state", "warnings", "notes", "fallback")}
    while True:
        try:
            if first:
                methods[:] = map(_restart, unquantized.values())
                pipeline.quantize_all(methods, plan, recorder, is_rewritten=True)
            return finish()
        except EtxError as error:
            first, missed = first or error, error._missed if isinstance(error, VerificationError) else None
        # If a search has held samples out to validate its result, the export must not be fitted to them.
        if not missed or plan.request.hold_out or unquantized[missed[0]].precise:
            raise first
        for name, value in before_lowering.items():
            setattr(context, name, copy.copy(value))
        mended = None
        with contextlib.suppress(EtxError):
            mended = _mended(_restart(unquantized[missed[0]]), missed[1], plan, recorder)
        if mended is None:
            raise first
        unquantized[mended.name], before_lowering["notes"] = mended, list(context.notes)


def _restart(method: Method) -> Method:
    """Return the method with a fresh copy of its last recorded graph, since later steps have edited its own."""
    return replace(method, program=programs.copied(method.stages[-1].program))


def _mended(method: Method, samples: Sequence[Sample], plan: Plan, recorder: Recorder) -> Method | None:
    """Return the unquantized ``method`` with some layers marked as more precise.

    The result is None if its loss on ``samples`` cannot be blamed on a few layers.
    """
    recipe = plan.recipe.quantization_recipe
    if not recipe or not recipe.quantizers or recipe.is_qat or recipe.ao_quantization_configs:
        return None
    recorder.progress("Looking for the layers that lose most")
    context = Context(recipe=plan.context.recipe, keep_float=plan.context.keep_float)
    selection, aside = Selection(plan.request, context), replace(plan, context=context)
    with boundary("The quantized graph could not be simulated", code="quantization-failed"):
        graph = PartlyRoundedGraph(
            pt2e.observe(method, aside, selection, recorder)[1], method, widening.is_offered(plan)
        )
        if graph.fewest_steps < 2**7:  # Below 8 bits, the recipe's own budget decides which layers get more.
            return None
        offered = pt2e.prepare(method, aside, list, {layer.name: DYNAMIC for layer in graph.layers})
        dynamic = {node.name for node in offered.graph.nodes if reads_integers(node)}
        search = _Search(graph, method, samples or selection.for_search(method)[:_CALLS], plan)
        milder = {layer: DYNAMIC for layer in graph.layers if layer.name in dynamic and needs_a_range(layer)}
        chosen = search.choose(milder | dict.fromkeys(widening.widen(graph.layers, plan), WIDE))
        takes_all = all(layer in chosen for layer in graph.layers if graph.weights_of(layer))
        # Changing every layer would amount to another recipe. If the samples are clipped, the model needs better
        # calibration samples instead.
        if not chosen or (takes_all and graph.clips(samples)):
            return None
    for how, words in ((FLOAT, "left in float"), (DYNAMIC, "quantized as the program runs"), (WIDE, "given more bits")):
        if names := observers.describe_modules(layer for layer in graph.layers if chosen.get(layer) == how):
            plan.context.note(f"To keep the accuracy, these are {words}: {names}.")
    return replace(method, precise={layer.name: how for layer, how in chosen.items()})


class _Search:
    """A search for the fewest layers that must be more precise."""

    def __init__(self, graph: PartlyRoundedGraph, method: Method, samples: Sequence[Sample], plan: Plan) -> None:
        self._graph, self._samples, self._in_float = graph, samples, dict.fromkeys(graph.layers, FLOAT)
        self._margins = FloorMargins(method, samples, graph.outputs(samples, self._in_float), plan.floors)
        self._every = range(len(samples))
        first = self._margins.of(self._every, graph.outputs(samples, {}))
        self._start = min(first)
        worst = sorted(self._every, key=first.__getitem__)[:_RANKED_ON]
        self._worst = range(max(worst) + 1) if method.state else worst

    def choose(self, milder: Mapping[Node, str]) -> dict[Node, str]:
        """Choose layers, the most harmful first, until the goal is met or no more may be in float.

        ``milder`` says for some layers how the backend can make them more precise without float.
        """
        goal = max(_GOAL_DB, self._start + 2 * _LEAST_GAIN_DB)
        chosen, tried = dict[Node, str](), [(self._start, dict[Node, str]())]
        for layer, alone in self._worst_first():
            if alone > goal + 10 * math.log10(len(self._graph.layers)):
                break  # Even all remaining layers together do no harm.
            if_milder = self._margin_if_only_rounding({layer: milder[layer]}) if layer in milder else -math.inf
            if if_milder < goal + _LEAST_GAIN_DB and self._is_affordable(chosen | {layer: FLOAT}):
                chosen[layer] = FLOAT
            elif if_milder > alone:
                chosen[layer] = milder[layer]
            elif alone < 0:
                return {}  # This layer alone would miss the floor.
            if len(chosen) > len(tried[-1][1]) * 1.25:
                tried.append((self._margin(chosen, self._every), dict(chosen)))
                if tried[-1][0] >= goal:
                    return chosen
        tried.append((self._margin(chosen, self._every), chosen))
        best = max(margin for margin, _ in tried)
        if best < min(self._start + _LEAST_GAIN_DB, max(self._start + _AS_GOOD_DB, 0)):
            return {}
        return next(choice for margin, choice in tried if margin >= best - _AS_GOOD_DB * (margin > _LEAST_GAIN_DB))

    def _worst_first(self) -> Iterator[tuple[Node, float]]:
        """Yield the layers, the most harmful first, each with the margin that remains if only it is rounded.

        Bisection finds the first few without trying every layer.
        """
        order = itertools.count()
        waiting = [(self._start, next(order), self._graph.layers)]
        while waiting:
            margin, _, layers = heapq.heappop(waiting)
            if len(layers) == 1:
                yield layers[0], margin
                continue
            for half in (layers[: len(layers) // 2], layers[len(layers) // 2 :]):
                heapq.heappush(waiting, (self._margin_if_only_rounding(dict.fromkeys(half, "")), next(order), half))

    def _margin_if_only_rounding(self, rounded: Mapping[Node, str]) -> float:
        """Return the margin on the worst samples when only the layers in ``rounded`` are quantized."""
        return self._margin(self._in_float | dict(rounded), self._worst)

    def _margin(self, precise: Mapping[Node, str], numbers: Sequence[int]) -> float:
        return min(self._margins.of(numbers, self._graph.outputs([self._samples[n] for n in numbers], precise)))

    def _is_affordable(self, chosen: Mapping[Node, str]) -> bool:
        every = list(filter(None, map(self._graph.weights_of, self._graph.layers)))
        floats = list(filter(None, (self._graph.weights_of(layer) for layer, how in chosen.items() if how == FLOAT)))
        most_layers = min(max(_FLOAT_SHARE * len(every), _FEWEST_LAYERS), max(len(every) - 1, 0))
        return len(floats) <= most_layers and sum(floats) <= max(_FLOAT_SHARE * sum(every), _FEWEST_WEIGHTS)
