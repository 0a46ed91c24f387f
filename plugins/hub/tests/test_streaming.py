"""The text that is streamed is the text of all the tokens."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from etx_plugin_hub.generating.run import Run

WORDS = ["▁", "▁the", "a", "é"]


def tokenizer(kind):
    """As Llama 2 has it, or as GPT-2 has."""
    names = (
        pre_tokenizers.ByteLevel.alphabet() if kind == "byte level" else [*(f"<0x{n:02X}>" for n in range(256)), *WORDS]
    )
    result = Tokenizer(models.BPE({name: n for n, name in enumerate(sorted(names))}, [], byte_fallback=True))
    result.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    if kind == "byte level":
        result.pre_tokenizer, result.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    result.add_special_tokens(["<s>"])
    return result


def streamed(real, tokens):
    pieces = []
    run = Run(real, None, 0, pieces.append)
    run.prefilled(1)
    for token in tokens:
        run.add(token, is_end=False)
    early = "".join(pieces)
    assert run.finished().text == "".join(pieces)
    return early, "".join(pieces)


@pytest.mark.parametrize("kind", ["byte fallback", "byte level"])
def test_characters_that_come_as_bytes(kind):
    real, chance = tokenizer(kind), random.Random(0)
    assert streamed(real, real.encode("a\n東京🙂a").ids) == ("a\n東京🙂a",) * 2
    parts = [real.encode(text).ids for text in ("東", "🙂", "\n", "a", "é", "▁", "\ufffd", "<s>")]
    parts += [parts[0][:1], parts[1][1:], [real.get_vocab_size() + 5]]
    for _ in range(2000):
        tokens = [token for part in chance.choices(parts, k=8) for token in part]
        assert streamed(real, tokens)[1] == real.decode(tokens), tokens
