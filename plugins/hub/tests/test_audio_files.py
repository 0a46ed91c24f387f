"""A recording is read whole, however it was written, and in little memory."""

import io
import os
import struct
import threading
import tracemalloc

import av
import numpy as np
import pytest
import soundfile

import etx
from etx_plugin_hub.generating.windows import windows, windows_of_blocks
from etx_plugin_hub.model import BUILTIN
from etx_plugin_hub.readers import audio

CODECS = {"mp3": "libmp3lame", "flac": "flac", "wav": "pcm_s16le", "ogg": "libopus"}


def tone(rate, seconds=1, pitch=440):
    return np.sin(np.arange(rate * seconds) / rate * 2 * np.pi * pitch) / 2


def pitch_of(second):
    return int(np.abs(np.fft.rfft(second, 16_000)).argmax())


class Pipe:
    """A writer cannot go back in it to put the length in its header."""

    def __init__(self):
        self.content = b""

    def write(self, part):
        self.content += part


def encoded(kind, waveform, rate, is_piped=False):
    """As FFmpeg writes it, with tags."""
    target = Pipe() if is_piped else io.BytesIO()
    with av.open(target, "w", kind) as file:
        file.metadata["title"] = "A part"
        stream = file.add_stream(CODECS[kind], rate, {"flags": "+qscale"} if kind == "mp3" else {}, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32(waveform)[None], "flt", "mono")
        frame.sample_rate = rate
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return target.content if is_piped else target.getvalue()


def whole(path, content):
    path.write_bytes(content)
    (waveform,) = audio.read(path, 16_000, whole=True)
    return waveform


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.wav", 16000, 1), ("a.WAV", 8000, 2), ("a.flac", 44100, 3)])
def test_audio_at_any_rate(tmp_path, name, rate, channels):
    soundfile.write(tmp_path / name, np.stack([tone(rate)] * channels, 1), rate)
    (waveform,) = audio.read(tmp_path / name, 16000)
    np.testing.assert_allclose(waveform[200:-200], tone(16000)[200:-200], atol=0.005)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT", "DOUBLE", "ULAW"])
def test_the_values_are_those_of_libsndfile(tmp_path, subtype):
    soundfile.write(tmp_path / "a.wav", np.stack([tone(16_000), tone(16_000, pitch=90)], 1), 16_000, subtype)
    (waveform,) = audio.read(tmp_path / "a.wav", 16_000)
    np.testing.assert_array_equal(waveform, soundfile.read(tmp_path / "a.wav", dtype="float32")[0].mean(1))


@pytest.mark.parametrize("kind", CODECS)
def test_a_file_that_was_written_to_a_pipe(tmp_path, kind):
    """Noise takes more bits than what follows it, so a length that is guessed from the start is too short."""
    sound = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 16_000), np.zeros(128_000), tone(16_000)])
    waveform = whole(tmp_path / f"a.{kind}", encoded(kind, sound, 16_000, is_piped=True))
    assert len(sound) <= len(waveform) < len(sound) + 2000
    assert pitch_of(waveform[-16_000:]) == 440


@pytest.mark.parametrize("kind", ["mp3", "ogg", "flac"])
@pytest.mark.parametrize("rates", [(16_000, 16_000, 16_000), (48_000, 16_000, 24_000)])
def test_files_that_were_joined(tmp_path, kind, rates):
    pitches, tag = (300, 500, 700), b"TAG".ljust(128, b"\0") * (kind == "mp3")
    parts = [encoded(kind, tone(rate, 3, pitch), rate) + tag for rate, pitch in zip(rates, pitches, strict=True)]
    waveform = whole(tmp_path / f"a.{kind}", b"".join(parts))
    assert len(waveform) / 16_000 == pytest.approx(9, abs=0.3)
    assert tuple(pitch_of(waveform[second * 16_000 :][:16_000]) for second in (1, 4, 7)) == pitches


def test_joined_mp3s_with_a_picture_in_their_tags(tmp_path):
    picture = (BUILTIN / "cat.jpg").read_bytes()
    tag = b"ID3\3\0\0" + bytes(len(picture) >> shift & 127 for shift in (21, 14, 7, 0)) + picture
    waveform = whole(tmp_path / "a.mp3", b"".join(tag + encoded("mp3", tone(16_000, 3, p), 16_000) for p in (300, 700)))
    assert len(waveform) / 16_000 == pytest.approx(6, abs=0.5)
    assert [pitch_of(waveform[16_000:32_000]), pitch_of(waveform[-32_000:-16_000])] == [300, 700]


def test_a_wav_whose_header_has_no_length_and_one_that_was_joined(tmp_path):
    content = encoded("wav", tone(16_000), 16_000)
    place = content.index(b"data") + 4
    assert len(whole(tmp_path / "a.wav", content[:place] + bytes(4) + content[place + 4 :])) == 16_000
    with pytest.raises(etx.UsageError, match="several WAV files"):
        whole(tmp_path / "a.wav", content * 2)


@pytest.mark.skipif(os.name != "posix", reason="It needs a named pipe.")
@pytest.mark.parametrize("kind", CODECS)
def test_a_pipe_is_read_as_it_comes(tmp_path, kind):
    os.mkfifo(path := tmp_path / "pipe")
    content = encoded(kind, tone(16_000, 3), 16_000, is_piped=True)
    threading.Thread(target=path.write_bytes, args=[content], daemon=True).start()
    assert sum(map(len, audio.blocks(path, 16_000))) == pytest.approx(48_000, abs=2000)


def test_a_tag_in_a_legacy_code_page(tmp_path):
    content = encoded("wav", tone(16_000), 16_000)
    assert b"A part" in content
    assert len(whole(tmp_path / "a.wav", content.replace(b"A part", "À part".encode("cp1252")))) == 16_000


def test_a_damaged_flac_is_not_cut_short(tmp_path):
    content = bytearray(encoded("flac", np.random.default_rng(0).uniform(-0.5, 0.5, 160_000), 16_000))
    content[100_000:120_000] = bytes(20_000)
    with pytest.raises(etx.UsageError, match="not readable audio"):
        whole(tmp_path / "a.flac", content)


@pytest.mark.parametrize("content", ["not sound", "ffconcat version 1.0\nfile b.wav\n"])
def test_unreadable_audio_is_named(tmp_path, content):
    soundfile.write(tmp_path / "b.wav", tone(8000), 8000)
    with pytest.raises(etx.UsageError, match="a.wav is not readable audio"):
        whole(tmp_path / "a.wav", content.encode())


def test_a_long_recording_takes_little_memory(tmp_path):
    count = 600 * 16_000
    with (tmp_path / "a.wav").open("wb") as file:
        form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, 16_000, 32_000, 2, 16)
        file.write(
            struct.pack("<4sI4s", b"RIFF", 36 + 2 * count, b"WAVE") + form + struct.pack("<4sI", b"data", 2 * count)
        )
        file.truncate(44 + 2 * count)
    tracemalloc.start()
    try:
        assert sum(map(len, windows_of_blocks(audio.blocks(tmp_path / "a.wav", 16_000), 160_000, 16_000))) == count
        assert tracemalloc.get_traced_memory()[1] < count / 2
        (waveform,) = audio.read(tmp_path / "a.wav", 16_000, whole=True)
        assert len(waveform) == count
        assert tracemalloc.get_traced_memory()[1] < 1.2 * waveform.nbytes
    finally:
        tracemalloc.stop()


def test_windows_do_not_depend_on_the_blocks():
    noise = np.random.default_rng(0).uniform(-1, 1, 5000).astype(np.float32)
    found = windows_of_blocks(np.array_split(noise, 37), 800, 100)
    assert [window.tolist() for window in found] == [window.tolist() for window in windows(noise, 800, 100)]
