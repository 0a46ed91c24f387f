"""Generate with a program that is still being verified, or with its float model, as with a saved one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from etx_plugin_hub.generating.generator import Generator

Caller = Callable[[str, Sequence[torch.Tensor]], Sequence[torch.Tensor]]


class Unsaved:
    """An encoder and its decoder. To a ``Generator`` it stands for their ``etx.Program``."""

    method_names = ("encoder", "text_decoder")
    _call: Caller

    def __init__(self, constants: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        self._files = files
        self._generator: Generator | None = None
        self.manifest = {
            "logits_method": "text_decoder",
            "methods": {"text_decoder": {"inputs": [{"shape": [1, 1]}, {}, {}]}},
            "constant_methods": constants,
            "files": dict.fromkeys(files),
        }

    def file(self, name: str) -> bytes:
        return self._files[name]

    def method(self, name: str) -> Callable[..., Any]:
        key = "encoder_output" if name == "encoder" else "logits"
        return lambda *inputs: {key: self._call(name, inputs)[0]}

    def text(self, item: Any, call: Caller) -> str:
        """For a waveform or a text, as ``etx generate`` would give it."""
        program: Any = self
        self._call, self._generator = call, self._generator or Generator(program)
        generator = self._generator
        return (generator.transcribe(item) if generator.takes_audio else generator.generate(item)).text
