"""A Hugging Face model's own image processor or feature extractor, as a modality with the sizes of its example."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import transformers

from etx_plugin_hub.model import BUILTIN, Modality, Sizes, fitted
from etx_plugin_hub.models import detectors, vision
from etx_plugin_hub.models.huggingface import image_sizes
from etx_plugin_hub.models.huggingface.repository import Repository

_SECONDS = 5


def for_images(repository: Repository, model: Any, detects: bool = False) -> tuple[Modality, Sizes]:
    processor = repository.load(transformers.AutoImageProcessor)
    is_normalized = getattr(processor, "do_normalize", False)
    described = _described(processor) | {
        "mean": np.atleast_1d(processor.image_mean if is_normalized else 0.0).tolist(),
        "std": np.atleast_1d(processor.image_std if is_normalized else 1.0).tolist(),
    }
    mode = "L" if getattr(model.model.config, "num_channels", 3) == 1 else "RGB"
    resizable = image_sizes.Resizable(processor, mode, described)
    if detects:
        steps = {step: False for step in ("do_resize", "do_pad") if step in described}

        def to_tensor(image: Any) -> Any:
            return processor(image, return_tensors="pt", **steps)["pixel_values"][0]

        return detectors.modality("pixel_values", resizable.shape, to_tensor, described | steps), resizable.shape
    return vision.modality("pixel_values", resizable.shape, resizable.steps_at), resizable.shape


def for_audio(repository: Repository) -> tuple[Modality, Sizes]:
    from etx_plugin_hub.readers import audio, sources

    extractor = repository.load(transformers.AutoFeatureExtractor)
    key, rate = extractor.model_input_names[0], extractor.sampling_rate

    def encode(waveform: np.ndarray, sizes: Sizes) -> dict[str, Any]:
        if key == "input_values":  # Features are padded by their extractor, to the one length that the model takes.
            length = fitted(sizes[0], len(waveform))
            waveform = np.pad(waveform[:length], (0, max(0, length - len(waveform))))
        return {key: extractor(waveform, sampling_rate=rate, return_tensors="pt")[key]}

    def builtin() -> Iterator[np.ndarray]:
        return (waveform for path in sorted(BUILTIN.glob("*.flac")) for waveform in audio.read(path, rate))

    described = _described(extractor)
    modality = Modality(sources.of_audio(rate), encode, builtin, lambda _: described)
    return modality, [_SECONDS * rate]


def ctc_decoder(repository: Repository) -> Callable[[Any], str]:
    """Greedy. The tokenizer is loaded only if a metric asks for a text."""
    tokenizer = functools.cache(lambda: repository.load(transformers.AutoTokenizer))
    return lambda logits: tokenizer().decode(logits.argmax(-1).tolist())


def _described(processor: Any) -> dict[str, Any]:
    """Its own settings, without tables such as the mel filters."""
    fields = json.loads(processor.to_json_string())
    return {key: value for key, value in fields.items() if not key.startswith("_") and len(json.dumps(value)) < 200}
