"""Audio, as one channel at the model's rate."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import resample_poly

import etx

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
# No more of a file is read: a sample is one input of the model.
MAX_SECONDS = 60
MAX_RECORDING_SECONDS = 4 * 3600


def _next_part(file: soundfile.SoundFile) -> np.ndarray:
    return file.read(MAX_SECONDS * file.samplerate, "float32", always_2d=True).mean(1)


def read(path: Path, rate: int, whole: bool = False) -> Iterator[np.ndarray]:
    """One waveform: the start of the file, or the ``whole`` of it."""
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            if whole and file.frames > MAX_RECORDING_SECONDS * file.samplerate:
                raise etx.UsageError(
                    f"{path} is over the limit of {MAX_RECORDING_SECONDS // 3600} hours.",
                    "Split it.",
                    code="over-limit",
                )
            parts = [_next_part(file)]
            while whole and parts[-1].size:
                parts.append(_next_part(file))
            waveform = np.concatenate(parts)
            common = math.gcd(rate, file.samplerate)
            up, down = rate // common, file.samplerate // common
    except (OSError, soundfile.SoundFileError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise etx.UsageError(
            f"{path} is not readable audio: {cause}.", "Remove it, or save it as WAV.", code="bad-samples"
        ) from error
    if not waveform.size:
        raise etx.UsageError(f"{path} holds no sound.", "Remove it.", code="bad-samples")
    yield waveform if up == down else resample_poly(waveform, up, down).astype(np.float32)
