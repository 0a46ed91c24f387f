"""What each rewrite gains on XNNPACK: a block of a real architecture, without the pass and with it.

``rewrites.py [QEMU]``, where QEMU gets SME right. The time is this machine's, and the instructions are Arm's.
"""

from __future__ import annotations

import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import timm.models
import torch
import transformers
from executorch.runtime import Runtime
from torch import nn

import etx

sys.path.append(str(Path(__file__).with_name("speed")))
import counting
import timing


class _Text(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any, mask: Any) -> Any:
        return self.model(input_ids=ids, attention_mask=mask)[0]


class _Projections(nn.Module):
    """Attention's queries, keys and values, as three linears or as one."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(384, 1152 // count) for _ in range(count))

    def forward(self, x: Any) -> Any:
        parts = [y[..., at : at + 384] for y in (f(x) for f in self.layers) for at in range(0, y.shape[-1], 384)]
        return sum(part.view(1, -1, 12, 32).transpose(1, 2) for part in parts)


def _blocks() -> dict[str, tuple[Any, ...]]:
    """Each with its recipe and any processor, its dynamic shapes, and the passes that are measured on it."""
    text, length = (torch.ones(1, 128, dtype=torch.long),) * 2, {1: torch.export.Dim("length", max=256)}
    sizes = {"vocab_size": 99, "hidden_size": 384, "num_attention_heads": 12, "num_hidden_layers": 2}
    bert = _Text(transformers.BertForSequenceClassification(transformers.BertConfig(intermediate_size=1536, **sizes)))
    gpt = _Text(transformers.GPT2Model(transformers.GPT2Config(use_cache=False, **sizes)))
    convnext = nn.Sequential(*(timm.models.convnext.ConvNeXtBlock(96) for _ in range(2)))
    resnet = nn.Sequential(*(timm.models.resnet.BasicBlock(64, 64) for _ in range(2)), nn.AdaptiveAvgPool2d(1))
    attention = timm.models.vision_transformer.Block(64, 4, 2, init_values=0.5)
    deep = timm.models.resnet.BasicBlock(512, 512)
    whisper = nn.Sequential(nn.Conv1d(80, 384, 3, 1, 1), nn.GELU(), nn.Conv1d(384, 384, 3, 2, 1))
    whisper.append(nn.Linear(1500, 8))  # Or int8 would have nothing to take without the pass.
    unet = nn.Sequential(nn.Conv2d(64, 64, 1), nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 64, 1))
    camera = nn.Sequential(etx.CameraInput(0.5, 0.25), nn.Conv2d(3, 16, 3, 2, 1), nn.AdaptiveAvgPool2d(1))
    pixels = torch.randint(256, (1, 224, 224, 3), dtype=torch.uint8)
    return {
        "BERT": (bert, text, "fp32", None, "xnnpack/attention common/simplify xnnpack/layer-norm common/first-token"),
        "A narrow ViT block": (attention, (torch.randn(4, 256, 64),), "fp32", None, "common/fold-scales"),
        "BERT, dynamic": (bert, text, "fp32", (length, length), "xnnpack/views"),
        "BERT, int8, `cpu=cortex-a76`": (bert, text, "int8-dynamic cortex-a76", None, "xnnpack/half"),
        "GPT-2": (gpt, text, "fp32", None, "common/gelu common/linears xnnpack/splits"),
        "A U-Net block": (unet, (torch.randn(1, 64, 32, 32),), "fp32", None, "xnnpack/group-norm"),
        "A camera's stem": (camera, (pixels,), "fp32", None, "xnnpack/transposes common/fold-scales"),
        "ConvNeXt": (convnext, (torch.randn(1, 96, 56, 56),), "fp32", None, "xnnpack/depthwise xnnpack/transposes"),
        "ResNet": (resnet, (torch.randn(1, 64, 56, 56),), "fp32", None, "xnnpack/winograd common/batch-norm"),
        "ResNet's last stage, `cpu=avx2`": (deep, (torch.randn(1, 512, 7, 7),), "fp32 avx2", None, "xnnpack/patches"),
        "Whisper's stem": (whisper, (torch.randn(1, 80, 3000),), "int8-dynamic", None, "xnnpack/windows"),
    }


def _over_the_first(results: list[etx.ExportResult], inputs: tuple[Any, ...], threads: int = 1) -> list[float]:
    timing.use_threads(threads)
    programs = [Runtime.get().load_program(result.buffer) for result in results]
    calls = [functools.partial(program.load_method("forward").execute, list(inputs)) for program in programs]
    first, *others = timing.interleaved(calls, 1.5 * len(calls))
    return [statistics.median(a / b for a, b in zip(times, first, strict=True)) for times in others]


def _counted(results: list[etx.ExportResult], inputs: Any, counter: counting.Counter, core: str) -> list[float]:
    first, *others = (counter.count(result.save(counter.folder / "a.pte"), inputs, core) for result in results)
    return [count / first for count in others]


def main(folder: Path, qemu: str | None = None) -> None:
    counter = counting.Counter(folder, folder, qemu)
    print("| Pass | On | 1 thread | 2 threads | A53 | A76 | Armv9 | Export | Partitions |\n" + "|---" * 9 + "|")
    for title, (model, inputs, target, shapes, names) in _blocks().items():
        recipe, _, cpu = target.partition(" ")
        settings: Any = {"dynamic_shapes": shapes, "options": {"cpu": cpu or "any"}, "verify": False}
        export = functools.partial(etx.export, model.eval(), inputs, f"xnnpack/{recipe}", **settings)
        export()  # The imports.
        results, seconds = [], []
        for skipped in ([], *([name] for name in names.split())):
            start = time.perf_counter()
            results.append(export(skip_passes=skipped))
            seconds.append(time.perf_counter() - start)
        first, *partitions = (result.manifest["delegation"]["partitions"] for result in results)
        ratios = [_over_the_first(results, inputs, threads) for threads in (1, 2)]
        ratios += [_counted(results, inputs, counter, core) for core in counting.CORES]
        for name, took, count, one, two, *cores in zip(names.split(), seconds[1:], partitions, *ratios, strict=True):
            cells = " | ".join([f"{one:.2f} | {two:.2f}", *(f"{share:.3f}" for share in cores)])
            cells += f" | {took / seconds[0]:.1f} | {count} → {first}"
            print(f"| `{name}` | {title} | {cells} |", flush=True)
    for recipe in ("fp32", "int8-dynamic"):
        inputs = (torch.randn(1, 128, 384),)
        results = [
            etx.export(_Projections(count).eval(), inputs, f"xnnpack/{recipe}", verify=False) for count in (1, 3)
        ]
        print(f"Three projections over one, {recipe}: {_over_the_first(results, inputs)[0]:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
