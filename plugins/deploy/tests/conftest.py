import hashlib
import os
import platform
import shutil
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import etx
from etx_plugin_deploy import libraries


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all workers, so that each runner is built once."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base


@pytest.fixture(autouse=True)
def cache_folder(shared_folder, monkeypatch):
    monkeypatch.setenv("ETX_CACHE_DIR", str(shared_folder / "cache"))
    return shared_folder / "cache"


@pytest.fixture(scope="session")
def needs():
    """``needs(*names)`` gives the paths of those programs."""

    def find(*names):
        paths = [shutil.which(name) or shutil.which(name, path="/usr/sbin") for name in names]
        if missing := [name for name, path in zip(names, paths, strict=True) if not path]:
            assert not os.environ.get("CI"), f"CI must have {missing}"
            pytest.skip(f"needs {' and '.join(missing)}")
        return paths

    return find


@pytest.fixture
def native(needs):
    needs("g++")
    return etx.get_runner("deploy/native")


@pytest.fixture
def qemu(needs):
    return needs("qemu-aarch64", "aarch64-linux-gnu-g++")[0]


@pytest.fixture(scope="session")
def export():
    """With ExecuTorch's XNNPACK partitioner, or with ``portable`` on its kernels alone. It verifies on request."""

    def run(model, inputs=None, portable=False, verify=False, **arguments):
        lowering = None if portable else etx.LoweringRecipe(partitioners=[XnnpackPartitioner()])
        return etx.export(model, inputs, etx.ExportRecipe(lowering_recipe=lowering), verify=verify, **arguments)

    return run


@pytest.fixture(scope="session")
def digits(export):
    return export("demo:digits", verify=True, max_samples=4)


ACME_SOURCES = {
    "name.h": '#define NAME "AcmeNpuBackend"\n',
    "src dir/acme.cpp": """
        #include <executorch/runtime/backend/interface.h>
        #include "name.h"
        using namespace executorch::runtime;
        const Error registration = register_backend({NAME, get_backend_class("XnnpackBackend")});
    """,
}


@pytest.fixture
def acme(needs, digits, install, tmp_path):
    """``result`` is a program of AcmeNpuBackend, a delegate that is XNNPACK under another name.

    ``supply(*fields)`` installs a plugin whose ``etx.Delegate`` has those fields.
    """
    sources, library = tmp_path / "acme sources", tmp_path / "libacme.so"
    for name, text in ACME_SOURCES.items():
        (sources / name).parent.mkdir(parents=True, exist_ok=True)
        (sources / name).write_text(text)

    def supply(*fields):
        if "library" in fields:
            root = libraries.folder(platform.machine(), print)
            flags = [*libraries.compiler_flags(root), f"-I{sources}", "-shared", "-fPIC", "-Wl,-soname,libacme.so"]
            linked = ["-Wl,--no-as-needed", *libraries.files(root), f"-Wl,-rpath,{root / 'lib'}"]
            subprocess.run([*needs("g++"), *flags, sources / "src dir/acme.cpp", *linked, "-o", library], check=True)
        given = {field: str(library if field == "library" else sources) for field in fields}
        install("acme", f"@hook\ndef get_delegate(backend): return etx.Delegate(**{given})")

    buffer = digits.buffer.replace(b"XnnpackBackend", b"AcmeNpuBackend")
    manifest = digits.manifest | {"backends": ["AcmeNpuBackend"], "sha256": hashlib.sha256(buffer).hexdigest()}
    return SimpleNamespace(result=etx.ExportResult(buffer, manifest), sources=sources, library=library, supply=supply)


class Endless(nn.Module):
    """Its time grows with the square of the length: minutes for 4,000."""

    def forward(self, x):
        rows = x[:, None].expand(-1, x.shape[0])
        return torch.nn.functional.conv2d(rows[None, None], torch.ones(1, 1, 63, 63), padding=31).sum()


@pytest.fixture(scope="session")
def endless(export):
    shapes = {"x": {0: torch.export.Dim("length", min=2, max=4000)}}
    return export(Endless(), (torch.ones(4),), portable=True, dynamic_shapes=shapes)


@pytest.fixture
def runner_processes(monkeypatch):
    """``runner_processes()`` lists the C++ runners that this test has started, here or through its sshd."""
    mark = f"{os.getpid()}-{time.monotonic_ns()}"
    monkeypatch.setenv("ETX_TEST_MARK", mark)

    def find(until=None):
        deadline = time.monotonic() + 30
        while True:
            found = []
            for process in psutil.process_iter(["cmdline", "environ"]):
                is_runner = any(word.endswith("/runner") for word in process.info["cmdline"] or ())
                found += [process] * (is_runner and (process.info["environ"] or {}).get("ETX_TEST_MARK") == mark)
            if until in (None, len(found)) or time.monotonic() > deadline:
                return found
            time.sleep(0.02)

    find.mark = mark
    return find
