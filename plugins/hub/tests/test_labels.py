"""Labels as people have them, and raw data for a model that brings its preprocessing."""

import cProfile
import json
import pstats
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import etx
from etx_plugin_hub import load_samples
from etx_plugin_hub.readers import imagenet, sources
from etx_plugin_hub.readers.columns import Wanted

NAMED = sources.Source("audio", (".wav",), lambda file, *_: [file.stem])
SAID = {"a": "Café, please.", "b": "No"}
ROWS = {("Good, and cheap",): "positive", ("Bad",): "negative"}
FACTORY = """
import etx, numpy, torch

def model():
    brightest = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()).eval()
    pixels = lambda image: numpy.asarray(image.resize((2, 2)), "float32").transpose(2, 0, 1)
    return etx.Model(brightest, (torch.rand(4, 3, 2, 2),), preprocess=pixels, class_names=["red", "green", "blue"])
"""


@pytest.fixture
def read(tmp_path):
    """``read(source, kind, files)`` writes the files, and gives each item with its label."""

    def run(source, kind, files, column=None, path=""):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found = list(source.items(tmp_path / path, context := etx.Context(), kind, column))
        assert not context.warnings
        return found

    return run


@pytest.mark.parametrize(
    "files",
    [
        {"x/a.txt": "Café,\r\nplease.\r\n".encode("utf-16"), "x/b.wav.TXT": "\ufeffNo\n", "x/README.txt": "Hello"},
        {"x/1-2.trans.txt": "a Café, please.\n\nb No\n"},
        {"transcripts.txt": "x\\a.wav\tCafé, please.\nb.wav | No"},
        {"metadata.csv": 'file_name;speaker;transcription\nx/a.wav;1;"Cafe\u0301, please."\nb;2;No\n'},
        {"list.jsonl": "".join(json.dumps({"path": f"./x/{k}.wav", "text": v}) + "\n" for k, v in SAID.items())},
    ],
)
def test_transcripts(read, files):
    assert dict(read(NAMED, "text", {"x/a.wav": "", "x/b.wav": "", **files})) == SAID


@pytest.mark.parametrize(
    ("kind", "files", "words"),
    [
        ("text", {}, "needs transcripts"),
        ("text", {"a.txt": "Yes"}, "b.wav has no transcript: there are 1 labels for 2 files"),
        ("text", {"a.txt": "Yes", "b.txt": " \n"}, "b.txt is empty"),
        ("text", {"a.txt": "Yes", "b.txt": "No", "c.txt": "So"}, "c.txt has no recording"),
        ("text", {"metadata.csv": "file,text\na,Yes\nb,No\nc,So"}, "a label for c, and there is no such file"),
        ("text", {"metadata.csv": "file,text\na,Yes\nb,No\na,So"}, "two labels for a"),
        ("classes", {"labels.csv": "file,label\na,cat"}, "b.wav has no row in labels.csv"),
        ("classes", {"cat/c.wav": ""}, "a.wav has no class folder"),
        ("classes", {}, "needs labels"),
    ],
)
def test_labels_that_do_not_match_the_files(read, kind, files, words):
    with pytest.raises(etx.UsageError, match=words):
        read(NAMED, kind, {"a.wav": "", "b.wav": "", **files})


@pytest.mark.parametrize(
    ("files", "column"),
    [
        ({"a.csv": 'id,Label,text\n1,positive,"Good, and cheap"\n\n2, negative ,Bad\n'}, None),
        ({"a.tsv": "sentence\tsentiment\nGood, and cheap\tpositive\nBad\tnegative"}, None),
        ({"a.csv": "Reviews\n\ntext;label;mood\nGood, and cheap;1;positive\nBad;0;negative"}, "mood"),
        ({"a.jsonl": "".join(json.dumps({"text": k[0], "label": v}) + "\n" for k, v in ROWS.items())}, None),
        ({"positive/1.txt": "Good, and cheap", "negative/1.txt": "Bad"}, None),
    ],
)
def test_labelled_texts(read, files, column):
    assert dict(read(sources.of_texts(Wanted()), "classes", files, column)) == ROWS


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.csv": "text,mood\nGood,1"}, "label_column=NAME. The columns are: text, mood"),
        ({"a.csv": "text,label\nGood,1\nBad,\n"}, "'Bad' of .* has no label"),
        ({"a.jsonl": '{"text": "Good", "label": 0}\n{"text": "Bad"}'}, "'Bad' of .* has no label"),
        ({"a.jsonl": '{"text": "Good", "label": [0, 1]}'}, "Line 1 of .* several labels"),
        ({"a.txt": "Good"}, "has only texts"),
    ],
)
def test_texts_without_labels(read, files, words):
    with pytest.raises(etx.UsageError, match=words):
        read(sources.of_texts(Wanted()), "classes", files)


def test_any_first_part_has_every_class_and_so_has_every_second_sample(read):
    table = "text,label\n" + "".join(f"Number {n},{n // 20}\n" for n in range(40))
    folders = {f"{n // 20}/{n}.wav": "" for n in range(40)}
    for found in (
        read(sources.of_texts(Wanted()), "classes", {".t/a.csv": table}, path=".t/a.csv"),
        read(NAMED, "classes", folders),
    ):
        labels = [label for _, label in found]
        assert [labels[:count].count("0") for count in (2, 4, 10)] == [1, 2, 5]
        assert set(labels[::2]) == {"0", "1"}


def test_imagenets_folders():
    names = ["tench, Tinca tinca", *[""] * 998, "toilet tissue"]
    assert [imagenet.class_of(label, names) for label in ("n02123045", "n00000000", "cat")] == [281, "n00000000", "cat"]
    assert imagenet.class_of("n02123045", ["a", "b"]) == "n02123045"


def test_photographs_in_class_folders_for_a_model_of_ones_own(tmp_path):
    for number, (folder, colour) in enumerate([("Red", "red")] * 2 + [("blue", "blue")] * 2 + [("green", "red")]):
        (tmp_path / "set" / folder).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5, 4), colour).save(tmp_path / "set" / folder / f"{number}.png")
    (tmp_path / "m.py").write_text(FACTORY)
    given = {"recipe": etx.ExportRecipe(), "evaluation": tmp_path / "set", "metrics": ["accuracy"]}
    found = etx.export(f"{tmp_path}/m.py:model", **given).manifest["verification"]["metrics"]["accuracy"]
    assert (found["float"], found["program"], found["samples"]) == (0.8, 0.8, 5)
    (tmp_path / "set" / "blue").rename(tmp_path / "set" / "teal")
    with pytest.raises(etx.UsageError, match="The label teal is not one of the model's"):
        etx.export(f"{tmp_path}/m.py:model", **given)


@pytest.mark.parametrize("folder", ["{0}/{0}/", ""], ids=["nested", "flat"])
def test_the_work_for_librispeech_grows_as_its_size(read, tmp_path, folder):
    def calls(chapters):
        names = {n: [f"{n}-1-{k}" for k in range(10)] for n in range(chapters)}
        files = {f"{chapters}/{folder.format(n)}{name}.wav": "" for n in names for name in names[n]}
        for n, own in names.items():
            files[f"{chapters}/{folder.format(n)}{n}-1.trans.txt"] = "".join(f"{name} SAY {name}\n" for name in own)
        found = read(NAMED, "text", files, path=str(chapters))
        assert dict(found) == {name: f"SAY {name}" for own in names.values() for name in own}
        with cProfile.Profile() as profile:
            list(NAMED.items(tmp_path / str(chapters), etx.Context(), "text", None))
        return pstats.Stats(profile).total_calls

    assert calls(40) < 5 * calls(10)


def test_no_recording_is_scored_against_words_that_were_cut_off(tmp_path):
    for name, seconds in (("short", 1), ("long", 70)):
        soundfile.write(tmp_path / f"{name}.wav", np.zeros(100 * seconds), 100)
        (tmp_path / f"{name}.txt").write_text(name)
    found = list(sources.of_audio(100).items(tmp_path, context := etx.Context(), "text", None))
    assert {label: len(waveform) for waveform, label in found} == {"short": 100, "long": 7000}
    assert [label for _, label in sources.within(found, 6500, "", context)] == ["short"]
    assert "more than the model's 6,500 values were left out" in context.warnings[0]
    with pytest.raises(etx.UsageError, match="Every recording"):
        list(sources.within(found, 50, "", context))


def test_text_and_recordings_for_a_model_of_ones_own(tmp_path, monkeypatch):
    def samples(path, preprocess, shape, scored_as=None, **options):
        model = etx.Model(None, preprocess=preprocess, reader_options=options)
        return list(load_samples(Path(path), model, [{"name": "x", "shape": shape}], etx.Context(), scored_as))

    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("id,line\n1,abc\n2,de\n3,f\n")
    batches = samples("a.csv", lambda text: {"x": [len(text)], "more": 0}, [2, 1], text_column="line")
    assert [batch["x"].tolist() for batch in batches] == [[[3], [2]], [[1], [1]]]
    with pytest.raises(etx.UsageError, match="preprocess must give x"):
        samples("a.csv", lambda text: {"y": [1]}, [2, 1], text_column="line")
    soundfile.write("b.wav", np.zeros(80), 8000)
    Path("b.txt").write_text("Hush")
    (sample,) = samples("b.wav", torch.from_numpy, [1, 160], "text", sampling_rate=16_000)
    assert (sample.inputs["x"].shape, sample.labels) == ((1, 160), ("Hush",))
    with pytest.raises(etx.UsageError, match="sampling_rate"):
        samples("b.wav", torch.from_numpy, [1, 160])
