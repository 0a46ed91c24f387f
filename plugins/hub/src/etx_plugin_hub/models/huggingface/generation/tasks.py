"""Each task's methods, constant methods and samples."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.export import Dim

import etx
from etx_plugin_hub import limits
from etx_plugin_hub.generating.unsaved import Unsaved
from etx_plugin_hub.model import BUILTIN, GeneratingModel
from etx_plugin_hub.models.huggingface.generation import front_end, interface, methods, sequences, side_files
from etx_plugin_hub.models.huggingface.repository import Repository
from etx_plugin_hub.models.huggingface.tokens import calibration_texts
from etx_plugin_hub.readers import audio, sources
from etx_plugin_hub.readers.columns import Takes, Wanted

# The most tokens of a prompt that one call takes. Memory is planned for them, and a sliding window's cache holds them.
_CHUNK = 256
_FEWEST_PASSAGE_TOKENS, _WIDTH_PER_PASSAGE_TOKEN = 160, 6


class CannotCacheError(Exception):
    """The text is the reason."""


@dataclass(frozen=True)
class Loaded:
    """``model`` is as transformers gave it, and is the reference."""

    repository: Repository
    model: Any
    tokenizer: Any
    context: int
    columns: Sequence[str]
    source: Mapping[str, Any]

    def encode(self, item: Sequence[str]) -> torch.Tensor:
        """A text, or a pair in a row, cut to the context."""
        text = " ".join(item)[: self.context * limits.MOST_CHARACTERS_PER_TOKEN]
        ids = self.tokenizer(text, truncation=True, max_length=self.context)["input_ids"]
        if not ids or max(ids) >= (rows := len(self.model.get_input_embeddings().weight)):
            found = f"the token {max(ids)}, and the model has only {rows}" if ids else "no token"
            raise etx.UsageError(
                f"The tokenizer of {self.repository.label} gives {found} for {text[:40]!r}.",
                "Save the model's own tokenizer beside it.",
                code="bad-model",
            )
        return torch.tensor([ids])

    @property
    def texts(self) -> sources.Source:
        return sources.of_texts(Wanted(list(self.columns), Takes.TEXT))

    def builtin_texts(self) -> list[tuple[str, ...]]:
        return [(line,) for line in (BUILTIN / "passages.txt").read_text(encoding="utf-8").splitlines()]

    def filling(self) -> torch.Tensor:
        """As many tokens as the context holds."""
        ids = itertools.cycle(torch.cat([self.encode(item)[0] for item in self.builtin_texts()]).tolist())
        return torch.tensor([list(itertools.islice(ids, self.context))])


def text(loaded: Loaded) -> GeneratingModel:
    model, chunk = loaded.model, min(_CHUNK, loaded.context - 1)
    with _trying():
        decoder = methods.Decoder(interface.taken_over(model), loaded.context, chunk).eval()
        _try_out({"forward": decoder}, decoder, sequences.of_tokens(model, loaded.filling()[:, :6], [3, 2, 1]))

    def sequence(item: Sequence[str], most: int | None = None) -> list[etx.Call]:
        tokens = loaded.encode(item)[:, :most]
        return sequences.of_tokens(model, tokens, sequences.prompt_and_steps(tokens.shape[1], chunk))

    # A pass reads only so many tokens, and learns more from the starts of all passages than from half of them whole.
    width = model.get_input_embeddings().weight.shape[1]
    start_of = functools.partial(sequence, most=max(_FEWEST_PASSAGE_TOKENS, width // _WIDTH_PER_PASSAGE_TOKEN))
    has_ring = any(cache.is_ring for cache in decoder.caches)  # type: ignore[union-attr]
    return GeneratingModel(
        decoder,
        (loaded.filling()[:, : min(chunk, 8)], torch.tensor([0])),
        dynamic_shapes={"tokens": {1: Dim("tokens", min=1, max=chunk)}},
        logits_method="forward",
        constant_methods=_constants(loaded, chunk),
        files=side_files.of_model(model, loaded.tokenizer, max_rewind=chunk - 1 if has_ring else loaded.context),
        builtin_samples=lambda _: map(sequence, loaded.builtin_texts()),
        builtin_calibration=lambda _: map(start_of, calibration_texts("passages.jsonl")),
        condense=functools.partial(sequences.as_a_prompt, chunk=chunk),
        probes=lambda _: [sequences.of_tokens(model, loaded.filling(), sequences.to_the_end(loaded.context, chunk))],
        source=loaded.source,
        items=loaded.texts,
        each_token=lambda item, _: sequences.each_token(model, loaded.encode(item)),
        sequence=sequence,
    )


def text_to_text(loaded: Loaded) -> GeneratingModel:
    start, filling = [side_files.decoder_start(loaded.model)], loaded.filling()
    length = Dim("length", min=1, max=loaded.context)
    return _encoder_decoder(
        loaded,
        methods.TextEncoder,
        start,
        filling[:, :8],
        [filling[:, :1], filling],
        loaded.encode,
        loaded.builtin_texts,
        lambda: calibration_texts("passages.jsonl"),
        dynamic_shapes={"encoder": {"input_ids": {1: length}}, "text_decoder": {"encoder_output": {1: length}}},
        files=side_files.of_model(loaded.model, loaded.tokenizer, start_tokens=start),
        items=loaded.texts,
    )


def speech(loaded: Loaded) -> GeneratingModel:
    extractor = loaded.repository.load(transformers.AutoFeatureExtractor)
    if not all(hasattr(extractor, name) for name in ("n_fft", "hop_length", "chunk_length", "n_samples")):
        raise etx.UsageError(
            f"{loaded.repository.label} takes its audio from a {type(extractor).__name__}, which gives no log-mel "
            "features of a fixed window.",
            "speech-to-text is for Whisper and models like it. -M task=speech-encoder exports the encoder.",
            code="unsupported-model",
        )
    rate, start = extractor.sampling_rate, side_files.speech_start(loaded.model, loaded.tokenizer)

    def builtin() -> list[Any]:
        return [waveform for path in sorted(BUILTIN.glob("*.flac")) for waveform in audio.read(path, rate)]

    def features(waveform: Any) -> torch.Tensor:
        return extractor(waveform[: extractor.n_samples], sampling_rate=rate, return_tensors="pt")["input_features"]

    settings = {"start_tokens": start, "sampling_rate": rate, "window_samples": extractor.n_samples}
    if most := loaded.model.generation_config.max_length:  # Whisper's does not count the start tokens.
        settings["max_length"] = most + len(start)
    files = side_files.of_model(loaded.model, loaded.tokenizer, **settings)
    files |= front_end.export(extractor, builtin(), loaded.repository.context.recipe)
    example = features(builtin()[0])
    return _encoder_decoder(
        loaded,
        methods.SpeechEncoder,
        start,
        example,
        [example],
        features,
        builtin,
        None,
        files=files,
        items=sources.of_audio(rate),
        window=extractor.n_samples,
    )


def _encoder_decoder(
    loaded: Loaded,
    encoder_class: type[methods.Encoder],
    start: Sequence[int | None],
    example: torch.Tensor,
    extremes: Sequence[torch.Tensor],
    encode: Callable[[Any], torch.Tensor],
    builtin: Callable[[], Sequence[Any]],
    calibration: Callable[[], Iterator[Any]] | None,
    **fields: Any,
) -> GeneratingModel:
    """The last of the ``extremes``, which are inputs of the encoder, is decoded to the end of the context."""
    model, filling = loaded.model, loaded.filling()
    with _trying():
        shared = interface.taken_over(model)
        # The decoder comes first, so that a table which both have takes the integers of its output layer.
        parts = {"text_decoder": methods.TextDecoder(shared, loaded.context, example), "encoder": encoder_class(shared)}
        for part in parts.values():
            part.eval()
        _try_out(parts, parts["text_decoder"], sequences.of_pair(model, example, filling[:, :3]))
        with torch.no_grad():
            cross = parts["encoder"](example)["encoder_output"]

    def sequence(item: Any) -> list[etx.Call]:
        inputs = encode(item)
        return sequences.of_pair(model, inputs, sequences.answer(model, inputs, start, loaded.context))

    def probes(_: Any) -> Iterator[list[etx.Call]]:
        for inputs in extremes:
            yield sequences.of_pair(model, inputs, filling if inputs is extremes[-1] else filling[:, :4])

    constants: dict[str, Any] = _constants(loaded, loaded.context) | {"decoder_start_token_id": start[0]}
    unsaved, is_speech = Unsaved(constants, fields["files"]), encoder_class is methods.SpeechEncoder

    def each_token(item: Any, label: str) -> etx.Labelled:
        if is_speech:  # Whisper writes a space first, and its tokenizer would add the start again.
            right = loaded.tokenizer(f" {label}", add_special_tokens=False)["input_ids"] + constants["get_eos_ids"][:1]
        else:
            right = loaded.tokenizer(text_target=label)["input_ids"]
        return sequences.each_token_of_pair(model, encode(item), start, right[: loaded.context - len(start) + 1])

    def generate(item: Any, call: Any) -> str:
        return unsaved.text(item if is_speech else " ".join(item), call)

    return GeneratingModel(
        parts,
        {"encoder": (example,), "text_decoder": (filling[:, :1], cross, torch.tensor([0]))},
        logits_method="text_decoder",
        constant_methods=constants,
        each_token=each_token,
        generate=generate,
        builtin_samples=lambda _: map(sequence, builtin()),
        builtin_calibration=(lambda _: map(sequence, calibration())) if calibration else None,
        probes=probes,
        source=loaded.source,
        sequence=sequence,
        **fields,
    )


def _constants(loaded: Loaded, longest_input: int) -> dict[str, Any]:
    """As ExecuTorch's runners ask for them."""
    settings, tokenizer = loaded.model.generation_config, loaded.tokenizer
    ends = tokenizer.eos_token_id if settings.eos_token_id is None else settings.eos_token_id
    first = tokenizer.bos_token_id if settings.bos_token_id is None else settings.bos_token_id
    constants = {
        "get_bos_id": first,
        "get_eos_ids": [ends] if isinstance(ends, int) else ends or None,
        "get_max_seq_len": longest_input,
        "get_max_context_len": loaded.context,
        "get_vocab_size": len(loaded.model.get_output_embeddings().weight),
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": not loaded.model.config.is_encoder_decoder,
    }
    return {name: value for name, value in constants.items() if value is not None}


@contextlib.contextmanager
def _trying() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:150]
        raise CannotCacheError(f"it fails with its attention replaced ({type(error).__name__}: {reason})") from error


@torch.no_grad()
def _try_out(parts: Mapping[str, Any], decoder: Any, calls: Sequence[etx.Call]) -> None:
    """A model that has other state, or takes its positions from elsewhere, shows it at the second call."""
    if not len(decoder.caches):
        raise CannotCacheError("no layer of it calls the attention interface")
    results: dict[etx.Call, torch.Tensor] = {}
    for call in calls:
        inputs = [results[item] if isinstance(item, etx.Call) else item for item in call.inputs]
        (results[call],) = parts[call.method](*inputs).values()
        if call.expected is not None:
            wanted = call.expected()
            is_finite = wanted.isfinite()
            if (
                not (results[call] - wanted)[is_finite].norm()
                <= 1e-3 * (wanted[is_finite] - wanted[is_finite].mean()).norm()
            ):
                raise CannotCacheError("fed in parts, it gives other logits than on the whole text")
    for buffer in decoder.caches.buffers():
        buffer.zero_()
