"""The records that plugins hand to the core. None of them needs torch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

import pydantic

Stage = Literal["aten", "quantized", "edge", "delegate"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class Options(pydantic.BaseModel):
    """Base of the options of a recipe or a runner: frozen, and unknown keys are refused."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)


@dataclass(frozen=True)
class RecipeSpec:
    """A recipe as it is listed.

    ``name`` has no prefix. ``passes`` are the full names of the passes that run unless skipped, and
    ``aliases`` are further complete names under which the recipe resolves.
    """

    name: str
    summary: str
    options: type[Options] = Options
    passes: Sequence[str] = ()
    aliases: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_name(self.name)
        _check_options(self)
        _freeze_names(self, "passes", "aliases")
        for alias in self.aliases:
            _check_name(alias)


@dataclass(frozen=True)
class PassSpec:
    """A pass as it is listed.

    ``before`` and ``after`` hold full names. They order passes that were both asked for, and never add one.
    """

    name: str
    summary: str
    stage: Stage = "aten"
    before: Sequence[str] = ()
    after: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_name(self.name)
        if self.stage not in STAGES:
            raise ValueError(f"the stage of {self.name} is {self.stage!r}, not one of {', '.join(STAGES)}")
        _freeze_names(self, "before", "after")


@dataclass(frozen=True)
class Check:
    """One thing that must be on this machine: whether it is, what was found, and how to get it."""

    name: str
    ok: bool
    detail: str = ""
    remedy: str = ""


@dataclass(frozen=True)
class RunnerSpec:
    """A runner that users choose by name, as it is listed. ``name`` has no prefix, and ``options`` are those of -R."""

    name: str
    summary: str
    options: type[Options] = Options

    def __post_init__(self) -> None:
        _check_name(self.name)
        _check_options(self)


@dataclass(frozen=True)
class Runner:
    """A way to execute programs.

    ``load(program_bytes, method_name)`` returns a function from the method's input tensors, as a list, to its
    output tensors. It is called in a child process, so it must be picklable: a module-level function, or a
    ``functools.partial`` of one. It raises ``UnavailableError`` if it cannot run on this machine. ``note``
    goes into the manifest and the summary; use it when something other than the saved bytes is run.

    The function may have two attributes: ``figures``, a dict of numbers such as timings, which goes into the
    manifest after the last call, and ``close()``, which is called at the end, also after Ctrl-C.

    The other fields are optional, and their functions must be picklable too.
    ``load_all(program_bytes, method_names, shares_state)`` gives such a function for each name, all from one loaded
    program; methods that share state need it. ``measure(program_bytes, method_name, inputs, threads, seconds)`` gives
    the figures of ``etx bench``. ``note_for(program_bytes)`` adds to the note. A runner that ``is_emulated`` is given
    fewer samples, and is never timed. One that ``is_host`` runs ExecuTorch on this machine's own processor, so what a
    recipe notes of one such runner is said of any.
    """

    name: str
    load: Callable[[bytes, str], Callable[[list[Any]], Sequence[Any]]]
    note: str = ""
    _: KW_ONLY
    load_all: Callable[[bytes, Sequence[str], bool], Mapping[str, Callable[[list[Any]], Sequence[Any]]]] | None = None
    measure: Callable[[bytes, str, list[Any], int, float], Mapping[str, Any]] | None = None
    note_for: Callable[[bytes], str] | None = None
    is_emulated: bool = False
    is_host: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    """One call in a sample that is a list of calls, as for a model with state.

    ``inputs`` are a tuple or a dict, as an example is. Among them, an earlier call of the list stands for its output.
    ``expected`` is the right result, or a function that gives it, where the float module is not the best judge.
    """

    method: str
    inputs: Any = ()
    expected: Any = None


@dataclass(frozen=True)
class Model:
    """A module with what it brings along. A factory or a plugin's scheme may return one.

    ``calibration`` and ``evaluation`` are used when the user gives none. ``source`` is copied into the
    manifest, so it must be JSON.

    ``builtin_samples(inputs)`` gives a few natural samples for inputs as the manifest describes them. They are used
    when there is no data at all. A model that has them also has some calibration samples held back for verification.
    ``builtin_calibration(inputs)`` gives others, and more: passes read them after the user's, and verification never.
    The inputs in ``same_shape`` follow each other when one is resized or made dynamic. ``padding`` gives, by output
    name, the input that is 0 at that output's padded positions, which then do not count towards accuracy.

    ``constant_methods`` become methods that return a number, a truth value, a text or a list of those. ``files`` are
    saved beside the program, by name. ``logits_method`` names the method whose first output is the next token's logits:
    the program is then verified as one that generates, on samples that are lists of ``Call`` and start from position 0.
    ``probes(inputs)`` gives further such lists, which are checked for faults and count towards no figure.

    ``class_names`` are those of the output's classes, in order, to which a metric's labels are matched. ``decode(row)``
    gives the text in one row of the output, for a metric of texts. ``preprocess(item)`` makes a sample of one image,
    text or waveform, so that a plugin's readers can give files of those; ``reader_options`` are for that plugin.
    """

    module: Any
    example_inputs: Any = None
    _: KW_ONLY
    calibration: Iterable[Any] | None = None
    evaluation: Iterable[Any] | None = None
    source: Mapping[str, Any] = field(default_factory=dict)
    builtin_samples: Callable[[Sequence[Mapping[str, Any]]], Iterable[Any]] | None = None
    same_shape: Sequence[str] = ()
    padding: Mapping[str, str] = field(default_factory=dict)
    dynamic_shapes: Any = None
    constant_methods: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    logits_method: str | None = None
    probes: Callable[[Sequence[Mapping[str, Any]]], Iterable[Sequence[Call]]] | None = None
    builtin_calibration: Callable[[Sequence[Mapping[str, Any]]], Iterable[Any]] | None = None
    class_names: Sequence[str] = field(default=(), repr=False)
    decode: Callable[[Any], str] | None = None
    preprocess: Callable[[Any], Any] | None = None
    reader_options: Mapping[str, Any] = field(default_factory=dict)

    def condensed(self, calls: Sequence[Call]) -> Sequence[Call]:
        """A sample as passes read it. Override it where fewer calls show the layers the same values."""
        return calls

    def source_for(self, inputs: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """The manifest's ``source``. Override it where that depends on the program's inputs, such as their sizes."""
        return self.source


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name):
        raise ValueError(f"{name!r} is not a name: use letters, digits, '.', '_' and '-', with no prefix")


def _check_options(spec: RecipeSpec | RunnerSpec) -> None:
    if not (isinstance(spec.options, type) and issubclass(spec.options, Options)):
        raise TypeError(f"the options of {spec.name} must be a subclass of etx.Options")


def _freeze_names(spec: RecipeSpec | PassSpec, *fields: str) -> None:
    for name in fields:
        value = getattr(spec, name)
        if isinstance(value, str) or not all(isinstance(item, str) for item in value):
            raise TypeError(f"{name} of {spec.name} must be a tuple of names, not {value!r}")
        object.__setattr__(spec, name, tuple(value))
