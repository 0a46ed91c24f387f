"""Build one model with one tool: ``build.py TOOL MODEL PRECISION FOLDER``.

A peer may write several files, one for each of its settings that is worth trying. The fastest counts.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import data
import torch
import zoo


@dataclass(frozen=True)
class Task:
    """``int8`` is as in the zoo, and None for float32."""

    module: Any
    samples: list[tuple[torch.Tensor, ...]]
    int8: str | None
    folder: Path


def _exported(task: Task, recipe: str, **more: Any) -> Path:
    import etx

    module, path = task.module, task.folder / "default.pte"
    if hasattr(module, "pretrained_cfg"):  # One of timm's. LiteRT too is given its own layout.
        module = torch.nn.Sequential(etx.CameraInput(data.MEAN, data.STD), module).eval()
        path = path.with_stem("camera")
    arrays = (data.as_taken_by(path, [x.numpy() for x in sample]) for sample in task.samples)
    samples = [tuple(map(torch.as_tensor, sample)) for sample in arrays]
    (own,) = (spec.passes for spec in etx.list_recipes() if spec.name == recipe)
    skipped = [item for item in ("common/smooth", "common/equalize", "common/gptq") if item in own]  # As the peers.
    result = etx.export(module, samples[0], recipe, calibration=samples, verify=False, skip_passes=skipped, **more)
    return result.save(path)


def _xnnpack(task: Task) -> str:
    return f"xnnpack/int8-{task.int8}" if task.int8 else "xnnpack/fp32"


def with_etx(task: Task) -> Iterator[Path]:
    yield _exported(task, _xnnpack(task), options={"cpu": "host"})


def with_etx_dynamic(task: Task) -> Iterator[Path]:
    length = torch.export.Dim("length", min=1, max=2 * data.TOKENS)
    yield _exported(task, _xnnpack(task), options={"cpu": "host"}, dynamic_shapes=({1: length}, {1: length}))


def with_etx_openvino(task: Task) -> Iterator[Path]:
    yield _exported(task, "openvino/int8" if task.int8 else "openvino/fp32")


def with_etx_phone(task: Task) -> Iterator[Path]:
    yield _exported(task, _xnnpack(task))


def with_etx_a76(task: Task) -> Iterator[Path]:
    yield _exported(task, _xnnpack(task), options={"cpu": "cortex-a76"})


def with_etx_armv9(task: Task) -> Iterator[Path]:
    yield _exported(task, _xnnpack(task), options={"cpu": "armv9"})


def with_etx_fp16(task: Task) -> Iterator[Path]:
    yield _exported(task, "xnnpack/fp16")


def with_executorch(task: Task) -> Iterator[Path]:
    from executorch.backends.xnnpack.recipes.xnnpack_recipe_types import XNNPackRecipeType
    from executorch.export import ExportRecipe, export

    kind = XNNPackRecipeType[f"PT2E_INT8_{task.int8.upper()}_PER_CHANNEL" if task.int8 else "FP32"]
    path = task.folder / "default.pte"
    path.write_bytes(export(task.module, task.samples, ExportRecipe.get_recipe(kind)).get_pte_buffer())
    yield path


def with_onnxruntime(task: Task) -> Iterator[Path]:
    import onnxruntime.quantization as quantization
    from onnxruntime.transformers.optimizer import optimize_model

    floats = [task.folder / "plain.onnx"]
    torch.onnx.export(task.module, task.samples[0], floats[0], external_data=False, verbose=False)
    if not task.int8:
        yield floats[0]
    if hasattr(task.module, "model"):  # A transformer, whose attention, GELU and norms the optimizer may fuse.
        kind = {"vit": "vit", "whisper": "bart"}.get(task.module.model.config.model_type, "bert")
        floats.append(task.folder / "fused.onnx")
        optimize_model(str(floats[0]), kind, opt_level=0).save_model_to_file(str(floats[1]))
        if not task.int8:
            yield floats[1]

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.left = ({"x": sample[0].numpy()} for sample in task.samples)

        def get_next(self) -> Any:
            return next(self.left, None)

    # Without VNNI its fastest kernels saturate, and its documented remedy is weights of seven bits.
    # Its best static kernels for Arm take signed activations.
    forms = {None: [], "dynamic": ["8bit", "7bit"], "static": ["8bit", "7bit", "signed"]}[task.int8]
    for source, form in itertools.product(floats, forms):
        ready, path = source.with_suffix(".ready"), source.with_stem(f"{source.stem}-{form}")
        if not ready.exists():
            quantization.quant_pre_process(source, ready, skip_symbolic_shape=True)
        settings = {"per_channel": True, "reduce_range": form == "7bit", "extra_options": {"DefaultTensorType": 1}}
        if task.int8 == "static":
            kind = quantization.QuantType["QInt8" if form == "signed" else "QUInt8"]
            quantization.quantize_static(ready, path, Reader(), activation_type=kind, **settings)
        else:
            quantization.quantize_dynamic(ready, path, ["MatMul", "Gemm", "Attention", "Gather"], **settings)
        yield path


def with_litert(task: Task) -> Iterator[Path]:
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    module, samples, path = task.module, task.samples, task.folder / "default.tflite"
    if samples[0][0].dim() == 4:  # Its own layout, so that it need not transpose the image.
        module = litert_torch.to_channel_last_io(module, args=[0]).eval()
        samples = [(sample[0].permute(0, 2, 3, 1).contiguous(),) for sample in samples]
    litert_torch.convert(module, samples[0]).export(str(path))
    if task.int8:
        tool = quantizer.Quantizer(str(path))
        tool.load_quantization_recipe(recipe.static_wi8_ai8() if task.int8 == "static" else recipe.dynamic_wi8_afp32())
        feeds = {"serving_default": [{"args_0": sample[0].numpy()} for sample in samples]}
        result = tool.quantize(tool.calibrate(feeds) if task.int8 == "static" else None)
        path = task.folder / "int8.tflite"
        path.write_bytes(result.quantized_model)
    yield path


def main(tool: str, name: str, precision: str, root: str) -> None:
    entry, folder = zoo.MODELS[name], Path(root, f"{name}-{precision}-{tool}")
    folder.mkdir(exist_ok=True)
    samples = [tuple(map(torch.as_tensor, sample)) for sample in data.read(Path(root), name, "calibration")]
    task = Task(zoo.load(entry), samples, entry.int8 if precision == "int8" else None, folder)
    start = time.perf_counter()
    record: dict[str, Any] = {"files": []}
    with _noting_failure(record):
        for path in globals()[f"with_{tool}"](task):
            record["files"].append(path.name)
            # A user would build one setting, so the first gives the time and the memory.
            record.setdefault("seconds", time.perf_counter() - start)
            record.setdefault("peak_bytes", _peak_bytes())
    (folder / "built.json").write_text(json.dumps(record))


def _peak_bytes() -> int:
    """Not ``ru_maxrss``, which starts at the parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


@contextlib.contextmanager
def _noting_failure(record: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 (a tool's failure is a result)
        record["error"] = f"{type(error).__name__}: {str(error)[:300]}"


if __name__ == "__main__":
    main(*sys.argv[1:])
