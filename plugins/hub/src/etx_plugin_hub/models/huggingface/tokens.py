"""A Hugging Face model's own tokenizer, as a modality."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import transformers

import etx
from etx_plugin_hub import limits
from etx_plugin_hub.model import BUILTIN, Modality, Sizes, fitted, largest
from etx_plugin_hub.models.huggingface.repository import Repository
from etx_plugin_hub.models.huggingface.sentence_config import SentenceConfig
from etx_plugin_hub.models.huggingface.wrapper import Wrapper
from etx_plugin_hub.readers import sources, text
from etx_plugin_hub.readers.columns import Takes, Wanted

_EXAMPLE_TOKENS = 128


def for_text(repository: Repository, model: Wrapper, wanted: Wanted, saved: SentenceConfig) -> tuple[Modality, Sizes]:
    """With the sizes of the example. ``model`` gets its pooling here, because that depends on the prompt's tokens."""
    tokenizer, config = load_tokenizer(repository), model.model.config
    if getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = tokenizer.pad_token_id
    has_types = "token_type_ids" in tokenizer.model_input_names and "token_type_ids" in model.accepted
    positions = getattr(config, "max_position_embeddings", None) or 0  # XLNet, which has no limit, gives -1.
    longest = int(min(saved.max_length or tokenizer.model_max_length, positions if positions > 0 else 1 << 20))
    cased = str.lower if saved.lower_case else str
    model.pooling = pooling = saved.pooling
    if pooling and not saved.pools_prompt:
        skipped = _prompt_length(tokenizer, cased(saved.prompt))
        model.pooling = dataclasses.replace(pooling, skipped=skipped)
        repository.context.note(
            f"The model leaves a prompt out of its pooling, so this program is for texts with "
            f"{f'the prompt {saved.prompt_name}' if saved.prompt else 'no prompt'}. -M prompt_name= chooses another."
        )
    if saved.prompt:
        repository.context.note(f"Each text gets the prompt {saved.prompt!r} in front, which an app must add too.")

    def max_length(sizes: Sizes) -> int:
        return min(longest, largest(sizes[0]))

    def encode(texts: tuple[str, ...], sizes: Sizes) -> dict[str, Any]:
        most = max_length(sizes) * limits.MOST_CHARACTERS_PER_TOKEN
        kept = slice(most) if tokenizer.truncation_side == "right" else slice(-most, None)
        parts = [cased(part[kept]) for part in (saved.prompt + texts[0], *texts[1:])]
        encoded = tokenizer(*parts, truncation=True, max_length=max_length(sizes), return_token_type_ids=has_types)
        length = fitted(sizes[0], len(encoded["input_ids"]))
        padded = tokenizer.pad(
            [encoded], padding="max_length", max_length=length, return_attention_mask=True, return_tensors="pt"
        )
        return {key: value[:, :length] for key, value in padded.items()}

    takes_pairs = wanted.takes in (Takes.USUALLY_PAIR, Takes.QUESTION_AND_CONTEXT)

    def calibration() -> Iterator[tuple[str, ...]]:
        """A passage after every second sentence. In a pair, the sentence stands for the question."""
        sentences, passages = calibration_texts("sentences.txt"), calibration_texts("passages.jsonl")
        for first, second, passage in zip(sentences, sentences, passages, strict=False):
            yield from (first + second, second + passage) if takes_pairs else (first, second, passage)

    def builtin() -> Iterator[tuple[str, ...]]:
        file = BUILTIN / ("questions.jsonl" if takes_pairs else "sentences.txt")
        return text.read(file, file.name, etx.Context(), Wanted(takes=wanted.takes))

    def describe(sizes: Sizes) -> dict[str, Any]:
        return {
            "tokenizer": type(tokenizer).__name__,
            "vocabulary_size": len(tokenizer),
            "lower_case": saved.lower_case or getattr(tokenizer, "do_lower_case", None),
            "padding_side": "right",
            "pad_token_id": tokenizer.pad_token_id,
            "max_length": max_length(sizes),
            "pooling": "+".join(pooling.modes) if pooling else None,
            "normalized": bool(pooling and pooling.normalized),
            "prompt": saved.prompt or None,
            "prompts": dict(saved.prompts),
        }

    modality = Modality(sources.of_texts(wanted), encode, builtin, describe, calibration)
    return modality, [min(_EXAMPLE_TOKENS, longest)]


def calibration_texts(name: str) -> Iterator[tuple[str, ...]]:
    return text.read(BUILTIN / "calibration" / name, name, etx.Context(), Wanted(takes=Takes.TEXT))


def load_tokenizer(repository: Repository) -> Any:
    tokenizer = repository.load(transformers.AutoTokenizer)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes up when the files are missing.
        raise etx.UsageError(
            f"{repository.name} has no tokenizer.",
            "Save the tokenizer in the same folder as the model.",
            code="bad-model",
        )
    tokenizer.padding_side = "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def _prompt_length(tokenizer: Any, prompt: str) -> int:
    """With the special tokens before it, and without the one that closes a text."""
    ids = tokenizer(prompt)["input_ids"] if prompt else []
    return len(ids) - bool(ids and ids[-1] in tokenizer.all_special_ids)
