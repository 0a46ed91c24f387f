"""Metrics of programs that generate, against transformers and jiwer."""

from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import torch
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_decoder.py"
TEXTS = ["The river rose in the night, and by morning the road was gone.", "She came home."]


@pytest.fixture
def metrics(cli):
    def run(model, recipe, *flags):
        task = ("-M", f"task={model.task}", "-M", "context=40")
        return cli("export", model.name, *task, "-r", recipe, "-o", "a.pte", "--json", *flags).json["verification"]

    return lambda *arguments: run(*arguments)["metrics"]


def perplexity(losses_and_counts):
    losses, counts = zip(*losses_and_counts, strict=True)
    return np.exp(np.average(losses, weights=counts))


def test_perplexity_is_of_every_token(tiny, metrics):
    model = tiny("llama", num_hidden_layers=1)
    Path("a.txt").write_text("\n".join(TEXTS))
    found = metrics(model, "xnnpack/fp32", "--eval", "a.txt", "--metric", "perplexity")["perplexity"]
    tokens = [torch.tensor([model.tokenizer(text)["input_ids"][:40]]) for text in TEXTS]
    expected = perplexity((model.model(ids, labels=ids).loss.item(), ids.numel() - 1) for ids in tokens)
    assert [found["float"], found["program"]] == pytest.approx([expected] * 2, rel=1e-4)


def test_wer_is_of_the_text_that_the_saved_program_generates(tiny, metrics, cli):
    """The second recording is longer than a window. The transcripts are what the float model says of the first."""
    model, names = tiny("whisper"), ["set/a", "set/b"]
    Path("set").mkdir()
    for name, seconds in zip(names, (1, 2), strict=True):
        soundfile.write(f"{name}.wav", torch.randn(16_000 * seconds) / 9, 16_000)
    features = model.extractor(soundfile.read("set/a.wav")[0], sampling_rate=16_000, return_tensors="pt")
    said = model.tokenizer.decode(model.greedy(features["input_features"], 39), skip_special_tokens=True)
    said = " ".join(filter(str.isprintable, said.split()))
    for name in names:
        Path(f"{name}.txt").write_text(said)
    found = metrics(model, "xnnpack/int8-dynamic", "--eval", "set", "--metric", "wer", "--max-kl", "9")["wer"]
    heard = [cli("generate", "a.pte", "--audio", f"{name}.wav", "--json").json["text"] for name in names]
    plain = [" ".join(BasicTextNormalizer()(text).split()) for text in (said, said, *heard)]
    assert found["program"] == jiwer.wer(plain[:2], plain[2:]) != found["float"]


@pytest.mark.slow
def test_a_decoder_with_an_encoder_is_scored_on_the_right_text(tiny, metrics):
    model = tiny("bart")
    Path("a.tsv").write_text("text\ttarget\n" + "\n".join(map("\t".join, (TEXTS, TEXTS[::-1]))))
    Path("m.py").write_text("def words(texts, labels): return sum(len(label.split()) for label in labels)")
    found = metrics(model, "xnnpack/fp32", "--eval", "a.tsv", "--metric", "perplexity", "--metric", "m.py:words")
    tokens = [torch.tensor([model.tokenizer(text)["input_ids"][:40]]) for text in TEXTS]
    losses = ((model.model(a, labels=b).loss.item(), b.numel()) for a, b in (tokens, tokens[::-1]))
    assert found["perplexity"]["program"] == pytest.approx(perplexity(losses), rel=1e-4)
    assert found["words"]["program"] == 16


def test_a_decoder_of_ones_own_needs_no_labels_and_has_no_classes(cli):
    export = ("export", f"{EXAMPLE}:model", "-r", "xnnpack/fp32", "-o", "a.pte", "--json", "--metric")
    found = cli(*export, "perplexity").json["verification"]["metrics"]["perplexity"]
    assert 100 < found["float"] == pytest.approx(found["program"], rel=1e-4)
    cli(*export, "accuracy").assert_error(2, "accuracy does not apply to a model that generates")
