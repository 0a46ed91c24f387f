"""Write a new plugin from the templates. Those in ``template/shared`` are joined by those of the chosen runtime."""

from __future__ import annotations

import os
import re
from pathlib import Path

import etx
from etx_plugin_devkit import installed

RUNTIMES = ("python", "cpp")
_TEMPLATES = Path(__file__).parent / "template"
# These are etx's own distributions, schemes and runner, whether they are installed or not.
_RESERVED = {
    *("etx", "core", "all", "common", "custom", "demo", "executorch"),
    *("xnnpack", "arm", "samsung", "openvino", "qualcomm", "coreml", "devkit", "deploy", "hub", "workbench"),
}
# ExecuTorch finds a backend by its class's name, so a second class of one of these names might never be called.
_EXECUTORCH_BACKENDS = {
    f"{name}Backend" for name in ("Cuda", "Enn", "EthosU", "Metal", "Neuropilot", "Neutron", "Qnn", "Vgf", "Vulkan")
}


def write(name: str, parent: Path, runtime: str = "python") -> Path:
    """Write the folder ``etx-plugin-NAME`` in ``parent``, and return it. The folder must not exist yet."""
    _check_name(name)
    folder = parent / f"etx-plugin-{name}"

    def files() -> dict[str, str]:
        if os.path.lexists(folder):
            raise etx.UsageError(
                f"{folder} exists already.", "Move it, or choose another name or --dir.", code="cannot-write"
            )
        return _render(name, runtime)

    return etx.save_folder(folder, files)


def _render(name: str, runtime: str) -> dict[str, str]:
    import jinja2  # Every listing imports this module, and only this command needs Jinja.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_TEMPLATES / "shared", _TEMPLATES / runtime]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    package = f"etx_plugin_{name.replace('-', '_')}"
    values = {"name": name, "Name": _class_prefix(name), "package": package, "cpp": runtime == "cpp"}
    return {
        path.removesuffix(".jinja").replace("@package@", package): environment.get_template(path).render(values)
        for path in environment.list_templates(["jinja"])
    }


def _class_prefix(name: str) -> str:
    return name.title().replace("-", "")


def _check_name(name: str) -> None:
    """Refuse a name that is taken, or that would need escaping in Python, C++, CMake or TOML."""
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or len(name) > 30:
        raise etx.UsageError(
            f"{name!r} is not a name for a plugin.",
            "Use up to 30 lower-case letters, digits and single hyphens, starting with a letter, such as acme-npu.",
        )
    if name.startswith("etx-"):
        raise etx.UsageError(f"{name} would become etx-plugin-{name}.", "Give the bare name, such as acme.")
    if (entry := installed.entry_points().get(name)) or name in _RESERVED:
        owner = entry.dist.name if entry and entry.dist else "etx itself"
        raise etx.UsageError(f"The name {name} is taken, by {owner}.", "Choose another.")
    if (backend := f"{_class_prefix(name)}Backend") in _EXECUTORCH_BACKENDS:
        raise etx.UsageError(f"The name {name} is taken, by ExecuTorch's {backend}.", "Choose another.")
