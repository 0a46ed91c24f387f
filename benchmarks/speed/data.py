"""Real inputs for each model, stored once so that every tool gets the same."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import zoo

REVIEWS = Path(__file__).parents[2] / "tests" / "data" / "reviews.txt"
TOKENS = 128
# Of timm's models.
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

Samples = list[tuple[Any, ...]]


def read(folder: Path, name: str, role: str) -> Samples:
    """``role`` is ``calibration`` or ``evaluation``; ``expected`` gives the float model's output for the latter."""
    with np.load(folder / f"{name}.npz") as stored:
        return list(zip(*(stored[key] for key in sorted(stored) if key.startswith(role)), strict=True))


def as_taken_by(path: Path, sample: Any) -> Any:
    """A file named ``camera`` takes the pixels that a photograph's sample was made from."""
    if path.stem != "camera":
        return sample
    return (np.ascontiguousarray(((np.transpose(sample[0], (0, 2, 3, 1)) * STD + MEAN) * 255).round(), np.uint8),)


def write(folder: Path, name: str) -> None:
    import torch

    entry = zoo.MODELS[name]
    make = {"embedding": _sentences, "text": _sentences, "speech": _speech}.get(entry.kind, photographs)
    calibration, evaluation = make(entry)
    module = zoo.load(entry)
    with torch.no_grad():
        expected = [(module(*map(torch.as_tensor, sample)).numpy(),) for sample in evaluation]
    roles = {"calibration": calibration, "evaluation": evaluation, "expected": expected}
    arrays: dict[str, Any] = {
        f"{role}_{index}": np.stack(column)
        for role, samples in roles.items()
        for index, column in enumerate(zip(*samples, strict=True))
    }
    np.savez(folder / f"{name}.npz", operations=_operations(module, evaluation[0]), **arrays)


def operations(folder: Path, name: str) -> float:
    with np.load(folder / f"{name}.npz") as stored:
        return float(stored["operations"])


def _operations(module: Any, sample: tuple[Any, ...]) -> int:
    """Multiplications and additions in the matrix products and convolutions of the model, as it is written."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(*map(torch.as_tensor, sample))
    return counter.get_total_flops()


def reviews(entry: zoo.Entry) -> Samples:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(entry.source)
    lines = REVIEWS.read_text().splitlines()
    encoded = (tokenizer(line, padding="max_length", max_length=TOKENS, return_tensors="np") for line in lines)
    return [(item["input_ids"], item["attention_mask"]) for item in encoded]


def _sentences(entry: zoo.Entry) -> tuple[Samples, Samples]:
    samples = reviews(entry)
    return samples[:1], samples[::3]


def _speech(entry: zoo.Entry) -> tuple[Samples, Samples]:
    import soundfile
    from transformers import AutoFeatureExtractor

    from etx_plugin_hub.model import BUILTIN

    extractor = AutoFeatureExtractor.from_pretrained(entry.source)
    clips = [soundfile.read(path) for path in sorted(BUILTIN.glob("*.flac"))]
    samples: Samples = [
        (extractor(sound, sampling_rate=rate, return_tensors="np").input_features,) for sound, rate in clips
    ]
    return samples[:1], samples


def photographs(entry: zoo.Entry) -> tuple[Samples, Samples]:
    """Three crops of each photograph that scikit-image and scikit-learn ship. No photograph has both roles."""
    from PIL import Image
    from skimage import data
    from sklearn.datasets import load_sample_images

    mean, spread = (MEAN, STD) if entry.kind == "timm" else (0.5, 0.5)

    def crops(*photographs: Any) -> Samples:
        found: Samples = []
        for pixels in photographs:
            rows, columns = pixels.shape[0] // 3, pixels.shape[1] // 3
            for part in (pixels, pixels[:-rows, :-columns], pixels[rows:, columns:]):
                scaled = (np.asarray(Image.fromarray(part).resize((224, 224))) / 255 - mean) / spread
                found.append((np.ascontiguousarray(scaled.transpose(2, 0, 1)[None], dtype=np.float32),))
        return found

    china, flower = load_sample_images().images
    return crops(data.astronaut(), data.coffee(), data.rocket(), china), crops(data.chelsea(), flower)
