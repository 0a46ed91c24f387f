"""Record the installed etx as a release: ``python record.py FOLDER``, which ``nox -s record_release`` runs."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import surface
import torch

import etx

# The scaffold lacks these hooks. Each file of vendor/ is added to it if the release has that file's hook.
VENDOR_FILES = {"tools": "get_commands", "measuring": "get_supported_metrics"}
DIGITS = "demo:digits --max-samples 8"
PROGRAMS = {
    "xnnpack": f"{DIGITS} -r xnnpack/int8-static --dynamic x:0=1..4 --keep-float classifier",
    "tosa": f"{DIGITS} -r arm/tosa-int8 -O quantized_io=true",
    "ethos-u": f"{DIGITS} -r arm/ethos-u55-int8 -O sram_budget=512KiB --keep-on-cpu classifier",
    "samsung": f"{DIGITS} -r samsung/preview-a8w8",
}
# Only a board runs it.
NOT_RUN = ("ethos-u",)
# Each runs in a copy of the record, with --json.
COMMANDS = [
    *(f"export {arguments} -o new.pte" for arguments in PROGRAMS.values()),
    "run xnnpack.pte --inputs inputs.npz -o new.npz",
    "bench xnnpack.pte --seconds 0",
    "recipes",
    "passes",
    "plugins",
    "doctor",
    "cache info",
    "cache clear",
    f"compare {DIGITS} -r xnnpack/fp32",
    f"explain {DIGITS} -r xnnpack/int8-static",
    f"tune {DIGITS} -r xnnpack/int8-static --min-sqnr 20 --goal size -o new.pte",
    "batch etx.toml",
    "conformance samsung --case relu",
]
BATCH = """\
format = 1
output = "programs"
timeout = "10m"
max_size = "1MB"
min_sqnr = 20

[models.digits]
model = "demo:digits"
input = "x=1x1x8x8"
dynamic = ["x:0=1..4"]
calibrate = "inputs.npz"
eval = "inputs.npz"
files = []
max_samples = 4
keep_on_cpu = []

[[models.digits.recipes]]
name = "xnnpack_pt2e_int8_static_per_channel"
label = "small"
options = { quantize_embeddings = false }
passes = ["common/fold-scales"]
skip_passes = ["common/simplify", "common/gelu"]
keep_float = ["classifier"]
min_agreement = 0.5
"""


class Counter(torch.nn.Module):
    """State, a constant argument, and nested inputs and outputs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))

    def forward(self, pair, scale):
        self.total.add_(pair["a"] * scale)
        return {"total": self.total + 0, "rest": (pair["b"] * 2, None)}


def run(*arguments):
    done = subprocess.run([sys.executable, "-m", "etx", *arguments, "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def write_programs():
    np.savez_compressed("inputs.npz", x=np.random.default_rng(0).random((4, 1, 8, 8), np.float32))
    for name, arguments in PROGRAMS.items():
        run("export", *arguments.split(), "-o", f"{name}.pte")
        if name not in NOT_RUN:
            run("run", f"{name}.pte", "--inputs", "inputs.npz", "-o", f"{name}.npz")
    methods = {"count": Counter().eval(), "rectify": torch.nn.ReLU()}
    examples = {"count": ({"a": torch.ones(2), "b": torch.ones(3)}, 2), "rectify": (torch.ones(2),)}
    etx.export(methods, examples, etx.ExportRecipe()).save("methods.pte")


def write_plugin(folder, facts):
    """Write a vendor's plugin: the release's own scaffold, with a scheme, a command, a metric and a runner added."""
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", "etx", "new-plugin", "acme", "--dir", scratch], check=True)
        unneeded = shutil.ignore_patterns(".*", "tests", "noxfile.py")
        plugin = shutil.copytree(Path(scratch, "etx-plugin-acme"), folder / "etx-plugin-acme", ignore=unneeded)
    package = plugin / "src" / "etx_plugin_acme"
    with (package / "__init__.py").open("a") as hooks:
        hooks.write("\n\n")
        for name, hook in sorted(VENDOR_FILES.items()):
            if f"hook {hook}" in facts:
                shutil.copy(Path(__file__).parent / "vendor" / f"{name}.py", package)
                hooks.write(f"from etx_plugin_acme.{name} import *  # noqa: E402, F403\n")


def record(folder):
    folder.mkdir()
    with contextlib.chdir(folder):
        write_programs()
        Path("etx.toml").write_text(BATCH)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(shutil.copytree(folder, f"{scratch}/record")):
        found = surface.of_installed(run)
        keys = {command: sorted(surface.json_keys(run(*command.split()))) for command in COMMANDS}
    write_plugin(folder, found.facts)
    content = {"facts": sorted(found.facts), "required": dict(sorted(found.required.items())), "json_keys": keys}
    (folder / "surface.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ETX_CACHE_DIR"] = cache
        record(Path(sys.argv[1]).resolve())
