"""Describe a program once, for every kind of bundle."""

from __future__ import annotations

import functools
import json
import re
import warnings
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import etx
from etx_plugin_deploy import dtypes, libraries
from etx_plugin_deploy.bundle import answers as answer_sources
from etx_plugin_deploy.bundle import delegate_files, names

if TYPE_CHECKING:
    import torch

# Between the outputs here and on a device. Two right programs of float32 differ only in the order of their sums.
_FLOAT_FLOOR_DB, _HALF_FLOOR_DB = 50.0, 25.0
# Two that round their activations differently may be as far apart as each is from the model, and a little more.
_MARGIN_DB, _QUANTIZED_FLOORS_DB = 10.0, (6.0, 30.0)
_VERIFIED_QUANTIZED_DB = 10.0


class Axis(NamedTuple):
    """An axis has a range of sizes. Axes with the same ``group`` above 0 change their sizes together."""

    min: int
    max: int
    step: int = 1
    group: int = 0


@dataclass(frozen=True)
class Tensor:
    """A tensor is one input or output of a method.

    In an output's ``shape``, None stands for a size that depends on the inputs. ``encoding`` is as in the manifest.
    """

    name: str
    identifier: str
    dtype: str
    shape: Sequence[Axis | None]
    encoding: Mapping[str, Any] | None

    @property
    def type(self) -> dtypes.DataType:
        return dtypes.BY_NAME[self.dtype]

    @property
    def shown(self) -> str:
        sizes = ("?" if not a else str(a.max) if a.min == a.max else f"{a.min}..{a.max}" for a in self.shape)
        return f"{self.dtype} [{', '.join(sizes)}]"


@dataclass(frozen=True)
class Method:
    name: str
    identifier: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


@dataclass(frozen=True)
class Stored:
    """A stored tensor is one value of the self-test, with the name of its file or array."""

    spec: Tensor
    value: torch.Tensor
    name: str


@dataclass(frozen=True)
class Call:
    method: Method
    inputs: Sequence[Stored]
    outputs: Sequence[Stored]


@dataclass(frozen=True)
class Description:
    """A description is what the templates know of a program.

    ``answers`` are the self-test's calls. They have no outputs if the program cannot run here, and another program's if
    ``has_model_answers``. ``linked`` are the backends that the bundle's libraries already have.
    """

    identifier: str
    result: etx.ExportResult
    answers: Sequence[etx.Call]
    has_model_answers: bool = False
    style: Callable[[str, str], str] = names.snake
    linked: Collection[str] = ()

    @property
    def manifest(self) -> dict[str, Any]:
        return self.result.manifest

    @property
    def file_name(self) -> str:
        return f"{self.identifier}.pte"

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.result.buffer)

    @property
    def runtime_version(self) -> str:
        return runtime_version(self.manifest)

    @functools.cached_property
    def delegates(self) -> list[delegate_files.Bundled]:
        return delegate_files.needed_by(self.manifest, self.linked)

    @property
    def draws_noise(self) -> bool:
        return _draws_noise(self.manifest)

    @property
    def compares_outputs(self) -> bool:
        return any(call.expected for call in self.answers)

    @property
    def methods(self) -> list[Method]:
        listed = self.manifest["methods"]
        return [
            Method(name, identifier, self._tensors(item["inputs"], "input"), self._tensors(item["outputs"], "output"))
            for (name, item), identifier in zip(
                listed.items(), names.identifiers(listed, "method", self.style), strict=True
            )
        ]

    @property
    def calls(self) -> list[Call]:
        methods = {method.name: method for method in self.methods}

        def stored(specs: Sequence[Tensor], values: Sequence[Any], prefix: str) -> list[Stored]:
            return [Stored(*pair, f"{prefix}_{index}") for index, pair in enumerate(zip(specs, values, strict=True))]

        return [
            Call(
                method := methods[call.method],
                stored(method.inputs, call.inputs, f"call_{number}_input"),
                stored(method.outputs if call.expected else (), call.expected, f"call_{number}_output"),
            )
            for number, call in enumerate(self.answers, 1)
        ]

    @property
    def source(self) -> Mapping[str, Any]:
        return section(self.manifest, "source")

    @property
    def labels(self) -> list[str]:
        return list(map(str, found)) if isinstance(found := self.source.get("labels"), list) else []

    @property
    def is_quantized(self) -> bool:
        return bool(self.manifest["quantization"]["weight_share"])

    @property
    def floor_db(self) -> float:
        verification = self.manifest["verification"]
        if self.has_model_answers and verification["status"] != "passed":
            # Nothing shows how the backend rounds, so these are the lowest floors that verification itself has.
            return _VERIFIED_QUANTIZED_DB if self.is_quantized else _HALF_FLOOR_DB
        if self.is_quantized:
            own = (verification.get("sqnr_db") or 0) - _MARGIN_DB
            return round(min(max(own, _QUANTIZED_FLOORS_DB[0]), _QUANTIZED_FLOORS_DB[1]), 1)
        is_half = any("float16" in item.dtype for m in self.methods for item in (*m.inputs, *m.outputs))
        usual, own = _HALF_FLOOR_DB if is_half else _FLOAT_FLOOR_DB, verification.get("min_sqnr_db")
        return float(min(usual, own)) if isinstance(own, int | float) else usual

    @property
    def least_agreement(self) -> float:
        """This share of an integer output's values must agree. A quantized program may flip those near a tie."""
        return 0.5 if self.is_quantized else 1.0

    def program_files(self, folder: str = "") -> dict[str, bytes]:
        """Return the program's files as ``etx export`` writes them, so that etx's commands take this copy too."""
        path = f"{folder}{self.file_name}"
        beside = {f"{path}.files/{name}": content for name, content in self.result.files.items()}
        return {
            path: self.result.buffer,
            f"{path}.json": json.dumps(self.manifest, indent=2).encode() + b"\n",
            **beside,
        }

    def delegate_sources(self) -> dict[str, Path]:
        """Return the sources of the plugins' delegates, by their paths in the bundle."""
        return {name: path for delegate in self.delegates if delegate.units for name, path in delegate.files.items()}

    def test_files(self, folder: str) -> dict[str, bytes]:
        stored = (item for call in self.calls for item in (*call.inputs, *call.outputs))
        return {f"{folder}{item.name}.bin": dtypes.bytes_of(item.value) for item in stored}

    def _tensors(self, items: Sequence[Mapping[str, Any]], fallback: str) -> list[Tensor]:
        groups: dict[str, int] = {}

        def axis(size: Any) -> Axis | None:
            if isinstance(size, Mapping):
                return Axis(size["min"], size["max"], size["step"], groups.setdefault(size["name"], len(groups) + 1))
            return None if size is None else Axis(size, size)

        identifiers = names.identifiers((item["name"] for item in items), fallback, self.style)
        return [
            Tensor(
                item["name"],
                identifier,
                item["dtype"],
                list(map(axis, item["shape"])),
                item if "scale" in item else None,
            )
            for item, identifier in zip(items, identifiers, strict=True)
        ]


def _draws_noise(manifest: Mapping[str, Any]) -> bool:
    return any(name.startswith("aten::rand") for name in manifest["operators"])


def describe(
    path: Path,
    result: etx.ExportResult,
    inputs: Path | None,
    runner: etx.Runner | None,
    answers_from: Path | None,
    target: str,
) -> Description:
    try:
        if answers_from:
            answers = answer_sources.from_other_program(result, answers_from, inputs, runner)
        else:
            answers = etx.known_answers(path, inputs, runner)
    except etx.UnavailableError as error:
        may_lack_answers = target == "android" or (target == "firmware" and not inputs)
        if not may_lack_answers or answers_from or runner or error.code != "no-runner":
            raise
        if target == "android":
            answers = answer_sources.without_outputs(path, inputs)
            message = f"The self-test compares no outputs. {error.cause} Give a CPU program with --answers-from."
        else:
            answers = []
            message = f"The bundle has no self-test. {error.cause} A new export records small outputs for one."
        warn(message, code="deploy/no-self-test")
    except etx.RunError as error:
        if not inputs:
            error.remedy = f"If it takes only certain values, give the self-test's with --inputs. {error.remedy}"
        raise
    if _draws_noise(result.manifest):
        answers = [] if target == "firmware" else answer_sources.without_outputs(path, inputs)
        warn(
            "The program draws new noise in each call, so no self-test compares its outputs.",
            code="deploy/no-self-test",
        )
    described = Description(names.identifiers([path.stem], "model")[0], result, answers, bool(answers_from))
    outputs = (output for call in described.calls for output in call.outputs)
    if described.compares_outputs and not any(map(_shows_something, outputs)):
        raise etx.UsageError(
            "The self-test would pass for a program that computes nothing: its outputs are all empty, 0 or not finite.",
            "Give inputs on which the program answers, with --inputs.",
            code="deploy/no-self-test",
        )
    if result.manifest["verification"]["status"] != "passed" and not answers_from:
        warn("The program is unverified, so its self-test does not show that it is right.", code="unverified")
    return described


def section(parent: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Return a part of a manifest that plugins write. If it is absent or is not a mapping, return an empty one."""
    return found if isinstance(found := parent.get(key), Mapping) else {}


def runtime_version(manifest: Mapping[str, Any]) -> str:
    """Return the ExecuTorch version of the export. Only digits and dots are kept, since it goes into source code."""
    found = re.match(r"[0-9]+(\.[0-9]+)*", manifest["versions"].get("executorch", ""))
    return found[0] if found else "0"


def check_types(result: etx.ExportResult, known: Collection[str], where: str) -> None:
    for method in result.manifest["methods"].values():
        for item in (*method["inputs"], *method["outputs"]):
            if item["dtype"] not in known:
                raise etx.UsageError(
                    f"{item['name']} is {item['dtype']}, and {where} has no such type.",
                    "Convert it inside the model, and export again.",
                    code="deploy/cannot-bundle",
                )


def warn(message: str, code: str) -> None:
    warnings.warn(etx.EtxWarning(message, code=code), stacklevel=2)


def _shows_something(output: Stored) -> bool:
    values = output.value.abs() if output.value.is_complex() else output.value.double()
    return bool((values.isfinite() & (values != (output.spec.encoding or {}).get("zero_point", 0))).any())


def core_of(manifest: Mapping[str, Any]) -> str:
    """Return the microcontroller core that the program is tied to, or an empty string."""
    return str(section(manifest, "backend").get("core") or "")


def absent_from_phones(manifest: Mapping[str, Any]) -> list[str]:
    """Return the backends and kernels that the program needs and that ExecuTorch's usual libraries lack."""
    kernels = [f"the kernels of the {core}"] if (core := core_of(manifest)) else []
    return [*sorted(set(manifest["backends"]) - libraries.BACKENDS), *kernels]
