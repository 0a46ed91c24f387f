"""Keep the paths of the exporting machine out of a manifest, whoever put them in a message or an option."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from etx.job.request import Request

_FOLDERS = re.compile(r"(?<![\w.~/-])(?:[\w.~-]*/)+(?=[\w.-])")


def removed(value: Any, request: Request) -> Any:
    """Return ``value`` without the folders in front of file names, and without the names of the samples' files."""
    if isinstance(value, Mapping):
        return {key: removed(item, request) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [removed(item, request) for item in value]
    if not isinstance(value, str):
        return value
    for role, source in (("calibration", request.calibration), ("evaluation", request.evaluation)):
        if isinstance(source, str | os.PathLike):
            inside = r"/\S*[^\s.,:;)]" if os.path.isdir(source) else r"(?![\w/])"
            value = re.sub(rf"(?<![\w./-]){re.escape(os.path.normpath(source))}{inside}", f"the {role} data", value)
    for folder in (os.getcwd(), os.path.expanduser("~")):  # Their names may have spaces.
        if folder != os.sep:
            value = re.sub(rf"(?<![\w./-]){re.escape(folder)}/(?:[\w.~-]+/)*", "", value)
    return _FOLDERS.sub(lambda found: "" if _is_private(found[0]) else found[0], value)


def _is_private(folder: str) -> bool:
    """Tell whether ``folder`` is a real path. One level does not count, as it may be a prefix, as in ``arm/tosa``."""
    # Without its folder, "pip install ./plugins/NAME" would name a stranger's package.
    return (
        folder.count("/") > 1 and folder.removeprefix("./") != "plugins/" and os.path.isdir(os.path.expanduser(folder))
    )
