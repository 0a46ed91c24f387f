"""Plugins hand these records to the core. None of them needs torch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

import pydantic

Stage = Literal["aten", "quantized", "edge", "delegate"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class Options(pydantic.BaseModel):
    """The base class for the options of a recipe or a runner. Instances are frozen, and unknown keys are refused."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)


@dataclass(frozen=True)
class RecipeSpec:
    """The declaration of a recipe, from which etx lists it and resolves its name.

    - ``name`` is the recipe's name without the plugin's prefix.
    - ``passes`` are the full names of the passes that run unless the user skips them.
    - ``aliases`` are other complete names that resolve to this recipe.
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
    """The declaration of a pass, from which etx lists it and decides when it runs.

    ``before`` and ``after`` hold the full names of other passes. They only order passes, and never add one.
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
    """The result of checking one requirement on this machine.

    ``ok`` says whether the requirement is met, ``detail`` says what was found, and ``remedy`` says how to meet it.
    """

    name: str
    ok: bool
    detail: str = ""
    remedy: str = ""


@dataclass(frozen=True)
class RunnerSpec:
    """The declaration of a runner that users choose by name. ``name`` has no prefix, and -R sets the ``options``."""

    name: str
    summary: str
    options: type[Options] = Options

    def __post_init__(self) -> None:
        _check_name(self.name)
        _check_options(self)


@dataclass(frozen=True)
class Runner:
    """A runner executes programs.

    Its functions are called in a child process, so each must be picklable: a module-level function, or a
    ``functools.partial`` of one. Only ``name`` and ``load`` are required.

    - ``load(program_bytes, method_name)`` returns a function from the list of the method's input tensors to its output
      tensors. It raises ``UnavailableError`` if it cannot run on this machine.
    - ``note`` goes into the manifest and the summary. Use it when something other than the saved bytes is run.
    - ``load_all(program_bytes, method_names, shares_state)`` returns such a function for each name, all from one loaded
      program. Methods that share state need it.
    - ``measure(program_bytes, method_name, inputs, threads, seconds)`` returns the figures for ``etx bench``.
    - ``note_for(program_bytes)`` returns text to add to the note.
    - ``is_emulated`` says that the runner is an emulator. It is given fewer samples, and is never timed.
    - ``is_host`` says that the runner runs ExecuTorch on this machine's own processor. If this runner and the recipe's
      both run on the host, the manifest keeps the recipe's note.

    The function that ``load`` returns may have two attributes. ``figures`` is a dict of numbers, such as timings, that
    goes into the manifest after the last call. ``close()`` is called at the end, also after Ctrl-C.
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
    """One call of a method, in a sample that is a list of calls. A model with state needs such samples.

    - ``inputs`` is a tuple or a dict, like an example. An earlier ``Call`` of the list stands for that call's output.
    - ``expected`` is the correct result, or a function that returns it. Set it if the float module is a poor reference.
    """

    method: str
    inputs: Any = ()
    expected: Any = None


@dataclass(frozen=True)
class Model:
    """A module together with its example, samples and metadata. A factory or a plugin's scheme may return one.

    - ``calibration`` and ``evaluation`` are the samples to use when the user gives none.
    - ``source`` is copied into the manifest, so it must be JSON.
    - ``builtin_samples(inputs)`` returns a few natural samples, given the inputs as the manifest describes them. They
      are used when there is no data at all. A model with them has some calibration samples held out to verify on.
    - ``builtin_calibration(inputs)`` returns a larger set of other samples. Passes read them after the user's samples,
      and verification never reads them.
    - ``same_shape`` names inputs that change together when one of them is resized or made dynamic.
    - ``padding`` maps an output's name to the input that is 0 at its padded positions. Accuracy ignores those.
    - ``constant_methods`` become methods that return a number, a boolean, a string or a list of those.
    - ``files`` maps names to the contents of files that are saved beside the program.
    - ``logits_method`` names the method whose first output is the next token's logits. The program is then verified as
      one that generates, on samples that are lists of ``Call`` and start from position 0.
    - ``probes(inputs)`` returns more such lists. They are checked for faults, and count towards no figure.
    - ``class_names`` names the output's classes in order. A metric's labels are matched to these names.
    - ``decode(row)`` returns the text in one row of the output, for a metric that compares texts.
    - ``preprocess(item)`` turns one image, text or waveform into a sample, so that a plugin can read such files.
    - ``reader_options`` are passed to the plugin that reads those files.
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
        """Return a sample as passes should read it. Override this if fewer calls show the layers the same values."""
        return calls

    def source_for(self, inputs: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """Return the manifest's ``source``. Override this if it depends on the inputs, such as on their sizes."""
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
