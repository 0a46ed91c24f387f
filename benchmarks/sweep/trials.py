"""One architecture through each tool, each in a process of its own."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import architectures
import table
import torch
import trial
import weights
from architectures import Built
from torch.utils._pytree import tree_leaves

import etx

RECIPES = {"fp32": "xnnpack/fp32", "int8": "xnnpack/int8-dynamic", "qualcomm": "qualcomm/a16w8"}
RECIPES |= {"qualcomm-fp16": "qualcomm/fp16", "coreml": "coreml/fp16"}
# These take the place of those where convolutions have most of the weights.
_FOR_CONVOLUTIONS = {"int8": "xnnpack/int8-static", "qualcomm": "qualcomm/int8"}
_MOST_SECONDS = 900


def report(sender: Any, architecture: str, columns: Sequence[str]) -> None:
    """Send a result for each column."""
    torch.set_num_threads(1)  # A fork has no thread pool, and autograd's threads would race to make one.
    start = time.monotonic()
    try:
        built = architectures.build(*architecture.split(":"))
    except Exception as error:
        for column in columns:
            sender.send(table.Result(architecture, column, "not-built", trial.first_line(error), 0))
        return
    figures = round(weights.variation(built.outputs), 3), weights.classes(built.outputs)
    for column in columns:
        outcome = (
            ("passed", "")
            if column == "eager"
            else trial.isolated(functools.partial(_trial, built, column), _MOST_SECONDS)
        )
        sender.send(table.Result(architecture, column, *outcome, round(time.monotonic() - start, 1), *figures))
        start = time.monotonic()


def _trial(built: Built, column: str) -> tuple[str, str]:
    """``passed`` or what went wrong, and the message."""
    try:
        return _plain(built) if column == "plain" else _etx(built, column)
    except etx.EtxError as error:
        return error.code, str(error)
    except Exception as error:
        return "failed" if column == "plain" else "unexpected", trial.first_line(error)


def _etx(built: Built, column: str) -> tuple[str, str]:
    model, samples = built.model, {"calibration": built.calibration, "evaluation": built.evaluation}
    convolutions = sum(parameter.numel() for parameter in model.parameters() if parameter.dim() > 2)
    linears = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    recipe = (RECIPES | _FOR_CONVOLUTIONS if convolutions > linears else RECIPES)[column]
    manifest = trial.export(model, built.calibration[0], recipe, **samples).manifest
    verification = manifest["verification"]
    figures = f"{recipe}, {verification.get('sqnr_db')} dB, {manifest['delegation']['partitions']} partitions."
    return verification["status"], " ".join([figures, *manifest["notes"]])


def _plain(built: Built) -> tuple[str, str]:
    """As ExecuTorch's tutorial has it, and held to the floor that etx has for float32."""
    program = trial.plain(built.model, (), built.calibration[0])
    for sample, expected in zip(built.evaluation, built.outputs, strict=True):
        for wanted, got in zip(expected, program(tree_leaves(sample)), strict=True):
            if not trial.is_close(got, wanted):
                return "wrong", "It runs, and its result is not the model's."
    return "passed", ""
