"""Compute the built-in metrics."""

from __future__ import annotations

import functools
import re
import unicodedata
from typing import Any

from etx.errors import UsageError


def compute(name: str, predictions: Any, labels: Any) -> float:
    functions = {"accuracy": _accuracy, "top5": _top5, "f1": _f1, "wer": _wer, "perplexity": _perplexity, "map": _map}
    return float(functions.get(name, _cosine)(predictions, labels))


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

    return jiwer.wer(list(map(_normalize_text, labels)), list(map(_normalize_text, texts)))


@functools.lru_cache(1 << 16)
def _normalize_text(text: str) -> str:
    """Normalize a text as Whisper's ``BasicTextNormalizer`` does.

    Text in brackets is removed, and a mark, a symbol or punctuation separates words.
    """
    text = re.sub(r"\([^)]+?\)", "", re.sub(r"[<\[][^>\]]*[>\]]", "", text.lower()))
    kept = (" " if unicodedata.category(item)[0] in "MSP" else item for item in unicodedata.normalize("NFKC", text))
    return " ".join("".join(kept).lower().split())


def _perplexity(log_probabilities: Any, _: Any) -> Any:
    return log_probabilities.double().mean().neg().exp()


def _map(found: Any, right: Any) -> Any:
    from etx_builtins.metrics.average_precision import mean_average_precision

    return mean_average_precision(found, right)


def _cosine(vectors: Any, labels: Any) -> Any:
    import torch

    return torch.nn.functional.cosine_similarity(vectors.double(), labels.double()).mean()
