"""What a recipe can try before it leaves a module in float."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import etx
from etx_plugin_workbench import flags

# They fit weights and ranges to the samples. That takes long, and leaves the program as fast and as small.
_FITTING_PASSES = ("common/equalize", "common/smooth", "common/gptq")


def values_of(arguments: Sequence[str], flag: str) -> list[str]:
    return [value for name, value in itertools.pairwise(arguments) if name == flag]


def _open_passes(arguments: Sequence[str], by_default: bool) -> list[str]:
    """Those that the user has neither asked for nor skipped."""
    spec, typed = flags.spec_of(arguments[2]), {*values_of(arguments, "--pass"), *values_of(arguments, "--skip-pass")}
    return [name for name in _FITTING_PASSES if spec and name not in typed and (name in spec.passes) == by_default]


def default_passes(arguments: Sequence[str]) -> list[str]:
    return _open_passes(arguments, by_default=True)


def missing_passes(arguments: Sequence[str]) -> list[str]:
    """Those that are installed, and that the recipe does not run."""

    def can_be_added(name: str) -> bool:
        try:
            etx.Draft([*arguments, "--pass", name])
        except etx.EtxError:
            return False
        return True

    return list(filter(can_be_added, _open_passes(arguments, by_default=False)))


def promoting_options(arguments: Sequence[str]) -> list[str]:
    """The recipe's options that make the modules which they name more precise, unless the user has set them."""
    spec, typed = flags.spec_of(arguments[2]), set(map(flags.option_name, arguments))
    extras = {name: field.json_schema_extra for name, field in spec.options.model_fields.items()} if spec else {}
    return [
        name
        for name, extra in extras.items()
        if isinstance(extra, dict) and extra.get("promotes") and name not in typed
    ]


def each(flag: str, values: Sequence[str]) -> list[str]:
    return [part for value in values for part in (flag, value)]
