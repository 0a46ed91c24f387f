"""The tasks of Hugging Face models, and how a configuration tells which one it is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import transformers

import etx
from etx_plugin_hub.readers.columns import Takes


@dataclass(frozen=True)
class Task:
    """``endings`` are those of its architectures' names. The outputs ``by_position`` have a value for each token."""

    modality: str
    loader: str
    outputs: tuple[str, ...]
    endings: tuple[str, ...] = ()
    by_position: tuple[str, ...] = ()
    generates: bool = False


_HIDDEN, _LOGITS, _SPAN = ("last_hidden_state",), ("logits",), ("start_logits", "end_logits")
_FEATURES = (*_HIDDEN, "pooler_output")

TASKS = {
    "embedding": Task("text", "AutoModel", _FEATURES, by_position=_HIDDEN),
    "text-classification": Task("text", "AutoModelForSequenceClassification", _LOGITS, ("ForSequenceClassification",)),
    "token-classification": Task(
        "text", "AutoModelForTokenClassification", _LOGITS, ("ForTokenClassification",), _LOGITS
    ),
    "question-answering": Task("text", "AutoModelForQuestionAnswering", _SPAN, ("ForQuestionAnswering",), _SPAN),
    "causal-lm": Task("text", "AutoModelForCausalLM", _LOGITS, ("ForCausalLM", "LMHeadModel"), _LOGITS),
    "image-classification": Task(
        "images", "AutoModelForImageClassification", _LOGITS, ("ForImageClassification", "WithTeacher")
    ),
    "image-features": Task("images", "AutoModel", _FEATURES),
    "object-detection": Task(
        "images", "AutoModelForObjectDetection", ("logits", "pred_boxes"), ("ForObjectDetection",)
    ),
    "speech-encoder": Task("audio", "AutoModel", _HIDDEN),
    "speech-ctc": Task("audio", "AutoModelForCTC", _LOGITS, ("ForCTC",)),
    "text-generation": Task("text", "AutoModelForCausalLM", _LOGITS, generates=True),
    "text2text-generation": Task("text", "AutoModelForSeq2SeqLM", _LOGITS, generates=True),
    "speech-to-text": Task("audio", "AutoModelForSpeechSeq2Seq", _LOGITS, generates=True),
}
_BARE = ("Model", "ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
_CROSS_ENCODER_KEYS = ("sbert_ce_default_activation_function", "sentence_transformers")


def texts_taken(task_name: str, config: Any) -> Takes:
    if task_name != "text-classification":
        return Takes.QUESTION_AND_CONTEXT if task_name == "question-answering" else Takes.TEXT
    is_cross_encoder = any(hasattr(config, key) for key in _CROSS_ENCODER_KEYS)
    is_entailment = any("entail" in str(label).lower() for label in config.id2label.values())
    return Takes.USUALLY_PAIR if config.num_labels == 1 or is_cross_encoder or is_entailment else Takes.TEXT_OR_PAIR


def infer(config: Any, name: str) -> str:
    architecture = (config.architectures or ["Model"])[0]
    for task_name, task in TASKS.items():
        if architecture.endswith(task.endings):
            return task_name
    base = transformers.MODEL_MAPPING.get(type(config), None)
    takes = getattr(base[0] if isinstance(base, tuple) else base, "main_input_name", "input_ids")
    if takes in ("input_features", "input_values") and (config.is_encoder_decoder or architecture.endswith(_BARE)):
        return "speech-encoder"
    if (
        takes == "input_ids"
        and config.is_encoder_decoder
        and architecture.endswith(("ForConditionalGeneration", "MTModel"))
    ):
        return "text2text-generation"
    has_towers = hasattr(config, "text_config") and hasattr(config, "vision_config")
    if architecture.endswith(_BARE) and not config.is_encoder_decoder and not has_towers:
        return "image-features" if takes == "pixel_values" else "embedding"
    raise etx.UsageError(
        f"{name} is a {architecture}, whose task is not supported.",
        f"If one of these fits, give it with -M task=: {', '.join(TASKS)}. Otherwise, use a factory function.",
        code="unsupported-model",
    )
