"""Run sequences of calls on a program and on its float model, and hold the differences to their budgets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from etx.data.samples import Sample
from etx.data.sequences import BoundCall, CallSequence, Outputs
from etx.errors import RunError, VerificationError
from etx.graph import programs
from etx.job.method import Method
from etx.job.recorder import Recorder
from etx.job.request import Floors
from etx.runtime.child import Player
from etx.spec.context import Context
from etx.steps.environment import release_memory
from etx.verification import blame, float_graph, probes
from etx.verification.floors import FLOAT_FLOOR_DB, HALF_FLOOR_DB, default_floor, floor_for_probes
from etx.verification.measure import is_exact
from etx_builtins.generation import generates, guesses
from etx_builtins.generation.divergence import Differences
from etx_builtins.generation.eager_methods import expected_outputs
from etx_builtins.generation.faults import Trial, is_within

# Both are in nats per token.
DEFAULT_MAX_KL, _WARNING_KL = 0.25, 0.1
# Nearly uniform logits have a low divergence however wrong they are, so their SQNR has a floor too.
LOGITS_FLOOR_DB = 3.0
# A quantized graph is slow in PyTorch, so only this many calls are tried at first.
_FIRST_CALLS = 5
# A model counts as large above this many multiplications in one call, at the sizes that were traced.
_LARGE_PRODUCTS = 1e7

# A function that loads the program again, as ``Program.reset`` does.
Load = Callable[[], Player]


@dataclass(frozen=True)
class SequenceResults:
    """The results of verifying sequences.

    ``total`` covers the samples, and not the probes. ``repeated`` is the number of calls that were made again after a
    reset.
    """

    total: Differences
    samples: int
    probes: int
    repeated: int
    # The SQNR of the graph before quantization, in its worst call.
    float_sqnr_db: float | None


def floor_of(methods: Sequence[Method], floors: Floors) -> float:
    """Return the SQNR floor for sequences: the user's, or else the default for these methods."""
    if floors.min_sqnr is not None:
        return floors.min_sqnr
    usual = min(default_floor(method, floors) for method in methods)
    return min(usual, LOGITS_FLOOR_DB) if generates(methods[0]) and _is_quantized(methods) else usual


def sequences_from_examples(methods: Sequence[Method]) -> list[CallSequence]:
    """Return one sequence that calls every method after every other, each time on a variation of its example."""
    order = [method for pair in itertools.permutations(methods, 2) for method in pair][:64]
    calls = []
    for number, method in enumerate(order, 1):
        inputs = probes.later_calls(probes.varied(Sample("the example", method.example)), number)[-1].tensors
        calls.append(BoundCall(f"call {number - 1} of the examples in turn", method.name, inputs))
    return [CallSequence("the examples in turn", calls)]


def check_sequences(
    methods: Sequence[Method],
    load: Load,
    samples: Iterable[CallSequence],
    further: Iterable[CallSequence],
    floors: Floors,
    recorder: Recorder,
) -> SequenceResults:
    """Run the samples and the ``further`` probes, raise an error on a fault, and return the results.

    The program is loaded again for each sequence, unless it generates. A generating program restarts at position 0, and
    its real runners do not load it again either.
    """
    group, checker = methods[0].group, _Checker(methods, floors)
    total, count, extra, player = Differences(), 0, 0, load()
    is_large = sum(programs.products(method.first_graph) for method in methods) > _LARGE_PRODUCTS
    first: tuple[CallSequence, list[Outputs]] | None = None
    labelled = itertools.chain(((item, True) for item in samples), ((item, False) for item in further))
    for sequence, is_sample in labelled:
        recorder.progress(f"Verifying, {sequence.label}")
        player = load() if first and not generates(methods[0]) else player
        actual = _play(player, sequence)
        first = first or (sequence, actual)
        # To save time, a large model's float graph runs only on one sample and on the probes. The probes reach the
        # positions that no sample does.
        float_calls = len(sequence.calls)
        if is_large and is_sample and count:
            float_calls = 0
        elif is_large and is_sample and group.model.probes:
            float_calls = _FIRST_CALLS
        found = checker.check(sequence, actual, float_calls)
        if is_sample:
            total.add(found)
        count, extra = count + is_sample, extra + (not is_sample)
    assert first is not None
    if generates(methods[0]) and guesses.takes_guesses(methods[0]):
        if cause := guesses.find_fault(methods, player, first[0], total):
            raise _failure("guessed tokens get other logits than the same tokens one at a time", cause)
    recorder.progress("Verifying after a reset")
    release_memory(methods[0].program)
    if checker.trial(first[0], first[1]).differences(_play(load(), first[0])).worst[0] < FLOAT_FLOOR_DB:
        raise _failure(f"{first[0].label} gives other results after a reset", blame.lowering_error())
    return SequenceResults(total, count, extra, len(first[0].calls), checker.float_sqnr_db)


def _play(player: Player, sequence: CallSequence) -> list[Outputs]:
    try:
        return player(sequence)
    except RunError as error:
        raise _failure(error.cause.rstrip("."), VerificationError("", error.remedy, code=error.code)) from error


class _Checker:
    """A search for faults in the program's outputs.

    A quantized program is compared with its simulation on the first sequence, and on any later one that is less
    accurate.
    """

    def __init__(self, methods: Sequence[Method], floors: Floors) -> None:
        self._methods = methods
        usual = HALF_FLOOR_DB if any(method.is_half for method in methods) else FLOAT_FLOOR_DB
        if not _is_quantized(methods):
            usual = min(floor_for_probes(method, floors) for method in methods)
        self._explained: Differences | None = None
        floats = [float_graph.in_float(method) for method in methods]
        is_needed = not all(is_exact(method, floors) for method in methods) and all(floats)
        self._floats = [method for method in floats if method and is_needed]
        self._floor_in_float = min(
            (
                floor_for_probes(twin, float_graph.floors_in_float(floor_of(methods, Floors()), floors))
                for twin in self._floats
            ),
            default=FLOAT_FLOOR_DB,
        )
        self._float_floor = min(usual, self._floor_in_float)
        self.float_sqnr_db: float | None = None

    def trial(self, sequence: CallSequence, expected: Sequence[Outputs]) -> Trial:
        return Trial(self._methods, sequence, expected, self._float_floor)

    def check(self, sequence: CallSequence, actual: Sequence[Outputs], float_calls: int) -> Differences:
        """Check the program's outputs, and return their errors.

        The float graph makes only the first ``float_calls``.
        """
        expected = list(expected_outputs(self._methods[0].group, sequence))
        if self._floats and (head := sequence.head(float_calls)).calls:
            self._check_float_graph(Trial(self._floats, head, expected, self._floor_in_float))
        return self._check_program(sequence, expected, actual)

    def _check_float_graph(self, trial: Trial) -> None:
        """Check the last graph before quantization, or the captured graph if PyTorch cannot run that one.

        A pass may introduce operators that PyTorch cannot run.
        """
        first = self._floats[0].stages[0]
        choices = ({method.name: method.stages[place] for method in self._floats} for place in (-1, 0))
        if (found := next(filter(None, map(trial.simulate, choices)), None)) is None:
            raise _failure(f"the captured graph fails on {trial.sequence.label}", blame.stage_error(first))
        sqnr, where = found.worst
        self.float_sqnr_db = min(sqnr, self.float_sqnr_db or sqnr)
        if sqnr < trial.float_floor:
            problem = f"before quantization, {where} has an SQNR of {sqnr:.1f} dB (floor {trial.float_floor:g} dB)"
            raise _failure(problem, trial.find_fault(found) or blame.stage_error(first))

    def _check_program(
        self, sequence: CallSequence, expected: Sequence[Outputs], actual: Sequence[Outputs]
    ) -> Differences:
        whole = self.trial(sequence, expected)
        found, is_saved = whole.differences(actual), self._methods[0].is_saved
        if not _is_quantized(self._methods):
            if found.worst[0] < self._float_floor:
                problem = f"{found.worst[1]} has an SQNR of {found.worst[0]:.1f} dB (floor {self._float_floor:g} dB)"
                raise _failure(
                    problem,
                    blame.saved_program_error() if is_saved else whole.find_fault(found) or blame.lowering_error(),
                )
        elif not is_saved and (self._explained is None or not is_within(found, self._explained)):
            quick = whole if self._explained else self.trial(sequence.head(_FIRST_CALLS), expected)
            if not quick.looks_right(quick.differences(actual)) and (cause := whole.find_fault(found)):
                problem = f"{sequence.label} has an SQNR of {found.sqnr_db:.1f} dB, less than quantization explains"
                raise _failure(problem, cause)
            is_new = self._explained is None
            self._explained = quick.differences(actual)
            if is_new and not is_within(found, self._explained):
                return self._check_program(sequence, expected, actual)
        return found


def check_budgets(
    checked: SequenceResults, methods: Sequence[Method], data: str, floors: Floors, context: Context
) -> None:
    """Raise an error if the KL divergence, the top-1 agreement or the SQNR misses its budget."""
    total, floor = checked.total, floor_of(methods, floors)
    kl, agreement = total.kl, total.logits.agreement
    most = DEFAULT_MAX_KL if floors.max_kl is None else floors.max_kl
    where = f"on {checked.samples} {data} sequence{'s' * (checked.samples > 1)}"
    if generates(methods[0]) and kl is None:
        raise VerificationError(
            f"No sample calls {methods[0].group.model.logits_method}.", "Give one that does.", code="cannot-verify"
        )
    problem = None
    if kl is not None and kl > most:
        problem = f"the KL divergence is {kl:.3g} nats a token (budget {most:g})"
    elif agreement is not None and agreement < (floors.min_agreement or 0):
        problem = f"the top-1 agreement is {agreement:.1%} (floor {floors.min_agreement:.1%})"
    elif total.sqnr_db < floor and (floors.min_sqnr is not None or floors.max_kl is None):
        problem = f"the SQNR is {total.sqnr_db:.1f} dB (floor {floor:g} dB)"
    if problem:
        cause = blame.quantization_error() if _is_quantized(methods) else VerificationError("", "Loosen the budget.")
        if kl is not None and kl > most:
            enough = math.ceil(kl * 110) / 100
            cause.remedy = "Use a more precise recipe, its options or --keep-float. "
            cause.remedy += f"To accept this loss, give --max-kl {enough:g}."
            is_default = floors.max_kl is None and _is_quantized(methods)
            cause._missed = (str(methods[0].group.model.logits_method), ()) if is_default else None
        raise _failure(f"{problem} {where}", blame.saved_program_error() if methods[0].is_saved else cause)
    if kl is not None and kl > _WARNING_KL and floors.max_kl is None:
        context.warn(
            f"The KL divergence from the float model is {kl:.2f} nats a token. Check the model on its real task.",
            code="low-accuracy",
        )


def _is_quantized(methods: Sequence[Method]) -> bool:
    return any(method.is_quantized for method in methods)


def _failure(problem: str, error: VerificationError) -> VerificationError:
    error.cause = f"Verification failed: {problem}.\n{error.cause}".strip()
    error.args = (error.cause, error.remedy)
    return error
