"""A budget must not hold merely because the float model scores nothing."""

import itertools

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

import etx
from etx.spec.metrics import Boxes
from etx_builtins.metrics.budgets import judge_metrics
from etx_builtins.metrics.entries import Entry
from etx_builtins.metrics.outputs import text_entry
from etx_builtins.metrics.resolve import resolve
from etx_builtins.metrics.scores import Scores


def judged(name, entries, budget=0.01):
    (metric,) = resolve([name], {} if budget is None else {getattr(name, "__name__", name): budget})
    scores = Scores([metric])
    for entry in entries:
        scores.record(metric, entry)
    return judge_metrics(scores, "evaluation", [], etx.Context())[metric.name]


def decisions(predicted, labels, classes):
    scores = torch.eye(classes)[predicted] + torch.rand(len(predicted), classes) / 10
    return [Entry(row[None], row[None], label[None]) for row, label in zip(scores, labels, strict=True)]


def assert_refused(*arguments, code="at-chance", words=None):
    with pytest.raises(etx.UsageError, match=words) as caught:
        judged(*arguments)
    assert caught.value.code == code


def test_shifted_labels_are_refused(cli, acme):
    acme()
    model, rows = torch.nn.Linear(8, 5).eval(), torch.randn(60, 8)
    torch.export.save(torch.export.export(model, (rows[:4],)), "m.pt2")
    command = ("export", "m.pt2", "-r", "acme/fp32", "-o", "a.pte", "--eval", "in.npz", "--max-drop", "accuracy=0.01")
    np.savez("in.npz", input=rows, labels=(model(rows).argmax(1) + 1) % 5)
    cli(*command).assert_error(2, "at chance", "moved by one class", "has 0 on 60 samples")
    np.savez("in.npz", input=rows, labels=model(rows).argmax(1))
    assert cli(*command).code == 0


@pytest.mark.parametrize("name", ["accuracy", "top5", "f1"])
def test_classes(name):
    right = torch.randint(40, (200,))
    assert_refused(name, decisions(right, torch.randint(40, (200,)), 40))
    # A model confuses neighbouring classes, so shifted labels score well above chance.
    predicted = torch.where(torch.rand(200) < 0.15, (right + 1) % 40, right)
    assert_refused(name, decisions(predicted, (right + 1) % 40, 40), words="moved by one class")
    weak = torch.where(torch.rand(200) < 0.3, right, torch.randint(40, (200,)))
    assert not judged(name, decisions(weak, right, 40))["at_chance"]
    assert not judged(name, decisions(right[:3], right[:3], 40))["at_chance"]


def test_a_model_that_always_gives_the_commonest_class():
    labels = (torch.arange(100) < 5).long()
    entries = decisions(torch.zeros(100).long(), labels, 2)
    assert_refused("accuracy", entries)
    assert judged("accuracy", entries, None)["at_chance"]
    assert judged("accuracy", decisions(labels, labels, 2))["float"] == 1


def test_transcripts_of_other_recordings():
    texts = [" ".join(f"word{n}" for n in torch.randint(50, (8,))) for _ in range(40)]
    assert_refused("wer", [text_entry(a, a, b) for a, b in itertools.pairwise(texts)])
    assert_refused("wer", [text_entry("", "", texts[0])])
    assert judged("wer", [text_entry(f"{a} um", f"{a} um", a) for a in texts])["float"] == 1 / 8


def test_boxes_of_another_class():
    def boxes(number, label):
        return Boxes(np.array([[1.0, 1, 2, 2]]) + number, np.array([label]), np.ones(1), np.zeros(1, bool))

    assert_refused("map", [Entry(boxes(n, 0), boxes(n, 0), boxes(n, 1)) for n in range(5)])
    assert judged("map", [Entry(boxes(n, 0), boxes(n, 0), boxes(n, 0)) for n in range(5)])["float"] == 1


def test_a_function_and_vectors():
    def error(outputs, labels):
        return (outputs - labels).square().mean()

    error.higher_is_better = False
    outputs, others = torch.randn(2, 50, 4)
    for name in (error, "cosine"):
        assert_refused(name, list(map(Entry, outputs, outputs, others)))
        assert not judged(name, list(map(Entry, outputs, outputs, outputs + others)))["at_chance"]


def test_a_budget_that_nothing_could_miss():
    with pytest.raises(etx.UsageError, match="give 0.01") as caught:
        resolve([], {"accuracy": 1})
    assert caught.value.code == "loose-budget"
    right = torch.arange(100) % 10
    half = decisions(torch.where(torch.arange(100) < 50, right, 0), right, 10)
    assert_refused("accuracy", half, 0.6, code="loose-budget")


def test_macro_f1_counts_a_class_that_is_only_predicted():
    predicted, labels = torch.tensor([0, 0, 1, 1, 3, 1]), torch.tensor([0, 0, 1, 1, 0, 1])
    found = judged("f1", decisions(predicted, labels, 5), None)["float"]
    assert found == pytest.approx(f1_score(labels, predicted, average="macro")) == pytest.approx((0.8 + 1 + 0) / 3)


@pytest.mark.parametrize(
    ("said", "label", "rate"),
    [
        ("a well-known fact", "A WELL KNOWN FACT", 0),
        ("a wellknown fact", "a well-known fact", 0.5),
        ("yes [music]", "Yes!", 0),
    ],
)
def test_a_hyphen_parts_words(said, label, rate):
    assert judged("wer", [text_entry(said, said, label)], None)["float"] == rate
