"""Generate text with a saved program."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

import etx
from etx_plugin_hub.generating import decoding, prompts, settings
from etx_plugin_hub.generating.run import Generation, Listener, Run
from etx_plugin_hub.generating.windows import windows_of_blocks


class Generator:
    """A program that generates, with its tokenizer. It is not for several threads at once.

    Each way to generate takes ``max_tokens``; a ``temperature``, of which 0 is greedy; and ``on_text``, which is called
    with each new piece of text. With ``guess``, a program that can check guessed tokens is given some.
    """

    def __init__(self, program: str | os.PathLike[str] | etx.Program, *, guess: bool = True) -> None:
        self._program = program = etx.load(program) if isinstance(program, str | os.PathLike) else program
        manifest = program.manifest or {}
        constants, files = manifest.get("constant_methods") or {}, manifest.get("files") or {}
        self._has_encoder = "encoder" in program.method_names
        method = manifest.get("logits_method")
        if (
            not method
            or "get_max_context_len" not in constants
            or len(manifest["methods"][method]["inputs"]) != 2 + self._has_encoder
        ):
            raise etx.UsageError(
                "The program does not generate."
                if manifest
                else "The program has no manifest to say how it generates.",
                "Export with -M task=text-generation, text2text-generation or speech-to-text, and keep the manifest "
                "beside the program. A model of your own needs logits_method and get_max_context_len.",
                code="hub/not-generating",
            )
        contents = {name: program.file(name) for name in dict.fromkeys(["tokenizer.json", *files])}
        self._tokenizer = Tokenizer.from_buffer(contents["tokenizer.json"])
        self._settings: dict[str, Any] = json.loads(contents.get("generation.json", b"{}"))
        if refused := list(filter(settings.is_of_transformers, settings.not_applied(self._settings))):
            raise etx.UsageError(
                f"The program's generation.json has {', '.join(refused)}, which etx cannot apply.",
                "Export it again without that.",
                code="unsupported-model",
            )
        self._front_end: etx.Program | None = None
        if "preprocessor.pte" in contents:
            self._front_end = etx.Program(contents["preprocessor.pte"], json.loads(contents["preprocessor.pte.json"]))
        self._context, self._vocabulary = constants["get_max_context_len"], constants.get("get_vocab_size", math.inf)
        self._ends = np.atleast_1d(constants.get("get_eos_ids", [])).tolist()
        length = manifest["methods"][method]["inputs"][0]["shape"][-1]
        chunk = length["max"] if isinstance(length, dict) else length
        guesses = guess and (manifest.get("pass_results") or {}).get("common/guesses") == "changed"
        self._decoder = decoding.Decoder(program, method, chunk, self._settings.get("max_rewind", 0), guesses)
        self._is_stop = decoding.stopper(self._settings, self._tokenizer)
        self._messages: list[prompts.Message] = []

    @property
    def takes_audio(self) -> bool:
        return self._front_end is not None

    @property
    def has_chat_template(self) -> bool:
        return "chat_template" in self._settings and not self._has_encoder

    def generate(
        self,
        prompt: str,
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        on_text: Listener | None = None,
    ) -> Generation:
        """Answer or continue ``prompt`` alone. Unless ``raw``, it goes through the chat template if there is one."""
        run = self._text_run(prompt, max_tokens, temperature, on_text)
        if self.has_chat_template and not raw:
            return self._continue(self._conversation([{"role": "user", "content": prompt}]), run)
        return self._continue(self._tokenizer.encode(prompt).ids, run)

    def chat(
        self, message: str, *, max_tokens: int | None = None, temperature: float = 0.0, on_text: Listener | None = None
    ) -> Generation:
        """The next turn of a conversation, whose earlier turns stay in the cache until ``reset``."""
        run = self._text_run(message, max_tokens, temperature, on_text)
        if not self.has_chat_template:
            raise etx.UsageError("The model has no chat template.", "Use generate.", code="hub/bad-chat-template")
        messages = [*self._messages, {"role": "user", "content": message}]
        result = self._continue(self._conversation(messages), run)
        self._messages = [*messages, {"role": "assistant", "content": result.text}]
        return result

    def reset(self) -> None:
        """Start a new conversation."""
        self._messages = []
        self._decoder.start()

    def transcribe(
        self,
        audio: str | os.PathLike[str] | np.ndarray,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        on_text: Listener | None = None,
    ) -> Generation:
        """Of a file, or of one channel of floats at the model's sampling rate. A long one is taken in windows."""
        if self._front_end is None:
            raise etx.UsageError("The program takes text, and not audio.", "Give it a prompt.", code="bad-input")
        run, rate = Run(self._tokenizer, max_tokens, temperature, on_text), self._settings["sampling_rate"]
        blocks, front_end = _blocks(audio, rate), self._front_end
        encoder, start = self._program.method("encoder"), list(self._settings["start_tokens"])
        for window in windows_of_blocks(blocks, self._settings["window_samples"], rate):
            if run.is_full:
                run.result.stop_reason = "max-tokens"
                break
            run.begin()
            features = front_end(torch.from_numpy(window))["input_features"]
            self._decoder.start(encoded := encoder(features)["encoder_output"])
            if None in start:  # The language is that of the first window.
                place, languages = start.index(None), list(self._settings["lang_to_id"].values())
                start[place] = languages[int(self._decoder.prefill(start[:place])[0][0, languages].argmax())]
            self._decode(start, run, (), encoded.shape[1])
        return run.finished()

    def _timed(self, length: int, steps: int) -> tuple[Generation, list[torch.Tensor]]:
        """For ``etx bench``, with the inputs of the last step. No token ends it."""
        self.reset()
        self._ends, steps = [], min(steps, self._context // 2)
        self._is_stop = lambda tokens: False
        if self.takes_audio:
            result = self.transcribe(np.zeros(self._settings["window_samples"], np.float32), max_tokens=steps + 1)
        else:
            result = self._continue(
                [1] * min(length, self._context - steps - 1), Run(self._tokenizer, steps + 1, 0, None)
            )
        return result, self._decoder.last_inputs

    def _text_run(self, text: str, *arguments: Any) -> Run:
        if self.takes_audio:
            raise etx.UsageError("The program takes audio, and not text.", "Give it --audio FILE.", code="bad-input")
        prompts.check_text(text, self._context)
        return Run(self._tokenizer, *arguments)

    def _conversation(self, messages: Sequence[prompts.Message]) -> list[int]:
        return prompts.of_conversation(messages, self._tokenizer, self._settings)

    def _continue(self, tokens: list[int], run: Run) -> Generation:
        if len(tokens) > self._context - (not self._has_encoder):  # There must be room for one more.
            raise prompts.too_long(f"{len(tokens):,} tokens", self._context)
        if not tokens or max(tokens) >= self._vocabulary:
            raise etx.UsageError(
                f"The prompt has {'a token that the model lacks' if tokens else 'no token'}.",
                "Reword it.",
                code="bad-input",
            )
        run.begin()
        if self._has_encoder:
            self._decoder.start(self._program.method("encoder")(torch.tensor([tokens]))["encoder_output"])
            self._decode(self._settings["start_tokens"], run, tokens, len(tokens))
        else:
            self._decode(tokens, run, tokens)
        return run.finished()

    def _decode(self, start: Sequence[int], run: Run, source: Sequence[int], encoded: int | None = None) -> None:
        tokens, left = list(start), run.max_tokens - len(run.result.tokens)
        if left == math.inf:
            left = settings.most_new_tokens(self._settings, len(tokens)) or left
        last = int(min(len(tokens) + left, self._context))
        choose = decoding.chooser(self._settings, settings.Text(self._ends, len(tokens), last, source), run.temperature)
        logits, count = self._decoder.prefill(tokens)
        run.prefilled(encoded or count)
        while True:
            tokens.append(choose(tokens, logits))
            run.add(tokens[-1], is_end := tokens[-1] in self._ends)
            is_forced = len(tokens) == last and "forced_eos_token_id" in self._settings
            if is_end and not is_forced:
                return
            if self._is_stop(tokens):
                run.result.stop_reason = "stop-string"
                return
            if len(tokens) == last:
                run.result.stop_reason = "max-tokens" if run.is_full or last < self._context else "context"
                return
            logits = run.step(lambda: self._decoder.step(tokens, last - len(tokens) - 1))


def _blocks(audio: Any, rate: int) -> Iterable[np.ndarray]:
    """A file is read as it is transcribed, so that its length takes no memory."""
    from etx_plugin_hub.readers import audio as files

    if isinstance(audio, str | os.PathLike):
        if not Path(audio).exists():
            raise etx.UsageError(f"The file {audio} does not exist.", "Check the path.", code="missing-file")
        return files.blocks(Path(audio), rate)
    waveform = np.asarray(audio)
    if waveform.ndim != 1 or not waveform.size or waveform.dtype.kind != "f" or not np.isfinite(waveform).all():
        raise etx.UsageError(
            "The audio is not one channel of finite floats.",
            f"Give a file, or such an array at {rate} Hz.",
            code="bad-input",
        )
    return (waveform[start : start + rate] for start in range(0, len(waveform), rate))
