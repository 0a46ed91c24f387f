"""One operator in one type, through etx or through plain ExecuTorch."""

import functools
import tempfile
from pathlib import Path

import database
import oracle
import table
import torch
import trial

import etx

RECIPES = {"xnnpack": "xnnpack/fp32", "tosa": "arm/tosa-fp32", "qualcomm": "qualcomm/fp16", "coreml": "coreml/fp32"}
_MOST_SECONDS = 300


def run(name: str, dtype: str, column: str, seed: int) -> table.Result:
    outcome, message = trial.isolated(functools.partial(_attempt, name, dtype, column, seed), _MOST_SECONDS)
    return table.Result(name, dtype, column, outcome, message)


def _attempt(name: str, dtype: str, column: str, seed: int) -> tuple[str, str]:
    if not (samples := database.samples(name, dtype, seed)):
        return table.NO_SAMPLE, ""
    found = _together(name, samples, column)
    if found[0] in (table.RIGHT, table.WRONG) or column == "plain" or len(samples) == 1:
        return found
    # A sample that is refused must not hide one that passes and is wrong.
    return next((alone for sample in samples if (alone := _together(name, [sample], column))[0] == table.WRONG), found)


def _together(name: str, samples: list[database.Sample], column: str) -> tuple[str, str]:
    model = database.Calls(name, samples).eval()
    # Every model has an input, even if its operator takes none.
    example = tuple(x.clone() for sample in samples for x in sample.tensors) or (torch.zeros(1),)
    try:
        program = _plain(model, example) if column == "plain" else _saved(model, example, RECIPES[column])
    except etx.EtxError as error:
        return error.code, " ".join(str(error).split())
    except Exception as error:
        return "refused" if column == "plain" else "unexpected", trial.first_line(error)
    precision = oracle.FLOAT16 if column == "qualcomm" else oracle.FLOAT32
    problem = oracle.fault(name, samples, lambda inputs: program(inputs or list(example)), precision)
    return (table.WRONG, problem) if problem else (table.RIGHT, "")


def _plain(model: torch.nn.Module, example: tuple[torch.Tensor, ...]) -> oracle.Run:
    program = trial.plain(model, example, {})
    count = len(model(*(x.clone() for x in example)))
    program([x.clone() for x in example])  # A failure on the example is seen at once, and so is a refusal.
    return lambda inputs: program(inputs)[-count:]  # Inputs that were written to come first.


class _BesideALayer(torch.nn.Module):
    """A recipe for an NPU may refuse a model of which its backend takes nothing."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.layer = model, torch.nn.Linear(4, 4)

    def forward(self, x: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.layer(x), *self.model(*tensors)


def _saved(model: torch.nn.Module, example: tuple[torch.Tensor, ...], recipe: str) -> oracle.Run:
    first = () if recipe == RECIPES["xnnpack"] else (torch.randn(2, 4),)
    with tempfile.TemporaryDirectory() as folder:
        result = trial.export(_BesideALayer(model).eval() if first else model, (*first, *example), recipe)
        result.save(path := Path(folder, "operator.pte"))
        program = etx.load(path)
    return lambda inputs: program(*first, *inputs)[len(first) :]
