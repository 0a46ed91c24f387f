"""Audio, as one channel at the model's rate."""

from __future__ import annotations

import errno
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import etx

if TYPE_CHECKING:
    import av

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
# No more of a file is read: a sample is one input of the model.
MAX_SECONDS = 60
MAX_RECORDING_SECONDS = 4 * 3600
# FFmpeg tells a format by a file's content, and some others, such as playlists, would make it open further files.
_FORMATS = "wav,w64,flac,ogg,mp3,aiff,au,caf,nistsphere"


def read(path: Path, rate: int, whole: bool = False) -> Iterator[np.ndarray]:
    """One waveform: the start of the file, or the ``whole`` of it."""
    most, content = (MAX_RECORDING_SECONDS if whole else MAX_SECONDS) * rate, bytearray()
    for block in blocks(path, rate):
        content += block.data
        if len(content) > most * block.itemsize:
            if not whole:
                break
            raise etx.UsageError(
                f"{path} is over the limit of {MAX_RECORDING_SECONDS // 3600} hours.", "Split it.", code="over-limit"
            )
    yield np.frombuffer(content, np.float32)[:most]


def blocks(path: Path, rate: int) -> Iterator[np.ndarray]:
    """The whole file, a second at a time. Its header's length is not believed: a pipe or a join leaves it wrong."""
    import av  # It loads FFmpeg, which only audio should cost.

    is_empty = True
    try:
        # The files that were joined may differ in their rates and channels.
        for _, frames in itertools.groupby(_frames(path), lambda f: (f.format.name, f.layout.name, f.sample_rate)):
            resampler = av.AudioResampler("flt", rate=rate, frame_size=rate)
            for part in itertools.chain.from_iterable(map(resampler.resample, itertools.chain(frames, [None]))):
                block, is_empty = part.to_ndarray().reshape(part.samples, -1).mean(1), False
                if not np.isfinite(block).all():
                    raise etx.UsageError(f"{path} has values that are not finite.", "Remove it.", code="bad-samples")
                yield block
    except (OSError, av.FFmpegError) as error:
        raise etx.UsageError(
            f"{path} is not readable audio: {error.strerror}.", "Remove it, or save it as WAV.", code="bad-samples"
        ) from error
    if is_empty:
        raise etx.UsageError(f"{path} holds no sound.", "Remove it.", code="bad-samples")


def _frames(path: Path) -> Iterator[av.AudioFrame]:
    import av

    # Before PyAV 19, which needs Python 3.12, a tag that is not UTF-8 is an error by default.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    with av.open(f"file:{path}", "r", container_options={"format_whitelist": _FORMATS}, **lenient) as file:
        if file.format.name == "wav" and path.is_file():
            _check_not_joined(path)
        if not file.streams.audio:
            return
        # FFmpeg passes over a damaged part of a FLAC. Its header gives the length exactly, if at all.
        missing = (file.streams.audio[0].duration or 0) if file.format.name == "flac" else 0
        for packet in file.demux(file.streams.audio[0]):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                if file.format.name != "mp3":  # In joined MP3s, each part's tags lie between the frames.
                    raise
                continue
            for frame in frames:
                frame.pts = None  # Each joined part may count its time anew.
                missing -= frame.samples
                yield frame
    if missing > 0:
        raise OSError(errno.EIO, "a part of it is damaged or missing")


def _check_not_joined(path: Path) -> None:
    """No decoder reads past the first of several WAV files."""
    with path.open("rb") as file:
        file.seek(8 + int.from_bytes(file.read(8)[4:], "little"))
        if file.read(4) == b"RIFF":
            raise etx.UsageError(
                f"{path} is several WAV files, one after another.", "Join them with an audio tool.", code="bad-samples"
            )
