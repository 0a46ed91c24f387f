"""The user's metrics: their figures against the libraries', their labels, and their budgets."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn

import etx
from etx.errors import UsageError
from etx_builtins.metrics.classes import Classes
from etx_builtins.metrics.outputs import text_entry
from etx_builtins.metrics.resolve import resolve
from etx_builtins.metrics.scores import Scores

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu"]
MODEL = f"""
import etx, torch

def model():
    torch.manual_seed(0)
    return etx.Model(torch.nn.Linear(5, 7).eval(), (torch.ones(4, 5),), class_names={NAMES})

def margin(outputs, labels):
    return outputs.gather(1, labels[:, None]).mean()
"""
COARSE = """
@hook
def transform_graph(name, program, context):
    import torch
    for key, weight in program.state_dict.items():
        program.state_dict[key] = torch.nn.Parameter((weight * 3).round() / 3)
    return program

@hook
def get_supported_metrics():
    return [etx.MetricSpec("wrong", "Wrong answers", "classes", higher_is_better=False)]

@hook
def compute_metric(name, predictions, labels):
    return (predictions.argmax(1) != labels).sum()
"""


@pytest.fixture
def data(tmp_path):
    """42 rows, which leave a last batch of two, labelled as the float model sees all but the last three."""
    (tmp_path / "m.py").write_text(MODEL)
    exec(MODEL, scope := {})
    module, rows = scope["model"]().module, torch.randn(42, 5)
    labels = module(rows).argmax(1)
    labels[-3:] = (labels[-3:] + 1) % 7
    np.savez(tmp_path / "a.npz", input=rows, labels=np.array(NAMES)[labels])
    return module, rows, labels


@pytest.fixture
def export(acme, cli, data):
    acme(COARSE)
    usual = ("export", "m.py:model", "-r", "acme/fp32", "-o", "a.pte", "--min-sqnr", "-20")
    return lambda *flags: cli(*usual, *flags)


def test_figures_are_the_libraries_own(export, cli, data):
    module, rows, labels = data
    names = ("accuracy", "top5", "f1", "cosine", "acme/wrong", "m.py:margin", "score.py:score")
    flags = ("--eval", "a.npz", "--json", "--max-drop", "top5=0.5", *(f"--metric={name}" for name in names))
    Path("score.py").write_text("def score(y_true, y_pred): return y_true.sum()")
    manifest = export(*flags).json
    found, program = manifest["verification"]["metrics"], etx.load("a.pte")
    actual = torch.cat([program(batch) for batch in torch.cat([rows, rows[:2]]).split(4)])[:42]
    for side, outputs in (("float", module(rows).detach()), ("program", actual)):
        assert {name: figures[side] for name, figures in found.items()} == pytest.approx(
            {
                "accuracy": sklearn.accuracy_score(labels, outputs.argmax(1)),
                "top5": sklearn.top_k_accuracy_score(labels, outputs, k=5, labels=range(7)),
                "f1": sklearn.f1_score(labels, outputs.argmax(1), average="macro"),
                "cosine": float(torch.cosine_similarity(outputs, module(rows).detach()).mean()),
                "acme/wrong": int((outputs.argmax(1) != labels).sum()),
                "margin": float(outputs[range(42), labels].mean()),
                "score": int(labels.sum()),
            }
        )
    accuracy = found["accuracy"]
    assert accuracy["program"] < accuracy["float"] == 39 / 42
    assert accuracy["interval"][0] < accuracy["program"] < accuracy["interval"][1]
    assert (accuracy["samples"], round(accuracy["drop"] * 42)) == (42, found["acme/wrong"]["drop"])
    assert "samples-ignored" not in manifest["warning_codes"]
    assert f"float 0.9286, program {accuracy['program']:.4g} (95% interval" in cli("inspect", "a.pte").out


def test_the_cache_follows_labels_and_functions(export, data):
    module, rows, _ = data
    flags = ("--eval", "a.npz", "--json", "--metric", "accuracy", "--metric", "score.py:score")
    Path("score.py").write_text("def score(outputs): return 1")
    assert [export(*flags).json["cached"] for _ in range(2)] == [False, True]
    Path("score.py").write_text("def score(outputs): return -1")
    assert export(*flags).json["verification"]["metrics"]["score"]["float"] == -1
    np.savez("a.npz", input=rows, labels=module(rows).argmax(1))
    assert export(*flags).json["verification"]["metrics"]["accuracy"]["float"] == 1


def test_a_missed_budget_exits_with_3_and_writes_nothing(export):
    outcome = export("--eval", "a.npz", "--max-drop", "accuracy=0.01", "--json")
    outcome.assert_error(3, "accuracy is", "0.9286", "42 evaluation samples", "the budget is 0.01")
    assert json.loads(outcome.out)["error"]["code"] == "over-budget"
    assert not list(Path().glob("a.pte*"))


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (["ant"] * 41 + ["yak"], ["sample 10 of b.npz", "The label yak", "ant, bee"]),
        ([1] * 41, ["41 labels for 42 samples"]),
        ([1] * 41 + [7], ["The label 7", "from 0 to 6"]),
        (np.eye(7)[[1] * 42], ["one-hot"]),
        (None, ["accuracy needs labels"]),
    ],
)
def test_bad_labels_are_named_before_any_pass_runs(acme, cli, data, labels, words):
    acme("@hook\ndef transform_graph(name, program, context): raise SystemError")
    np.savez("b.npz", input=data[1], **({} if labels is None else {"labels": labels}))
    flags = ("-r", "acme/fp32", "-o", "a.pte", "--eval", "b.npz", "--metric", "accuracy")
    cli("export", "m.py:model", *flags).assert_error(2, *words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--metric", "acuracy"], "Did you mean accuracy?"),
        (["--metric", "wrong"], "Did you mean acme/wrong?"),
        (["--metric", "none.py:score"], "none.py does not exist"),
        (["--metric", "m.py:margins"], "Did you mean margin?"),
        (["--metric", "m.py:model"], "takes 0 arguments"),
        (["--max-drop", "accuracy=1%"], "accuracy=0.01"),
        (["--max-drop", "wer=-0.1"], "Give a number from 0"),
        (["--metric", "f1", "--no-verify"], "verification off"),
    ],
)
def test_bad_metrics_are_refused_before_the_model_is_loaded(acme, cli, data, flags, words):
    acme(COARSE)
    cli("export", "absent.py:model", "-r", "acme/fp32", "-o", "a.pte", *flags).assert_error(2, words)


def test_a_limit_takes_arrays_from_every_class_folder(export, data):
    for number, row in enumerate(data[1][:12]):
        Path("set", NAMES[number // 4]).mkdir(parents=True, exist_ok=True)
        np.save(Path("set", NAMES[number // 4], f"{number}.npy"), row[None])
    Path("score.py").write_text("def classes(outputs, labels): return len(set(labels.tolist()))")
    outcome = export("--eval", "set", "--max-samples", "3", "--metric", "score.py:classes")
    assert "float 3, program 3" in outcome.out
    assert "on 3 samples; too few samples to tell" in outcome.out


def test_labelled_batches_of_tokens_in_python(portable):
    """The last batch is short, and each row has places that do not count."""
    module, tokens = torch.nn.Embedding(6, 6).eval(), torch.randint(6, (5, 4))
    logits = module(tokens).detach()
    labels = logits.argmax(2).index_fill(1, torch.tensor([0]), -100)
    labels[0, 1] = (labels[0, 1] + 1) % 6
    batches = (etx.Labelled(*batch) for batch in zip(tokens.split(2), labels.split(2), strict=True))
    with pytest.warns(etx.EtxWarning, match=r"too few samples \(5\)"):
        result, _ = portable(module, (tokens[:2],), evaluation=batches, metrics="perplexity", max_drop={"accuracy": 0})
    found = result.manifest["verification"]["metrics"]
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:])
    assert found["perplexity"]["program"] == pytest.approx(float(loss.exp()))
    assert found["accuracy"]["program"] == pytest.approx(float((logits.argmax(2) == labels)[:, 1:].float().mean()))
    with pytest.raises(UsageError, match="accuracy needs labels"):
        portable(module, (tokens[:2],), evaluation=iter([(tokens[:2],)]), metrics=["accuracy"])
    with pytest.raises(UsageError, match="3 labels for 2 rows"):
        portable(module, (tokens[:2],), evaluation=[etx.Labelled(tokens[:2], labels[:3])], metrics=["accuracy"])


def test_a_drop_is_in_each_metrics_bad_direction():
    def error(outputs): ...

    def loss(outputs): ...

    loss.higher_is_better = False
    metrics = resolve(["accuracy", "wer", "perplexity", loss, error], {"accuracy": 0.01})
    assert [metric.drop(3, 2) for metric in metrics] == [1, -1, -1, -1, 1]
    assert [metric.drop(2, 3) for metric in metrics] == [-1, 1, 1, 1, 1]
    assert metrics[0].allows(0.98 - 0.97)
    assert not metrics[0].allows(0.0101)


@pytest.mark.parametrize(("words", "is_enough"), [(5, False), (12, True)])
def test_samples_that_all_agree_prove_a_budget_only_if_there_are_enough(words, is_enough):
    scores, right = Scores(resolve([], {"wer": 0.01})), text_entry("Yes! " * words, "yes " * words, "YES, " * words)
    for _ in range(30):
        scores.record(scores.metrics[0], right)
    found = scores.with_intervals()["wer"]
    assert (found["program"], found["interval"], found["enough_samples"]) == (0, [0, 3 / (30 * words)], is_enough)


CLASSES = ["tabby, tabby cat", "crane", "Crane", "sea_lion", "café", "-1"]


def test_labels_are_matched_as_people_write_them():
    labels = [
        "Tabby_Cat",
        "tabby",
        "crane",
        "Crane",
        "SEA-LION",
        "cafe\u0301",
        "-1",
        "-1.0",
        "3.000e+00",
        "3,0",
        4,
        2.0,
    ]
    assert Classes(CLASSES, 6, etx.Context()).numbers(labels).tolist() == [0, 0, 1, 2, 3, 4, 5, 5, 3, 3, 4, 2]
    assert Classes(["1", "2", "3"], 3, etx.Context()).numbers(["1", "3.0"]).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("names", "label", "words"),
    [
        (CLASSES, "CRANE", r"could be class 1 \(crane\) or 2"),
        (CLASSES, "1.000", "not one of the model's"),
        (CLASSES, 0.5, "no class"),
        ("123456", "0", "not one of the model's"),
        ((), "cat", "class_names"),
        (["a", "b"], "a", "2 class names, and its output has 6"),
    ],
)
def test_a_label_is_never_guessed(names, label, words):
    with pytest.raises(UsageError, match=words):
        Classes(names, 6, etx.Context()).numbers(label)


def test_listing_imports_no_torch():
    code = "import sys, etx.cli\ntry: etx.cli.main(['metrics'])\nfinally: assert 'torch' not in sys.modules"
    listed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert [line.split()[0] for line in listed.splitlines()] == [
        "accuracy",
        "top5",
        "f1",
        "wer",
        "perplexity",
        "cosine",
        "map",
    ]
