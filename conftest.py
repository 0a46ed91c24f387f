"""Fixtures for the tests of every distribution."""

import gc
import json
import os
import signal
import sys
import textwrap
from dataclasses import dataclass

import pytest

from etx.cli import main
from etx.registry import discovery
from etx.runtime import child

# The tests run in two processes, and the tensors are small.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# `etx export` sets this too, and the environment must not change within a test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
gc.set_threshold(200_000)
# A shell starts a background job with Ctrl-C ignored, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def runner_libraries():
    """These are the libraries that a suite's runners import. A suite's own conftest.py may name others."""
    return ["sympy"]


@pytest.fixture(autouse=True)
def _import_runner_libraries_once(runner_libraries, monkeypatch):
    """Each program is run in a new fork of one server. The server imports the libraries, so that no fork has to."""
    begin = child._Server.begin

    def begin_with_libraries(server):
        server.call(exec, f"import {', '.join(runner_libraries)}", {})
        begin(server)

    monkeypatch.setattr(child._Server, "begin", begin_with_libraries)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ETX_CACHE_DIR", str(folder))
    return folder


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def assert_error(self, code, *words):
        """A short error that has this exit code and holds each of the words."""
        assert self.code == code, self.err
        assert "Traceback" not in self.err
        assert sum(not line.endswith("...") for line in self.err.splitlines()) <= 10, self.err  # Without progress.
        assert self.out == "" or set(json.loads(self.out)) == {"error"}
        for word in words:
            assert word in self.err


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Run ``etx`` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        capfd.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        signal.signal(signal.SIGTERM, handler)
        return Outcome(exit_.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a plugin and its metadata on the import path, as pip would. The source may use ``etx`` and ``hook``."""
    site, modules = tmp_path / "site", []
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def forget():
        discovery.entry_points.cache_clear()
        discovery.load_plugin.cache_clear()

    def add(prefix, source, distribution=None, api="ETX_API = 1"):
        distribution = distribution or f"etx-plugin-{prefix}"
        module = distribution.replace("-", "_")
        (site / f"{module}.py").write_text(f"import etx\nhook = etx.hookimpl\n{api}\n{textwrap.dedent(source)}")
        info = site / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[etx]\n{prefix} = {module}\n")
        os.utime(site, ns=(len(modules), len(modules)))  # Finders cache a folder by its time.
        modules.append(module)
        forget()
        return site

    yield add
    for module in modules:
        sys.modules.pop(module, None)
    forget()


@pytest.fixture
def module_of():
    """``module_of(function, **parts)``: a module in eval mode whose forward is ``function(self, ...)``."""
    import torch

    def make(forward, **parts):
        module = type("Net", (torch.nn.Module,), {"forward": forward})()
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                module.register_buffer(name, part)
            else:
                setattr(module, name, part)
        return module.eval()

    return make


@pytest.fixture(scope="session")
def holds():
    """``holds(name, build)`` is a property test of a pass, over values as well as shapes.

    ``build(draw)`` gives a module in which the pass has work to do, and the shapes of its inputs. Their values are of
    any size, and may be offset, sparse or skewed. ``check_pass`` adds its probes of each: zeros, constants, outliers.
    """
    import torch
    from hypothesis import given, settings
    from hypothesis import strategies as st

    from etx.testing import check_pass

    forms = [lambda x: x, lambda x: x + 30, lambda x: x * (x > 1), lambda x: -x.exp()]
    values = st.tuples(st.sampled_from(forms), st.sampled_from([1.0, 1e-6, 0.02, 100.0, 1e6]))

    def run(name, build, tolerance=1e-4, **arguments):
        @settings(max_examples=int(os.environ.get("ETX_EXAMPLES", "8")), deadline=None, derandomize=True, database=None)
        @given(st.data())
        def test(data):
            torch.manual_seed(data.draw(st.integers(0, 9)))
            module, *shapes = build(data.draw)
            form, size = data.draw(values)
            inputs = tuple(form(torch.randn(shape)) * size for shape in shapes)
            atol = tolerance * max(float(module.eval()(*inputs).detach().abs().max()), 1e-3)
            assert check_pass(name, module, inputs, atol=atol, **arguments).changed

        test()

    return run
