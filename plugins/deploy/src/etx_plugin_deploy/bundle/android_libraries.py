"""Choose the Maven artifacts of an Android bundle.

Each of ExecuTorch's artifacts is the whole library with XNNPACK and at most one more backend, so an app has only one.
A manifest is not trusted: it chooses among the artifacts named here, and gives only the numbers of their versions.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import etx
from etx_plugin_deploy import delegates, libraries
from etx_plugin_deploy.bundle import description

_QUALCOMM = "QnnBackend"
_FLAVORS = {_QUALCOMM: "-qnn", "VulkanBackend": "-vulkan"}
_COORDINATES = re.compile(r"[\w.-]+:[\w.-]+:[\w.+-]+", re.ASCII)
_OWN_BUILD = "build ExecuTorch's Android library with {}, and name it with --android-library GROUP:NAME:VERSION."


@dataclass(frozen=True)
class Snapdragon:
    """The chip that a program was compiled for, the number of its NPU's architecture, and the compiler's release."""

    soc: str
    architecture: str
    qnn_version: str


@dataclass(frozen=True)
class Libraries:
    """``unlinked`` are the backends that the artifacts lack, and whose sources the bundle has."""

    coordinates: Sequence[str]
    snapdragon: Snapdragon | None
    unlinked: Sequence[str]


def choose(manifest: Mapping[str, Any], own: Sequence[str]) -> Libraries:
    """Return the libraries that run the program. ``own`` are the user's artifacts, which have all of its backends."""
    if odd := [text for text in own if not _COORDINATES.fullmatch(text)]:
        raise etx.UsageError(f"--android-library {odd[0]!r} is not Maven coordinates.", "Give GROUP:NAME:VERSION.")
    needed = [] if own else sorted(set(manifest["backends"]) - libraries.BACKENDS)
    usual = f"org.pytorch:executorch-android{{}}:{description.runtime_version(manifest)}"
    offered = {name: [usual.format(_FLAVORS[name])] if name in _FLAVORS else _from_plugin(name) for name in needed}
    unlinked = [name for name in needed if not offered[name]]
    if absent := [name for name in unlinked if not ((found := delegates.find(name)) and found.units)]:
        raise etx.UsageError(
            f"The program needs {', '.join(absent)}, which none of ExecuTorch's Android libraries has, "
            "and which no installed plugin supplies for Android.",
            f"Export again with an xnnpack recipe. Or {_OWN_BUILD.format('that backend')}",
            code="deploy/cannot-bundle",
        )
    if len(choices := {tuple(found) for found in offered.values() if found}) > 1:
        raise etx.UsageError(
            f"The program needs {' and '.join(needed)}, and no one Android library has them all.",
            f"Leave to XNNPACK what the first backend does not take. Or {_OWN_BUILD.format('them all')}",
            code="deploy/cannot-bundle",
        )
    coordinates = list(own or next(iter(choices), [usual.format("")]))
    if snapdragon := _snapdragon(manifest) if _QUALCOMM in manifest["backends"] else None:
        # ExecuTorch's artifact may ask for an older QNN, which refuses what a newer one has compiled.
        coordinates.append(f"com.qualcomm.qti:qnn-runtime:{snapdragon.qnn_version}")
    return Libraries(coordinates, snapdragon, unlinked)


def _from_plugin(backend: str) -> Sequence[str]:
    given = delegate.android_libraries if (delegate := etx.find_delegate(backend)) else ()
    if isinstance(given, str) or not all(_COORDINATES.fullmatch(str(text)) for text in given):
        raise delegates.fault(backend, f"its android_libraries are {given!r}, not a list of GROUP:NAME:VERSION")
    return given


def _snapdragon(manifest: Mapping[str, Any]) -> Snapdragon:
    def read(key: str, pattern: str) -> str:
        if found := re.fullmatch(pattern, str(description.section(manifest, "backend").get(key) or ""), re.ASCII):
            return found[1]
        raise etx.UsageError(
            f"The program needs {_QUALCOMM}, and its manifest has no valid backend.{key}. "
            "So the chip and the release of QNN that it needs are not known.",
            "Export again with a qualcomm recipe, which records them.",
            code="deploy/cannot-bundle",
        )

    return Snapdragon(
        read("soc", r"(\w+)"), read("htp_arch", r"[vV]?(\d+)"), read("qnn_version", r"v?(\d+\.\d+\.\d+)(?:[._]\w+)*")
    )
