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


def read(path: Path, rate: int) -> Iterator[np.ndarray]:
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            waveform = file.read(MAX_SECONDS * file.samplerate, "float32", always_2d=True).mean(1)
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
