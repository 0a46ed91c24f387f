"""The metrics of pretrained models, against the libraries' own on the saved program's outputs."""

import csv
import shutil
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import timm
import torch
import transformers as hf
from PIL import Image
from sklearn import metrics as sklearn
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

import etx
from etx_plugin_hub import Generator
from etx_plugin_hub.model import BUILTIN

pytestmark = pytest.mark.slow
REVIEWS = Path(__file__).parent / "data" / "reviews.csv"
SAID = ["HE WAS NOT AN ILL DISPOSED YOUNG MAN", "HE MIGHT EVEN HAVE BEEN MADE AMIABLE HIMSELF"]


@pytest.fixture
def metrics(cli):
    def run(model, recipe, *flags):
        manifest = cli("export", model, "-r", f"xnnpack/{recipe}", "-o", "a.pte", "--json", *flags).json
        found = manifest["verification"]["metrics"]
        return {side: {name: figures[side] for name, figures in found.items()} for side in ("float", "program")}

    return run


def plain(texts):
    return [" ".join(BasicTextNormalizer()(text).split()) for text in texts]


def recordings():
    """Write each recording as it is, and with enough noise that some words are misheard."""
    Path("speech").mkdir()
    for number, said in enumerate(SAID, 1):
        clean = soundfile.read(BUILTIN / f"speech-{number}.flac", dtype="float32")[0]
        for level in (0, 0.7):
            noisy = clean + (level * clean.std() * np.random.default_rng(0).normal(size=len(clean))).astype("float32")
            soundfile.write(f"speech/{number}-{level}.wav", noisy, 16_000, "FLOAT")
            Path(f"speech/{number}-{level}.txt").write_text(said)
            yield noisy, said


def test_an_image_classifier_with_class_folders(metrics, cli):
    """A folder is named by a synonym, a name, or a WordNet id."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform, inputs, labels = timm.data.create_transform(**timm.data.resolve_model_data_config(model)), [], []
    for photo, folder, label in (("cat", "tabby_cat", 281), ("coffee", "Espresso", 967), ("rocket", "n04008634", 744)):
        Path("photos", folder).mkdir(parents=True)
        image = Image.open(BUILTIN / f"{photo}.jpg")
        for number in range(14):
            edge = number * min(image.size) // 50
            part = image.crop((edge, edge // 2, image.width - edge // 2, image.height - edge)).rotate(number * 5)
            part.save(f"photos/{folder}/{number}.png")
            inputs, labels = [*inputs, transform(part)], [*labels, label]
    name, flags = "timm:resnet18.a1_in1k", ("--eval", "photos", "--input", "4x3x224x224")
    found = metrics(name, "int8-static", *flags, "--metric", "accuracy", "--metric", "top5", "--metric", "f1")
    for side, function in (("float", model), ("program", etx.load("a.pte"))):
        scores = torch.cat([function(batch).detach() for batch in torch.stack(inputs + inputs[:2]).split(4)])[:42]
        assert found[side] == {
            "accuracy": sklearn.accuracy_score(labels, scores.argmax(1)),
            "top5": sklearn.top_k_accuracy_score(labels, scores, k=5, labels=range(1000)),
            "f1": sklearn.f1_score(labels, scores.argmax(1), average="macro"),
        }
    shutil.move("photos/Espresso", "photos/expresso")
    outcome = cli("export", name, "-r", "xnnpack/fp32", "-o", "b.pte", *flags, "--metric", "accuracy")
    outcome.assert_error(2, "The label expresso", "Did you mean espresso?")


def test_a_text_classifier_with_a_table(metrics, cli):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    found = metrics(f"hf:{name}", "int8-dynamic", "--eval", REVIEWS, "--metric", "accuracy", "--metric", "f1")
    texts, names = zip(*list(csv.reader(REVIEWS.read_text().splitlines()))[1:], strict=True)
    tokenizer, labels = hf.AutoTokenizer.from_pretrained(name), [label == "positive" for label in names]
    form = {"padding": "max_length", "max_length": 128, "return_tensors": "pt", "return_token_type_ids": False}
    model = hf.AutoModelForSequenceClassification.from_pretrained(name)
    for side, function in (("float", model), ("program", etx.load("a.pte"))):
        answers = [int(function(**tokenizer(text, **form))["logits"].argmax()) for text in texts]
        assert found[side] == {
            "accuracy": sklearn.accuracy_score(labels, answers),
            "f1": sklearn.f1_score(labels, answers),
        }


def test_whisper_with_transcripts(metrics):
    name, (waveforms, said) = "openai/whisper-tiny", zip(*recordings(), strict=True)
    found = metrics(f"hf:{name}", "int8-dynamic", "-M", "task=speech-to-text", "--eval", "speech", "--metric", "wer")
    processor, model = hf.AutoProcessor.from_pretrained(name), hf.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    tokens = [model.generate(**processor(w, sampling_rate=16_000, return_tensors="pt"))[0] for w in waveforms]
    generator = Generator("a.pte")
    assert found["float"]["wer"] == jiwer.wer(
        plain(said), plain(processor.batch_decode(tokens, skip_special_tokens=True))
    )
    assert found["program"]["wer"] == jiwer.wer(plain(said), plain(generator.transcribe(w).text for w in waveforms))


def test_a_ctc_model_with_transcripts(metrics):
    name, (waveforms, said) = "facebook/wav2vec2-base-960h", zip(*recordings(), strict=True)
    found = metrics(f"hf:{name}", "fp32", "--input", "1x56000", "--eval", "speech", "--metric", "wer")
    processor, program = hf.AutoProcessor.from_pretrained(name), etx.load("a.pte")
    padded = (processor(np.pad(w, (0, 56_000 - len(w))), sampling_rate=16_000, return_tensors="pt") for w in waveforms)
    heard = [processor.decode(program(inputs["input_values"])["logits"][0].argmax(-1)) for inputs in padded]
    assert found["program"]["wer"] == jiwer.wer(plain(said), plain(heard)) < 1


def test_a_language_model_misses_its_budget(cli):
    """The weights are only rounded, because fitted ones keep this budget. The limit on KL divergence is lifted."""
    name, passages = "distilbert/distilgpt2", (BUILTIN / "passages.txt").read_text().splitlines()
    flags = ("-M", "task=text-generation", "-M", "context=64", "--max-drop", "perplexity=0.1")
    flags += ("--skip-pass", "common/smooth", "--skip-pass", "common/gptq", "--max-kl", "20")
    flags += ("--eval", BUILTIN / "passages.txt")
    outcome = cli("export", f"hf:{name}", "-r", "xnnpack/int4-grouped", "-o", "a.pte", *flags)
    tokenizer, model = hf.AutoTokenizer.from_pretrained(name), hf.AutoModelForCausalLM.from_pretrained(name)
    tokens = [tokenizer(text, return_tensors="pt")["input_ids"][:, :64] for text in passages]
    loss = np.average([model(ids, labels=ids).loss.item() for ids in tokens], weights=[t.numel() - 1 for t in tokens])
    outcome.assert_error(3, f"in float {np.exp(loss):.4g}", "the budget is 0.1")
    assert not list(Path().glob("a.pte*"))
