"""Define the arguments of ``etx export``. ``etx.Draft`` takes them too, and ``etx verify`` takes some of them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from etx.errors import UsageError
from etx.job import flags
from etx.job.request import EXAMPLE, Request

_PATH = click.Path(path_type=Path)
_MODEL_FLAGS = [
    click.option(
        "-M", "--model-option", "model_options", multiple=True, metavar="KEY=VALUE", help="An option of the scheme."
    ),
    click.option(
        "--input", "inputs", multiple=True, metavar="[NAME=]1x3x224x224[:int64]", help="The shape of an input."
    ),
    click.option(
        "--calibrate",
        "calibration",
        type=click.Path(),
        help=f"Samples for static quantization, or the word {EXAMPLE} for the example input alone.",
    ),
    click.option("--eval", "evaluation", type=_PATH, help="Samples for verification."),
    click.option("--max-samples", type=int, metavar="N", help="The most samples to read; for a hub model, 200."),
    click.option("--dynamic", multiple=True, metavar="NAME:AXIS=MIN..MAX", help="An axis whose size varies."),
    click.option("--plugin", "plugins", multiple=True, metavar="NAME", help="Have this plugin take part too."),
]
_VERIFICATION_FLAGS = [
    click.option("--min-sqnr", type=float, metavar="DB", help="Fail under this signal-to-noise ratio."),
    click.option("--min-agreement", type=float, metavar="SHARE", help="Fail under this top-1 agreement, from 0 to 1."),
    click.option("--max-kl", type=float, metavar="NATS", help="For generation: fail over this KL divergence a token."),
    click.option(
        "--metric",
        "metrics",
        multiple=True,
        metavar="NAME",
        help="From `etx metrics`, or FILE.py:FUNCTION. It repeats.",
    ),
    click.option("--max-drop", multiple=True, metavar="NAME=AMOUNT", help="Fail if this metric gets worse by more."),
    flags.runner_flags,
]
_EXPORT_FLAGS = [
    click.argument("model"),
    click.option("-r", "--recipe", required=True, metavar="RECIPE", help="A name from `etx recipes`."),
    click.option(
        "-o",
        "--output",
        "path",
        required=True,
        type=click.Path(),
        metavar="OUT.pte",
        help="Where to write the program: a file, or a folder with a final slash.",
    ),
    click.option("-O", "--option", "options", multiple=True, metavar="KEY=VALUE", help="An option of the recipe."),
    click.option("--cpu-recipe", metavar="RECIPE", help="A second recipe, for what the first leaves on the CPU."),
    *_MODEL_FLAGS,
    click.option("--pass", "passes", multiple=True, metavar="PASS", help="Also run this pass."),
    click.option(
        "--skip-pass", "skip_passes", multiple=True, metavar="PASS", help="Leave out this pass of the recipe."
    ),
    click.option("--keep-float", multiple=True, metavar="GLOB", help="Leave these modules unquantized."),
    click.option("--keep-on-cpu", multiple=True, metavar="GLOB", help="Leave these modules undelegated."),
    click.option("--train", metavar="FILE.py:FUNCTION", help="The function that trains the model, with -O qat=true."),
    click.option("--fit-on", default="cpu", metavar="DEVICE", help="Where to fit the weights: cpu, cuda or mps."),
    *_VERIFICATION_FLAGS,
    click.option("--no-verify", is_flag=True, help="Do not run the program."),
    click.option("--no-cache", is_flag=True, help="Neither read nor write the cache."),
    click.option("--debug", is_flag=True, help="Show tracebacks and logs; keep each stage's graph in OUT.pte.debug/."),
    click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON value."),
]


def options(command: Any) -> Any:
    """Decorate a click command with the arguments of ``etx export``."""
    return _decorate(_EXPORT_FLAGS, command)


def verify_options(command: Any) -> Any:
    """Decorate a click command with only the flags for the model, its data and its verification."""
    return _decorate([*_MODEL_FLAGS, *_VERIFICATION_FLAGS], command)


def _decorate(decorators: Sequence[Any], command: Any) -> Any:
    for add in reversed(decorators):
        command = add(command)
    return command


def parse(arguments: Sequence[str]) -> Request:
    """Parse the arguments of ``etx export``, given without ``-o``, into a request."""
    command = click.command()(options(lambda: None))
    try:
        fields = command.make_context("etx export", ["-o", "unused", *map(str, arguments)]).params
    except click.ClickException as error:
        raise UsageError(error.format_message(), "`etx export --help` lists the flags.") from None
    del fields["path"], fields["as_json"]
    return to_request(use_cache=not fields.pop("no_cache"), **fields)


def to_request(
    model_options: Sequence[str],
    inputs: Sequence[str],
    dynamic: Sequence[str],
    max_drop: Sequence[str],
    options: Sequence[str] = (),
    no_verify: bool = False,
    **fields: Any,
) -> Request:
    if fields["calibration"] not in (None, EXAMPLE):
        fields["calibration"] = Path(fields["calibration"])
    elif fields["calibration"] and Path(EXAMPLE).exists():
        raise UsageError(
            f"--calibrate {EXAMPLE} asks for the example input alone, and there is also a path of that name here.",
            f"Write ./{EXAMPLE} for those samples, or run the command in another folder.",
            code="bad-samples",
        )
    for samples in (fields["calibration"], fields["evaluation"]):
        if isinstance(samples, Path) and not samples.exists():
            raise UsageError(f"The samples {samples} do not exist.", "Check the path.", code="missing-file")
    shapes, axes = flags.input_shapes(inputs), flags.dynamic_axes(dynamic)
    flags.check_upper_bounds(shapes, axes)
    return Request(
        options=flags.options(options),
        model_options=flags.options(model_options, "-M"),
        input_shapes=shapes,
        dynamic_axes=axes,
        max_drop=flags.max_drops(max_drop),
        verify=not no_verify,
        **fields,
    )
