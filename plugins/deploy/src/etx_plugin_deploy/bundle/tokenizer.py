"""Convert a ``tokenizer.json`` to the tables that ``templates/cpp/tokenizer.cpp`` reads.

ExecuTorch's wheel has its tokenizers only inside a Python module. These tables are for byte-pair encoding, over bytes
as in GPT-2 and Llama 3, or over characters as in Llama 2 and Gemma.
"""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from etx_plugin_deploy.bundle import description, patterns
from etx_plugin_deploy.bundle.chat import Chat

_SPACE, _NO_TOKEN = "▁", 0xFFFFFFFF
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SAMPLES = ["Why is the sky blue?", "It's 12,345.67 km;  WE'LL see:\n\n\tcafé, 東京, ½ 🙂 x_y = f(3)"]


@dataclass(frozen=True)
class Tokens:
    """A prompt is ``first``, the tokens of the user's text between ``before`` and ``after``, and ``last``.

    ``samples`` are texts with the prompts that the real tokenizer makes of them.
    """

    content: bytes
    first: Sequence[int]
    before: bytes
    after: bytes
    last: Sequence[int]
    samples: Mapping[str, Sequence[int]]
    needs_nfc: bool


def converted(chat: Chat) -> Tokens | None:
    try:
        return _converted(chat, json.loads(chat.tokenizer), Tokenizer.from_buffer(chat.tokenizer))
    except patterns.UnsupportedError as error:
        description.warn(
            f"The tokenizer has {error}, which the bundle's lacks. So the bundle has the wrapper, and no chat app.",
            code="deploy/no-chat",
        )
        return None


def _converted(chat: Chat, saved: Mapping[str, Any], real: Tokenizer) -> Tokens:
    model = saved["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise patterns.UnsupportedError(f"a model of the kind {model['type']}")
    normalizers, splitters = list(_steps(saved["normalizer"])), list(_steps(saved["pre_tokenizer"]))
    is_over_bytes = any(step["type"] == "ByteLevel" for step in splitters)
    for step in normalizers:
        is_for_spaces = step.get("prepend") == _SPACE or (step.get("pattern"), step.get("content")) == (
            {"String": " "},
            _SPACE,
        )
        if not (step["type"] == "NFC" or (is_for_spaces and not is_over_bytes)):
            raise patterns.UnsupportedError(f"the normalizer {step['type']}")
    if not (is_over_bytes or model.get("byte_fallback")):
        raise patterns.UnsupportedError("no token for each byte")
    vocabulary, added = model["vocab"], {token["id"]: token for token in saved["added_tokens"]}
    spelled = _spelled_bytes() if is_over_bytes else [f"<0x{byte:02X}>" for byte in range(256)]
    byte_of = {name: bytes([byte]) for byte, name in enumerate(spelled)}

    def text_of(token: str) -> bytes:
        if is_over_bytes:
            return b"".join(byte_of.get(char, char.encode()) for char in token)
        return byte_of.get(token) or token.replace(_SPACE, " ").encode()

    texts = {number: text_of(token) for token, number in vocabulary.items()}
    texts |= {number: b"" if token["special"] else token["content"].encode() for number, token in added.items()}
    letters = {
        ord(" " if name == _SPACE else name): n for name, n in vocabulary.items() if len(name) == 1 and name != " "
    }
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
    tables = [
        _list(_counted(texts.get(number, b"")) for number in range(max(texts) + 1)),
        _numbers(*(vocabulary.get(name, _NO_TOKEN) for name in spelled)),
        _list(_numbers(*item) for item in letters.items() if not is_over_bytes),
        _list(_numbers(vocabulary[left], vocabulary[right], vocabulary[left + right]) for left, right in pairs),
        _list(_numbers(number) for number, token in added.items() if not token["special"]),
        _list(_numbers(len(item), *map(ord, item)) for item in map(patterns.for_cpp, _splits(splitters, normalizers))),
        _numbers(bool(model.get("ignore_merges"))),
    ]

    def prompt(text: str) -> list[int]:
        return (
            real.encode(text.join(chat.around), add_special_tokens=False).ids if chat.around else real.encode(text).ids
        )

    # The stretch of text that holds the message, between two control tokens, is encoded along with it.
    plain, other = prompt("a"), prompt("0")
    controls = [index for index, token in enumerate(plain) if token in added and added[token]["special"]]
    place = next(index for index, pair in enumerate(zip(plain, other, strict=False)) if pair[0] != pair[1])
    start = max((index + 1 for index in controls if index < place), default=0)
    end = min((index for index in controls if index > place), default=len(plain))
    stretch = b"".join(texts[token] for token in plain[start:end])
    marked = b"".join(texts[token] for token in other[start : end + len(other) - len(plain)])
    at = next(index for index, pair in enumerate(zip(stretch, marked, strict=False)) if pair[0] != pair[1])
    return Tokens(
        b"".join(tables),
        plain[:start],
        stretch[:at],
        stretch[at + 1 :],
        plain[end:],
        {text: prompt(text) for text in _SAMPLES},
        any(step["type"] == "NFC" for step in normalizers),
    )


def _steps(step: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or ():
            yield from _steps(inner)
    elif step:
        yield step


def _splits(steps: Sequence[Mapping[str, Any]], normalizers: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the patterns that split a text. Each match becomes a piece, and so does the text between two matches."""
    for step in steps:
        kind, pattern = step["type"], step.get("pattern", {})
        if kind == "ByteLevel":
            yield from [_GPT2_WORDS] if step.get("use_regex", True) else []
        elif kind == "Digits":
            yield r"\p{N}" if step["individual_digits"] else r"\p{N}+"
        elif kind == "Metaspace" and step["replacement"] == _SPACE:
            yield from [" [^ ]*"] if step.get("split", True) else []
        elif pattern == {"String": " "} and any(other.get("content") == _SPACE for other in normalizers):
            continue  # No space is left by then.
        elif kind == "Split" and step["behavior"] == "Isolated":
            yield pattern["Regex"] if "Regex" in pattern else re.sub(r"([^\w\s])", r"\\\1", pattern["String"])
        else:
            raise patterns.UnsupportedError(f"the pre-tokenizer {kind}")


def _spelled_bytes() -> list[str]:
    """A byte-level vocabulary spells a visible character of Latin-1 as itself, and the others from U+0100 on."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or chr(byte) == " "]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]


def _numbers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)


def _counted(content: bytes) -> bytes:
    return _numbers(len(content)) + content


def _list(items: Iterable[bytes]) -> bytes:
    listed = list(items)
    return _numbers(len(listed)) + b"".join(listed)
