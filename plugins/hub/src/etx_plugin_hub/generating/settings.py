"""What etx does with each setting of a ``generation_config.json``. transformers' own classes apply them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Text:
    """The text to be generated has ``first`` tokens now, and at most ``last``. ``source`` is the prompt's tokens."""

    ends: list[int]
    first: int
    last: int
    source: Sequence[int] = ()


@dataclass(frozen=True)
class Processor:
    """A class of ``transformers.generation``. ``arguments(value, text)`` gives None where it does not apply."""

    name: str
    arguments: Callable[[Any, Text], tuple[Any, ...] | None] = lambda value, text: (value,)
    neutral: Any = None


def _with_ends(value: Any, text: Text) -> tuple[Any, ...] | None:
    return (value, text.ends) if text.ends else None


def _with_source(value: Any, text: Text) -> tuple[Any, ...] | None:
    import torch

    return (value, torch.tensor([text.source])) if text.source else None


# In the order in which transformers applies them, which matters.
PROCESSORS = {
    "sequence_bias": Processor(
        "SequenceBiasLogitsProcessor", lambda value, _: ([[ids, float(bias)] for ids, bias in value],), []
    ),
    "encoder_repetition_penalty": Processor(
        "EncoderRepetitionPenaltyLogitsProcessor", lambda value, text: _with_source(float(value), text), 1
    ),
    "repetition_penalty": Processor("RepetitionPenaltyLogitsProcessor", lambda value, _: (float(value),), 1),
    "no_repeat_ngram_size": Processor("NoRepeatNGramLogitsProcessor", neutral=0),
    "encoder_no_repeat_ngram_size": Processor("EncoderNoRepeatNGramLogitsProcessor", _with_source, 0),
    "bad_words_ids": Processor("NoBadWordsLogitsProcessor", lambda value, text: (value, text.ends), []),
    "min_length": Processor("MinLengthLogitsProcessor", _with_ends, 0),
    "min_new_tokens": Processor(
        "MinLengthLogitsProcessor", lambda value, text: _with_ends(text.first + value, text), None
    ),
    "forced_bos_token_id": Processor("ForcedBOSTokenLogitsProcessor"),
    "forced_eos_token_id": Processor("ForcedEOSTokenLogitsProcessor", lambda value, text: (text.last, value)),
    "remove_invalid_values": Processor("InfNanRemoveLogitsProcessor", lambda value, _: (), False),
    "exponential_decay_length_penalty": Processor(
        "ExponentialDecayLengthPenalty", lambda value, text: (value, text.ends, text.first) if text.ends else None
    ),
    "suppress_tokens": Processor("SuppressTokensLogitsProcessor", neutral=[]),
    "begin_suppress_tokens": Processor(
        "SuppressTokensAtBeginLogitsProcessor", lambda value, text: (value, text.first), []
    ),
}
# These follow, when there is a temperature.
SAMPLERS = {
    "top_h": Processor("TopHLogitsWarper"),
    "top_k": Processor("TopKLogitsWarper", neutral=0),
    "top_p": Processor("TopPLogitsWarper", neutral=1),
    "min_p": Processor("MinPLogitsWarper", neutral=0),
    "typical_p": Processor("TypicalLogitsWarper", neutral=1),
    "epsilon_cutoff": Processor("EpsilonLogitsWarper", neutral=0),
    "eta_cutoff": Processor("EtaLogitsWarper", neutral=0),
}
STOPS = ("max_length", "max_new_tokens", "stop_strings")
APPLIED = (*PROCESSORS, *SAMPLERS, *STOPS, "lang_to_id")

# What is in the program or in its start tokens, or changes no greedy choice.
_HARMLESS = {
    *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id", "transformers_version"),
    # For sampling, which the user's temperature turns on, and for beams.
    *("do_sample", "temperature", "num_beams", "early_stopping", "length_penalty", "num_return_sequences"),
    *("num_beam_groups", "diversity_penalty", "renormalize_logits"),
    # For speed.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
    *("continuous_batching_config", "low_memory", "prefill_chunk_size", "max_time", "use_mtp", "speculation_type"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "target_lookbehind"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit", "assistant_lookbehind"),
    # For what else is returned.
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    # Whisper's. Its two thresholds only choose among several temperatures.
    *("language", "task", "task_to_id", "forced_decoder_ids", "no_timestamps_token_id", "is_multilingual"),
    *("alignment_heads", "max_initial_timestamp_index", "prev_sot_token_id", "prompt_condition_type"),
    *("logprob_threshold", "compression_ratio_threshold", "force_unique_generate_call", "num_frames"),
    # What etx adds to a program's generation.json.
    *("chat_template", "special_tokens", "max_rewind", "start_tokens", "sampling_rate", "window_samples"),
}


def not_applied(settings: Mapping[str, Any]) -> list[str]:
    """Those that are turned on, and that are neither applied nor known to be harmless."""
    return sorted(
        name
        for name, value in settings.items()
        if name not in (*APPLIED, *_HARMLESS) and name[:1] != "_" and _is_on(name, value)
    )


def is_of_transformers(name: str) -> bool:
    """Its ``generate`` passes over any other key."""
    from transformers import GenerationConfig

    return hasattr(GenerationConfig(), name)


def _is_on(name: str, value: Any) -> bool:
    if name == "guidance_scale":
        return value not in (None, 1)
    return bool(value) or (name == "no_speech_threshold" and value is not None)


def processors(table: Mapping[str, Processor], settings: Mapping[str, Any], text: Text) -> list[Any]:
    """Those of ``table`` that ``settings`` turn on. transformers is imported only if there is one."""
    used = {name: settings[name] for name in table if settings.get(name) not in (None, table[name].neutral)}
    if "min_new_tokens" in used:  # It takes the place of the other.
        used.pop("min_length", None)
    if not used:
        return []
    from transformers.generation import logits_process

    made = []
    for name, value in used.items():
        # A forced first token does not count as the beginning.
        is_later = name == "begin_suppress_tokens" and text.first == 1 and "forced_bos_token_id" in used
        arguments = table[name].arguments(value, Text(text.ends, text.first + is_later, text.last, text.source))
        made += [] if arguments is None else [getattr(logits_process, table[name].name)(*arguments)]
    return made


def most_new_tokens(settings: Mapping[str, Any], first: int) -> int | None:
    """The model's own limit. A ``max_length`` that the prompt has used up is not meant for such a prompt."""
    return settings.get("max_new_tokens") or max((settings.get("max_length") or 0) - first, 0) or None
