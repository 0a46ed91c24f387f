"""Say where the programs of ExecuTorch's own backends run, so that a bundle for another place is refused by cause."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import etx


class _Platform(NamedTuple):
    """``targets`` are the bundles whose devices can have the backend at all."""

    runs_on: str
    remedy: str
    targets: tuple[str, ...]


_APPLE = _Platform(
    "Apple's systems",
    "Add the .pte to an Xcode project that links ExecuTorch's framework for that backend. "
    "For another system, export again with an xnnpack recipe.",
    (),
)
_FOR_PHONES = "Use --for android, or export again with an xnnpack recipe."
_OWN_BUILD = "Use --for android with --android-library, or export again with an xnnpack recipe."
_PLATFORMS = {
    **dict.fromkeys(["CoreMLBackend", "MPSBackend", "MetalBackend"], _APPLE),
    "QnnBackend": _Platform("a Snapdragon with an operating system", _FOR_PHONES, ("android", "cpp")),
    "VulkanBackend": _Platform("a GPU with a Vulkan driver", _FOR_PHONES, ("android", "cpp")),
    "VgfBackend": _Platform("a GPU with a Vulkan driver", _OWN_BUILD, ("android", "cpp")),
    "EnnBackend": _Platform("an Exynos with Android", _OWN_BUILD, ("android",)),
    "EthosUBackend": _Platform("an Ethos-U NPU", "Use --for firmware.", ("firmware", "cpp", "android")),
}


def check(manifest: Mapping[str, Any], target: str) -> None:
    """Refuse a program that no device of this kind of bundle can run, whatever its runtime is built with."""
    for backend in manifest["backends"]:
        if (platform := _PLATFORMS.get(backend)) and target not in platform.targets:
            raise etx.UsageError(
                f"A bundle for {target} cannot run the program: its {backend} runs only on {platform.runs_on}.",
                platform.remedy,
                code="deploy/cannot-bundle",
            )


def remedy_for(backend: str) -> str | None:
    """Return how to ship a program of one of ExecuTorch's own backends, or None for any other backend."""
    return platform.remedy if (platform := _PLATFORMS.get(backend)) else None
