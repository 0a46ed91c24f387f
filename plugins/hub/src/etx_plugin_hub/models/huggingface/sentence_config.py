"""What sentence-transformers saves beside a model: its pooling, its longest text and its prompts."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pydantic

import etx
from etx_plugin_hub.models.huggingface.pooling import MODES, Pooling
from etx_plugin_hub.models.huggingface.repository import Repository


@dataclass(frozen=True)
class SentenceConfig:
    """The defaults are those of a model that sentence-transformers did not save."""

    pooling: Pooling | None = None
    pools_prompt: bool = True
    max_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    prompt_name: str | None = None

    @property
    def prompt(self) -> str:
        return self.prompts[self.prompt_name] if self.prompt_name else ""


@dataclass
class _Module:
    type: str
    path: str = ""


@dataclass
class _TransformerFile:
    max_seq_length: pydantic.PositiveInt | None = None
    do_lower_case: bool = False


@dataclass
class _ModelFile:
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: pydantic.PositiveInt | None = None


def read(repository: Repository, prompt_name: str | None) -> SentenceConfig:
    """``prompt_name`` replaces the model's default."""
    modules = _parsed(list[_Module], repository, "modules.json", "pooling", absent=[], is_needed=False)
    paths = {module.type.rpartition(".")[2]: module.path for module in modules}
    if "Pooling" not in paths:
        return SentenceConfig()
    pooling_file = posixpath.join(paths["Pooling"], "config.json")
    if not isinstance(settings := repository.json(pooling_file), dict):
        raise etx.UsageError(
            f"{repository.label} has no pooling settings in {pooling_file}, which its modules.json names.",
            "Copy or fetch the whole model.",
            code="bad-model",
        )
    modes = _modes(settings)
    if others := sorted(set(paths) - {"Transformer", "Pooling", "Normalize"} | set(modes) - set(MODES.values())):
        raise etx.UsageError(
            f"The sentence embedding of {repository.label} has a step that is not supported: {others[0]}.",
            "Export it from a factory function.",
            code="unsupported-model",
        )
    transformer_file = posixpath.join(paths.get("Transformer", ""), "sentence_bert_config.json")
    transformer = _parsed(_TransformerFile, repository, transformer_file, "max_length", absent={})
    model = _parsed(_ModelFile, repository, "config_sentence_transformers.json", "prompts", absent={})
    prompts = {name: prompt or "" for name, prompt in (model.prompts or {}).items()}
    if (name := prompt_name or model.default_prompt_name) and name not in prompts:
        raise etx.UsageError(
            f"{repository.label} has no prompt named {name}.",
            f"Choose with -M prompt_name=: {', '.join(prompts)}." if prompts else "It has no prompts, so name none.",
            code="bad-option" if prompt_name else "bad-model",
        )
    return SentenceConfig(
        pooling=Pooling(modes, "Normalize" in paths, width=model.truncate_dim),
        pools_prompt=bool(settings.get("include_prompt", True)),
        max_length=transformer.max_seq_length,
        lower_case=transformer.do_lower_case,
        prompts=prompts,
        prompt_name=name,
    )


def _modes(settings: Mapping[str, Any]) -> tuple[str, ...]:
    flags = [key for key in dict.fromkeys((*MODES, *settings)) if key.startswith("pooling_mode_") and settings.get(key)]
    named = settings.get("pooling_mode") or [MODES.get(flag, flag) for flag in flags] or "mean"
    return tuple(map(str, named if isinstance(named, list) else [named]))


def _parsed(kind: Any, repository: Repository, name: str, gives: str, absent: Any, is_needed: bool = True) -> Any:
    try:
        return pydantic.TypeAdapter(kind).validate_python(repository.optional_json(name, gives, is_needed) or absent)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise etx.UsageError(
            f"The {name} of {repository.label} is wrong at {'.'.join(map(str, problem['loc'])) or 'its top level'}: "
            f"{problem['msg']}.",
            "Correct it, or fetch it again.",
            code="bad-model",
        ) from None
