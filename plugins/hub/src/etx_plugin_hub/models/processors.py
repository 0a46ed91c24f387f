"""A Hugging Face model's own tokenizer, image processor or feature extractor, as a modality."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers

import etx
from etx_plugin_hub.model import BUILTIN, Modality, Sizes, fitted
from etx_plugin_hub.models import vision
from etx_plugin_hub.readers import text

_TOKENS = 128
_SECONDS = 5


@dataclass(frozen=True)
class Processing:
    """``sizes`` are those of the example, and ``preprocessing`` is what an app must do likewise."""

    modality: Modality
    sizes: Sizes
    preprocessing: dict[str, Any]


def for_text(name: str, source: dict[str, Any], model: Any, columns: Sequence[str], pairs: bool) -> Processing:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes up when the files are missing.
        raise etx.UsageError(
            f"{name} has no tokenizer.", "Save the tokenizer in the same folder as the model.", code="bad-model"
        )
    tokenizer.padding_side = "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if getattr(model.model.config, "pad_token_id", 0) is None:
        model.model.config.pad_token_id = tokenizer.pad_token_id
    has_types = "token_type_ids" in tokenizer.model_input_names and "token_type_ids" in model.accepted
    wanted = {"return_attention_mask": True, "return_token_type_ids": has_types, "return_tensors": "pt"}
    longest = min(tokenizer.model_max_length, getattr(model.model.config, "max_position_embeddings", None) or 1 << 20)

    def encode(texts: tuple[str, ...], sizes: Sizes) -> dict[str, Any]:
        length = fitted(sizes[0], len(tokenizer(*texts, verbose=False)["input_ids"]))
        encoded = tokenizer(*texts, padding="max_length", truncation=True, max_length=length, **wanted)
        return {key: value[:, :length] for key, value in encoded.items()}

    read = functools.partial(text.read, columns=columns, pairs=pairs)
    builtin = functools.partial(text.read, BUILTIN / ("questions.jsonl" if pairs else "sentences.txt"), pairs=pairs)
    preprocessing = {
        "tokenizer": type(tokenizer).__name__,
        "vocabulary_size": len(tokenizer),
        "lower_case": getattr(tokenizer, "do_lower_case", None),
        "padding_side": "right",
        "pad_token_id": tokenizer.pad_token_id,
        "max_length": longest,
        "pooling": model.pooling,
        "normalized": model.normalized,
    }
    return Processing(Modality("text", text.SUFFIXES, read, encode, builtin), [min(_TOKENS, longest)], preprocessing)


def for_images(name: str, source: dict[str, Any], model: Any) -> Processing:
    from PIL import Image

    processor = transformers.AutoImageProcessor.from_pretrained(name, **source)

    def own(image: Any) -> Any:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    mode = "L" if getattr(model.model.config, "num_channels", 3) == 1 else "RGB"
    shape = tuple(own(Image.new(mode, (256, 256))).shape)
    is_normalized = getattr(processor, "do_normalize", False)
    preprocessing = _described(processor) | {
        "mean": np.atleast_1d(processor.image_mean if is_normalized else 0.0).tolist(),
        "std": np.atleast_1d(processor.image_std if is_normalized else 1.0).tolist(),
    }
    return Processing(vision.modality("pixel_values", shape, own, preprocessing), shape, preprocessing)


def for_audio(name: str, source: dict[str, Any], model: Any) -> Processing:
    from etx_plugin_hub.readers import audio

    extractor = transformers.AutoFeatureExtractor.from_pretrained(name, **source)
    key, rate = extractor.model_input_names[0], extractor.sampling_rate

    def encode(waveform: np.ndarray, sizes: Sizes) -> dict[str, Any]:
        if key == "input_values":  # Features are padded by their extractor, to the one length that the model takes.
            length = fitted(sizes[0], len(waveform))
            waveform = np.pad(waveform[:length], (0, max(0, length - len(waveform))))
        return {key: extractor(waveform, sampling_rate=rate, return_tensors="pt")[key]}

    read = functools.partial(audio.read, rate=rate)

    def builtin() -> Iterator[np.ndarray]:
        return (waveform for path in sorted(BUILTIN.glob("*.flac")) for waveform in read(path))

    return Processing(
        Modality("audio", audio.SUFFIXES, read, encode, builtin), [_SECONDS * rate], _described(extractor)
    )


def _described(processor: Any) -> dict[str, Any]:
    """Its own settings, without tables such as the mel filters."""
    fields = json.loads(processor.to_json_string())
    return {key: value for key, value in fields.items() if not key.startswith("_") and len(json.dumps(value)) < 200}
