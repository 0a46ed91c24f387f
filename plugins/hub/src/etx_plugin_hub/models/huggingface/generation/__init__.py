"""The tasks that generate: a model as methods with a key-value cache, with their metadata and side files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import etx
from etx_plugin_hub import limits
from etx_plugin_hub.model import GeneratingModel
from etx_plugin_hub.models.huggingface import tokens, wrapper
from etx_plugin_hub.models.huggingface.generation import generation_config, tasks
from etx_plugin_hub.models.huggingface.repository import Repository

_DEFAULT_CONTEXT = 2048
# For a model with relative positions, which has no limit and was trained on about this many.
_UNSTATED_CONTEXT = 512
_LAYERS_WITH_STATE = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba"}
_BUILDERS = {"text-generation": tasks.text, "text2text-generation": tasks.text_to_text, "speech-to-text": tasks.speech}


def context_length(config: Any, task: str, asked: int | None, label: str) -> int:
    """From the configuration alone, so that what cannot work is refused before the weights are read."""
    if config.is_encoder_decoder != (task != "text-generation"):
        better = "text2text-generation or speech-to-text" if config.is_encoder_decoder else "text-generation"
        raise etx.UsageError(
            f"{label} is {'an' if config.is_encoder_decoder else 'no'} encoder-decoder model, so {task} does not fit.",
            f"Use -M task={better}.",
            code="bad-option",
        )
    text = config if config.is_encoder_decoder else config.get_text_config()
    stated = [getattr(text, key, None) for key in ("max_target_positions", "max_position_embeddings")]
    rotary = getattr(text, "rope_parameters", None) or {}
    if rotary.get("rope_type") == "longrope":  # Past this, it turns every earlier key by other angles.
        stated.append(rotary["original_max_position_embeddings"])
    most = min((size for size in stated if size and size > 0), default=None)
    if asked is None:
        return min(most or _UNSTATED_CONTEXT, _DEFAULT_CONTEXT)
    if asked > min(most or asked, limits.MAX_CONTEXT_TOKENS):
        limit = min(most or asked, limits.MAX_CONTEXT_TOKENS)
        raise etx.UsageError(
            f"A context of {asked:,} is over the limit of {limit:,} tokens{f' of {label}' * (limit == most)}.",
            f"Give -M context={limit} or less.",
            code="over-limit",
        )
    return asked


def assemble(
    repository: Repository,
    model: Any,
    length: int,
    columns: Sequence[str],
    source: Mapping[str, Any],
    ignored_settings: Sequence[str],
) -> GeneratingModel:
    generation_config.check(repository, model, ignored_settings)
    tokenizer = tokens.load_tokenizer(repository)
    wrapper.as_linears(model.eval())
    for part in model.modules():  # These change their frequencies only past the longest context, in Python.
        if str(getattr(part, "rope_type", None)) in ("dynamic", "longrope"):
            part.rope_type = "default"
    loaded = tasks.Loaded(repository, model, tokenizer, length, columns, {**source, "context": length})
    with _refusing(repository.label, model):
        return _BUILDERS[source["task"]](loaded)


@contextlib.contextmanager
def _refusing(label: str, model: Any) -> Iterator[None]:
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    try:
        # A trial would pass a model in which that state happens to count for little.
        if kinds & _LAYERS_WITH_STATE:
            raise tasks.CannotCacheError("those layers keep a state of their own")
        yield
    except tasks.CannotCacheError as error:
        others = sorted(kinds - {"full_attention", "sliding_attention", "chunked_attention"})
        raise etx.UsageError(
            f"{label} is a {type(model).__name__}{f' with {others[0]} layers' if others else ''}, which cannot "
            f"generate with a key-value cache: {error}.",
            "State-space, recurrent and hybrid models, and those that do not use transformers' attention interface, "
            "are not supported. -M task=causal-lm exports a language model with no cache.",
            code="unsupported-model",
        ) from error
