"""One architecture through one tool, in a process of its own."""

import logging
import warnings
from typing import Any

import architectures
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch.utils._pytree import tree_leaves

import etx

RECIPES = {"fp32": "xnnpack/fp32", "int8": "xnnpack/int8-dynamic"}
_FLOOR_DB = 60


def trial(library: str, name: str, column: str) -> tuple[str, str]:
    """``passed`` or what went wrong, and the message."""
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    try:
        model, samples = architectures.build(library, name)
    except Exception as error:
        return "not-built", _first_line(error)
    if column == "eager":
        return "passed", ""
    try:
        return _plain(model, samples) if column == "plain" else _etx(model, samples, column)
    except etx.EtxError as error:
        return error.code, str(error)
    except Exception as error:
        return "failed" if column == "plain" else "unexpected", _first_line(error)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def _etx(model: torch.nn.Module, samples: list[dict[str, Any]], column: str) -> tuple[str, str]:
    # The dynamic recipe is for linears, and the static one for convolutions.
    convolutions = sum(parameter.numel() for parameter in model.parameters() if parameter.dim() > 2)
    linears = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    recipe = "xnnpack/int8-static" if column == "int8" and convolutions > linears else RECIPES[column]
    result = etx.export(model, samples[0], recipe=recipe, calibration=samples, evaluation=samples[:2])
    status = result.manifest["verification"]["status"]
    return status, recipe


def _plain(model: torch.nn.Module, samples: list[dict[str, Any]]) -> tuple[str, str]:
    """As ExecuTorch's tutorial has it, and held to the floor that etx has for float32."""
    from executorch.runtime import Runtime

    program = torch.export.export(model, (), samples[0])
    buffer = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer
    loaded = Runtime.get().load_program(buffer)
    method = loaded.load_method("forward")
    for sample in samples[:2]:
        with torch.no_grad():
            expected = model(**sample)
        for wanted, got in zip(expected, method.execute(tree_leaves(sample)), strict=True):
            wanted, got = wanted.double(), got.double()
            if got.shape != wanted.shape or not (got - wanted).norm() <= wanted.norm() * 10 ** (-_FLOOR_DB / 20):
                return "wrong", "It runs, and its result is not the model's."
    return "passed", ""


def report(sender: Any, library: str, name: str, column: str) -> None:
    sender.send(trial(library, name, column))
