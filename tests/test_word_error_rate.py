"""The core's word error rate, against jiwer on Whisper's own normalizer."""

import jiwer
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from etx_builtins.metrics.resolve import resolve

LABELS = ["A well-known twenty-one—gun salute.", "Don't (sighs) pay $5 + tax/fees!", "Straße, ﬁne <unk> café’s [noise]"]
SAID = ["a well known twenty one gun salute", "dont pay 5 tax fees", "strasse fine cafés"]


def test_texts_are_normalized_as_whisper_does():
    (metric,), normalized = resolve(["wer"], {}), BasicTextNormalizer()
    for said, label in zip(SAID, LABELS, strict=True):
        assert metric.compute([said], [label]) == jiwer.wer(normalized(label), normalized(said))
    assert metric.compute(SAID[:1], LABELS[:1]) == 0
