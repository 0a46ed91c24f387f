"""Refuse a model whose ``generation_config.json`` asks for tokens that etx would not choose."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError

import etx
from etx_plugin_hub.generating import settings
from etx_plugin_hub.models.huggingface.repository import Repository


def check(repository: Repository, model: Any, ignored: Sequence[str]) -> None:
    """The ``ignored`` settings are taken out of the model's, so that the reference generates without them too."""
    with contextlib.suppress(LocalEntryNotFoundError):
        repository.json("generation_config.json")  # transformers passes over one that is damaged.
    config, label = model.generation_config, repository.label
    for name in ignored:
        if getattr(config, name, None) is None:
            raise etx.UsageError(f"{label} has no generation setting {name}.", "Check the name.", code="bad-option")
        setattr(config, name, None)
    if ignored:
        repository.context.note(f"These generation settings of the model were left out: {', '.join(ignored)}.")
    given = {name: value for name, value in vars(config).items() if value is not None}
    others = settings.not_applied(given)
    # A key that transformers lacks changes nothing, unless the model has a `generate` of its own to read it.
    is_usual = getattr(model.generate, "__func__", None) is transformers.GenerationMixin.generate
    unread = [name for name in others if is_usual and not settings.is_of_transformers(name)]
    vocabulary = len(model.get_output_embeddings().weight)
    problems = {name: "which etx cannot apply" for name in others if name not in unread} | _invalid(given, vocabulary)
    if problems:
        raise etx.UsageError(
            f"The generation settings of {label} have {'; '.join(f'{name}, {why}' for name, why in problems.items())}.",
            f"To generate without that, add -M ignore_settings={','.join([*ignored, *problems])}.",
            code="unsupported-model",
        )
    if unread:
        repository.context.note(f"Neither transformers nor etx reads these generation settings: {', '.join(unread)}.")
    if given.get("num_beams", 1) > 1:
        repository.context.note(f"The model suggests {given['num_beams']} beams, and etx generates with one.")


def _invalid(given: Mapping[str, Any], vocabulary: int) -> dict[str, str]:
    """Each processor is tried, so that a wrong value fails the export and not the first prompt."""
    found = {}
    for name, processor in (settings.PROCESSORS | settings.SAMPLERS).items():
        try:
            for step in settings.processors({name: processor}, given, settings.Text([0], 1, 2, [0])):
                step(torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, vocabulary))
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            found[name] = f"whose value is wrong ({' '.join(str(error).split())[:120].rstrip('.')})"
    return found
