"""Read ``etx.toml``, and check all of it before any work."""

from __future__ import annotations

import difflib
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

import etx
from etx_plugin_workbench import flags
from etx_plugin_workbench.batch import document, migration, paths

_Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_Passes = Annotated[_Texts, AfterValidator(migration.rename_passes)]


class _Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Settings(_Table):
    """What the file, a model and a recipe may each set. The innermost counts."""

    cpu_recipe: str | None = None
    plugins: _Texts = []
    passes: _Passes = []
    skip_passes: _Passes = []
    keep_float: _Texts = []
    keep_on_cpu: _Texts = []
    max_samples: int | None = Field(default=None, ge=1)
    min_sqnr: float | None = None
    min_agreement: float | None = Field(default=None, ge=0, le=1)
    max_kl: float | None = Field(default=None, ge=0)
    metrics: _Texts = []
    max_drop: dict[str, Annotated[float, Field(ge=0)]] = {}
    max_size: Any = None
    timeout: Any = "1h"


class _Recipe(_Settings):
    name: str
    label: str | None = None
    options: dict[str, Any] = {}


def _as_tables(value: Any) -> Any:
    items = [value] if isinstance(value, str) else value
    return [{"name": item} if isinstance(item, str) else item for item in items] if isinstance(items, list) else items


_Recipes = Annotated[list[_Recipe], BeforeValidator(_as_tables)]


class _Model(_Settings):
    model: str
    model_options: dict[str, Any] = {}
    input: _Texts = []
    dynamic: _Texts = []
    calibrate: str | None = None
    eval: str | None = None
    files: _Texts = []
    recipes: _Recipes = []


class _File(_Settings):
    format: Literal[1] = 1
    output: str = "programs"
    recipes: _Recipes = []
    models: dict[str, _Model] = Field(min_length=1)


@dataclass(frozen=True)
class Job:
    """``arguments`` are for ``etx export`` in the file's folder. ``named`` are the paths among them, and ``files``."""

    model: str
    recipe: str
    name: str
    arguments: list[str]
    named: list[str]
    max_size: int | None
    timeout: float


@dataclass(frozen=True)
class Batch:
    folder: Path
    output: Path
    jobs: list[Job]


class _Problems(list[str]):
    code = "workbench/bad-batch-file"

    def check(self, key: str, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except etx.UnavailableError:
            return None  # That may be only this machine's lack, and costs only its own jobs.
        except etx.UsageError as error:
            self.append(f"{key}: {error.cause} {error.remedy}")
            if error.code == "over-limit":
                self.code = error.code
            return None


def read(path: Path) -> Batch:
    content, folder, problems = _parsed(path), path.absolute().parent.resolve(), _Problems()
    jobs: dict[str, Job] = {}
    for key, job in _jobs(content, folder, problems):
        if jobs.setdefault(job.name.casefold(), job) is not job:
            problems.append(f"{key}: a second export would be saved as {job.name}.pte. Give it a label of its own.")
    _refuse(path, problems)
    return Batch(folder, (folder / _path(folder, content.output)).resolve(), list(jobs.values()))


def _refuse(path: Path, problems: _Problems) -> None:
    if problems:
        lines = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems))
        raise etx.UsageError(f"{path} is not valid:{lines}", "Nothing was exported.", code=problems.code)


def _parsed(path: Path) -> _File:
    try:
        return _File.model_validate(document.read(path))
    except pydantic.ValidationError as error:
        _refuse(path, _Problems(map(_described, error.errors())))
        raise


def _described(problem: Any) -> str:
    place = problem["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
    if problem["type"] == "extra_forbidden":
        table = _File if len(place) == 1 else _Recipe if isinstance(place[-2], int) else _Model
        near = difflib.get_close_matches(place[-1], table.model_fields, 1)
        return f"{key}: there is no such key. " + (
            f"Did you mean {near[0]}?" if near else f"There are: {', '.join(table.model_fields)}."
        )
    if place == ("models",):
        return "models: give each model a table of its own, as in [models.NAME]."
    if place[-1] == "max_drop":
        return f"{key}: should be a table, as in max_drop = {{ accuracy = 0.01 }}."
    return f"{key}: {'should be a table' if problem['type'] == 'model_type' else problem['msg']}."


def _path(folder: Path, text: str) -> str:
    """Relative to the file's folder. Windows' separators and either spelling of an accent are understood."""
    plain = os.path.expanduser(text.replace("\\", "/"))
    spellings = [text, plain, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]  # type: ignore[arg-type]
    found = next((item for item in spellings if os.path.exists(folder / item)), plain)
    return paths.relative(found, folder) if os.path.isabs(found) else paths.portable(found, folder)


def _existing(folder: Path, text: str) -> str:
    if not text or not (folder / (found := _path(folder, text))).exists():
        raise etx.UsageError(f"{text} does not exist.", f"Paths are relative to {folder}.", code="missing-file")
    return found


def _model(folder: Path, text: str) -> tuple[str, list[str]]:
    place, _, name = text.rpartition(":")
    if text.lower().endswith(".pt2"):
        return _existing(folder, text), [_existing(folder, text)]
    if place.endswith(".py"):
        return f"{_existing(folder, place)}:{name}", [_existing(folder, place)]
    if not place or not name:
        raise etx.UsageError(
            f"{text} does not name a model.", "Write file.py:factory, model.pt2 or scheme:name.", code="bad-model"
        )
    scheme, _, reference = text.partition(":")
    if os.path.exists(folder / _path(folder, reference)):
        return f"{scheme}:{_path(folder, reference)}", [_path(folder, reference)]
    return text, []


def _metric(folder: Path, text: str) -> str:
    place, _, name = text.rpartition(":")
    return f"{_existing(folder, place)}:{name}" if place.endswith(".py") else text


def _metrics(
    folder: Path, settings: dict[str, Any], origins: dict[str, str], problems: _Problems
) -> tuple[dict[str, list[str]], list[str]]:
    """As the flags have them, and the files of the functions among them."""
    names, budgeted = (
        [problems.check(origins[key], _metric, folder, text) for text in settings[key]]
        for key in ("metrics", "max_drop")
    )
    budgets = [f"{name}={most}" for name, most in zip(budgeted, settings["max_drop"].values(), strict=True) if name]
    places = (name.rpartition(":")[0] for name in (*names, *budgeted) if name)
    return {"metrics": list(filter(None, names)), "max_drop": budgets}, [p for p in places if p.endswith(".py")]


def _pairs(folder: Path, options: dict[str, Any]) -> list[str]:
    def as_text(value: Any) -> str:
        if not isinstance(value, str):
            return json.dumps(value, default=str)
        return paths.portable(value, folder) if os.path.exists(folder / value) else value

    return [f"{key}={as_text(value)}" for key, value in options.items()]


def _file_name(text: str) -> str:
    if text.strip(". ") != text or not text or re.search(r'[\\/:*?"<>|\x00-\x1f]', text):
        raise etx.UsageError(
            f"{text!r} cannot be the name of a file.",
            "Use letters, digits and dashes.",
            code="workbench/bad-batch-file",
        )
    return text


def _samples(folder: Path, model: _Model, key: str, problems: _Problems) -> tuple[dict[str, Any], list[Any]]:
    """The flags' values, and the paths among them. The word example is a path only if there is one of that name."""
    texts = {role: text for role in ("calibrate", "eval") if (text := getattr(model, role)) is not None}
    if model.calibrate == "example" and not (folder / "example").exists():
        del texts["calibrate"]
    found = {role: problems.check(f"{key}.{role}", _existing, folder, text) for role, text in texts.items()}
    spelled = {role: "./example" if path == "example" else path for role, path in found.items()}
    return {"calibrate": model.calibrate} | spelled, list(found.values())


def _jobs(content: _File, folder: Path, problems: _Problems) -> Iterator[tuple[str, Job]]:
    for name, model in content.models.items():
        key, before = f"models.{name}", len(problems)
        problems.check(key, _file_name, name)
        source, named = problems.check(f"{key}.model", _model, folder, model.model) or ("", [])
        data, samples = _samples(folder, model, key, problems)
        named += [*samples, *(problems.check(f"{key}.files", _existing, folder, text) for text in model.files)]
        given = {"model_options": _pairs(folder, model.model_options), "input": model.input, "dynamic": model.dynamic}
        if not (model.recipes or content.recipes):
            problems.append(f"{key}.recipes: there is none, here or at the top of the file.")
        is_sound = len(problems) == before
        for index, recipe in enumerate(model.recipes or content.recipes):
            place = f"{f'{key}.' if model.recipes else ''}recipes[{index}]"
            settings, origins = _Settings().model_dump(), dict.fromkeys(_Settings.model_fields, "")
            for prefix, table in (("", content), (f"{key}.", model), (f"{place}.", recipe)):
                for field in table.model_fields_set & settings.keys():
                    settings[field], origins[field] = getattr(table, field), f"{prefix}{field}"
            limit = settings["max_size"]
            limit = None if limit is None else problems.check(origins["max_size"], flags.size, limit)
            timeout = problems.check(origins["timeout"], flags.seconds, settings["timeout"])
            metrics, functions = _metrics(folder, settings, origins, problems)
            values = given | settings | metrics | {"options": _pairs(folder, recipe.options)}
            origins |= {"options": f"{place}.options"} | {field: f"{key}.{field}" for field in given}
            for each in problems.check(place, flags.matching, [recipe.name]) or ():
                _check_flags(each, values, origins, place, problems)
                label = problems.check(f"{place}.label", _file_name, recipe.label or each.replace("/", "-"))
                floors = [
                    f"--{k.replace('_', '-')}={values[k]}"
                    for k in ("min_sqnr", "min_agreement")
                    if values[k] is not None
                ]
                arguments = [*flags.arguments(source, each, values | data), *floors]
                files = [
                    text for text in recipe.options.values() if isinstance(text, str) and os.path.isfile(folder / text)
                ]
                if is_sound and label:
                    yield (
                        place,
                        Job(name, each, f"{name}/{label}", arguments, [*named, *files, *functions], limit, timeout),
                    )


def _check_flags(recipe: str, values: dict[str, Any], origins: dict[str, str], place: str, problems: _Problems) -> None:
    """Keys are added one at a time, so that an error can name its own."""
    given: dict[str, Any] = {}
    fields = "options", "cpu_recipe", "model_options", "input", "dynamic", "plugins", "passes", "skip_passes"
    for field in (*fields, "metrics", "max_drop"):
        given[field], before = values[field], len(problems)
        problems.check(origins[field] if values[field] else place, etx.Draft, flags.arguments("model", recipe, given))
        if len(problems) > before:
            return
