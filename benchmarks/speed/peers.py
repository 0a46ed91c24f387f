"""Load a peer's file. This runs as Arm code too, so it imports neither torch nor etx."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

# Prepares a call on a sample. Only the call that it returns is measured.
Loaded = Callable[[Sequence[Any]], Callable[[], Any]]


def _onnxruntime(path: Path, threads: int) -> Loaded:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Its threads spin within a run, and stop after it, so that they take no core from the next contestant.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def prepare(sample: Sequence[Any]) -> Callable[[], Any]:
        feed = {item.name: array for item, array in zip(session.get_inputs(), sample, strict=True)}
        return lambda: session.run(None, feed)[0]

    return prepare


def _litert(path: Path, threads: int) -> Loaded:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    inputs = sorted(interpreter.get_input_details(), key=lambda item: item["name"])
    output = interpreter.get_output_details()[0]

    def prepare(sample: Sequence[Any]) -> Callable[[], Any]:
        arrays = []
        for item, array in zip(inputs, sample, strict=True):
            scale, zero = item["quantization"]
            array = array.transpose(0, 2, 3, 1) if array.ndim == 4 else array
            array = np.clip(np.round(array / scale) + zero, -128, 127) if scale else array
            arrays.append(np.ascontiguousarray(array, item["dtype"]))

        def call() -> Any:
            for item, array in zip(inputs, arrays, strict=True):
                interpreter.set_tensor(item["index"], array)
            interpreter.invoke()
            result, (scale, zero) = interpreter.get_tensor(output["index"]), output["quantization"]
            return (result.astype(np.float32) - zero) * scale if scale else result

        return call

    return prepare


LOADERS = {".onnx": _onnxruntime, ".tflite": _litert}
