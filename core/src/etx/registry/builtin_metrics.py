"""The metrics that come with the core. They use the hooks, as a plugin's do, and their names have no prefix."""

from __future__ import annotations

import functools
import re
import unicodedata
from typing import Any

from etx.errors import UsageError
from etx.spec.hooks.markers import hookimpl
from etx.spec.metrics import MetricSpec

ETX_API = 1


@hookimpl
def get_supported_metrics() -> list[MetricSpec]:
    return [
        MetricSpec("accuracy", "The share of right classes", "classes", is_share=True, is_mean=True),
        MetricSpec(
            "top5", "The share with the right class among the best five", "classes", is_share=True, is_mean=True
        ),
        MetricSpec("f1", "F1 of the second of two classes, or the mean over more", "classes", is_share=True),
        MetricSpec(
            "wer", "Word error rate, without case or punctuation", "text", higher_is_better=False, is_share=True
        ),
        MetricSpec("perplexity", "Of a language model, on each next token", "tokens", higher_is_better=False),
        MetricSpec("cosine", "Mean cosine similarity to the float model's output", "vectors", is_mean=True),
        MetricSpec("map", "COCO's mean average precision of a detector's boxes", "boxes"),
    ]


@hookimpl
def compute_metric(name: str, predictions: Any, labels: Any) -> float:
    compute = {"accuracy": _accuracy, "top5": _top5, "f1": _f1, "wer": _wer, "perplexity": _perplexity, "map": _map}
    return float(compute.get(name, _cosine)(predictions, labels))


def _accuracy(scores: Any, labels: Any) -> Any:
    from sklearn.metrics import accuracy_score

    return accuracy_score(labels.numpy(), scores.argmax(1).numpy())


def _top5(scores: Any, labels: Any) -> Any:
    from sklearn.metrics import top_k_accuracy_score

    if (classes := scores.shape[1]) <= 5:
        raise UsageError(f"The model has {classes} classes, so top5 is always 1.", "Use accuracy.", code="bad-metric")
    # A class that is ruled out may have a score of minus infinity.
    return top_k_accuracy_score(labels.numpy(), scores.nan_to_num().numpy(), k=5, labels=range(classes))


def _f1(scores: Any, labels: Any) -> Any:
    from sklearn.metrics import f1_score

    average = "binary" if scores.shape[1] == 2 else "macro"
    return f1_score(labels.numpy(), scores.argmax(1).numpy(), average=average, zero_division=0)


def _wer(texts: Any, labels: Any) -> Any:
    import jiwer

    return jiwer.wer(list(map(_words, labels)), list(map(_words, texts)))


@functools.lru_cache(1 << 16)
def _words(text: str) -> str:
    """As Whisper's ``BasicTextNormalizer``: what is in brackets goes, and a mark or a symbol parts words."""
    text = re.sub(r"\([^)]+?\)", "", re.sub(r"[<\[][^>\]]*[>\]]", "", text.lower()))
    kept = (" " if unicodedata.category(item)[0] in "MSP" else item for item in unicodedata.normalize("NFKC", text))
    return " ".join("".join(kept).lower().split())


def _perplexity(log_probabilities: Any, _: Any) -> Any:
    return log_probabilities.double().mean().neg().exp()


def _map(found: Any, right: Any) -> Any:
    from etx.registry.average_precision import mean_average_precision

    return mean_average_precision(found, right)


def _cosine(vectors: Any, labels: Any) -> Any:
    import torch

    return torch.nn.functional.cosine_similarity(vectors.double(), labels.double()).mean()
