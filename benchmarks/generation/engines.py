"""Each tool behind one interface: ``start`` takes a prompt, and ``step`` one more token. Both give the logits."""

from __future__ import annotations

import ctypes
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

CONTEXT = 2048


def import_all() -> None:
    import executorch.extension.llm.custom_ops.custom_ops
    import executorch.runtime  # noqa: F401
    import llama_cpp  # noqa: F401
    import onnxruntime_genai  # noqa: F401


class ExecuTorch:
    """ExecuTorch's own bindings, with nothing of etx. A process has one pool of threads for all its programs."""

    def __init__(self, path: Path, threads: int) -> None:
        import torch
        from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
        from executorch.extension.pybindings import portable_lib
        from executorch.runtime import Runtime

        if portable_lib._threadpool_get_thread_count() != threads:
            portable_lib._unsafe_reset_threadpool(threads)
        torch.set_num_threads(1)
        self._tensor, self._program = torch.tensor, Runtime.get().load_program(path)
        self._method = self._program.load_method("forward")
        self._chunk = self._program.metadata("forward").input_tensor_meta(0).sizes()[1]
        self._step = np.zeros(2, dtype=np.int64)
        self._step_inputs = [torch.from_numpy(self._step[:1]).view(1, 1), torch.from_numpy(self._step[1:])]

    def start(self, tokens: Sequence[int]) -> Any:
        self._position = 0
        return [self._call(tokens[at : at + self._chunk]) for at in range(0, len(tokens), self._chunk)][-1]

    def step(self, token: int) -> Any:
        self._step[:] = token, self._position
        self._position += 1
        return self._method.execute(self._step_inputs)[0].numpy()[0]

    def _call(self, tokens: Sequence[int]) -> Any:
        (logits,) = self._method.execute([self._tensor([tokens]), self._tensor([self._position])])
        self._position += len(tokens)
        return logits.numpy()[0]


class LlamaCpp:
    def __init__(self, path: Path, threads: int, flash_attention: bool) -> None:
        import llama_cpp

        self._library = llama_cpp
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = CONTEXT
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def start(self, tokens: Sequence[int]) -> Any:
        self._library.llama_memory_clear(self._library.llama_get_memory(self._context), False)
        return self._call(tokens)

    def step(self, token: int) -> Any:
        return self._call([token])

    def _call(self, tokens: Sequence[int]) -> Any:
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if self._library.llama_decode(self._context, self._library.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama.cpp failed")
        return np.ctypeslib.as_array(self._library.llama_get_logits_ith(self._context, -1), (self._size,))


class GenAI:
    def __init__(self, path: Path, threads: int) -> None:
        import onnxruntime_genai as genai

        config = genai.Config(str(path))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self._model = genai.Model(config)
        settings = genai.GeneratorParams(self._model)
        settings.set_search_options(max_length=CONTEXT + 1, min_length=CONTEXT + 1)
        self._generator = genai.Generator(self._model, settings)

    def start(self, tokens: Sequence[int]) -> Any:
        self._generator.rewind_to(0)
        return self._call(tokens)

    def step(self, token: int) -> Any:
        return self._call([token])

    def _call(self, tokens: Sequence[int]) -> Any:
        self._generator.append_tokens(np.array(tokens, dtype=np.int32))
        return self._generator.get_logits()[0, -1]
