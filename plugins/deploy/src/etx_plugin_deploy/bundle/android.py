"""``--for android`` writes a Gradle module that uses ExecuTorch's Android library."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import etx
from etx_plugin_deploy import cache
from etx_plugin_deploy.bundle import android_libraries, chat, description, folder, names
from etx_plugin_deploy.bundle.description import Description
from etx_plugin_deploy.bundle.rendering import render


class _Type(NamedTuple):
    """A type has a Kotlin array, and the members of ``org.pytorch.executorch.Tensor`` that take and return it."""

    array: str
    make: str
    read: str


_TYPES = {
    "uint8": _Type("ByteArray", "fromBlobUnsigned", "dataAsUnsignedByteArray"),
    "int8": _Type("ByteArray", "fromBlob", "dataAsByteArray"),
    "int32": _Type("IntArray", "fromBlob", "dataAsIntArray"),
    "int64": _Type("LongArray", "fromBlob", "dataAsLongArray"),
    "float16": _Type("ShortArray", "fromBlob", "dataAsShortArray"),
    "float32": _Type("FloatArray", "fromBlob", "dataAsFloatArray"),
    "float64": _Type("DoubleArray", "fromBlob", "dataAsDoubleArray"),
}


def check(result: etx.ExportResult, own_libraries: Sequence[str]) -> None:
    if core := description.core_of(result.manifest):
        raise etx.UsageError(
            f"The program needs the kernels of the {core}, which is a microcontroller's core.",
            "Use --for firmware, or export again with an xnnpack recipe.",
            code="deploy/cannot-bundle",
        )
    android_libraries.choose(result.manifest, own_libraries)
    description.check_types(result, _TYPES, "ExecuTorch's Android library")
    if result.manifest.get("shared_state"):
        raise etx.UsageError(
            "The methods share state, and ExecuTorch's Android library gives each its own memory.",
            "Use --for cpp, or pass that state as an input and an output.",
            code="deploy/cannot-bundle",
        )


def files(model: Description, progress: cache.Progress, own_libraries: Sequence[str]) -> folder.Files:
    model = dataclasses.replace(model, style=names.camel)
    libraries = android_libraries.choose(model.manifest, own_libraries)
    model = dataclasses.replace(model, linked=set(model.manifest["backends"]) - set(libraries.unlinked))
    if absent := ", ".join(libraries.unlinked):
        message = f"The usual Android library lacks {absent}. Build one that has it, and give --android-library."
        description.warn(message, code="deploy/cannot-bundle")
    package, talk = f"models.{model.identifier}", chat.of(model, applied=())
    # An app's assets are those of all its modules together.
    assets, code = f"{model.identifier}/", f"kotlin/{package.replace('.', '/')}"
    values = {"model": model, "package": package, "assets": assets, "types": _TYPES, "chat": talk}
    values |= {"libraries": libraries.coordinates, "npu": libraries.snapdragon, "is_own_library": bool(own_libraries)}
    sources = ["Model.kt", "Values.kt", *["Chat.kt"] * bool(talk), *["Npu.kt"] * bool(libraries.snapdragon)]
    rendered = {
        **{name: name for name in ("README.md", "build.gradle.kts", "settings.gradle.kts", "gradle.properties")},
        "src/main/AndroidManifest.xml": "AndroidManifest.xml",
        **{f"src/main/{code}/{name}": name for name in sources},
        f"src/androidTest/{code}/ModelTest.kt": "ModelTest.kt",
    }
    return {
        **model.program_files(f"src/main/assets/{assets}"),
        **model.delegate_sources(),
        **model.test_files("src/androidTest/assets/"),
        **{path: render(f"android/{template}", **values) for path, template in rendered.items()},
    }


def next_step(destination: Path) -> str:
    return f"With a phone attached, run `gradle connectedAndroidTest` in {destination}."
