"""The runner's process: its environment, and a system without POSIX's calls."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import etx
from etx.runtime.child import Child
from etx.runtime.processes.process import CAN_FORK, is_alive


def test_variables_that_the_runtime_sets_are_kept_and_the_others_follow_the_parent(tmp_path, monkeypatch):
    library = tmp_path / "openvino/libs/libopenvino_c.so"
    library.parent.mkdir(parents=True)
    library.touch()
    (tmp_path / "openvino/__init__.py").touch()  # It then comes before an installed OpenVINO.
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("OPENVINO_LIB_PATH", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)  # A server that is waiting will not do.
    monkeypatch.setenv("CHANGED", "old")
    monkeypatch.setenv("REMOVED", "old")
    names = ("OPENVINO_LIB_PATH", "CHANGED", "REMOVED", "ADDED")
    with Child(keep=True) as child:
        monkeypatch.setenv("CHANGED", "new")
        monkeypatch.setenv("ADDED", "new")
        monkeypatch.delenv("REMOVED")
        assert [child.call(os.getenv, name) for name in names] == [str(library), "new", None, "new"]
    monkeypatch.setenv("OPENVINO_LIB_PATH", "mine")
    monkeypatch.delenv("ADDED")
    with Child() as child:
        assert [child.call(os.getenv, name) for name in names] == ["mine", "new", None, None]


CLOSING = """
import os, pathlib, signal, time

class Method:
    def __init__(self, path, name):
        self.close = pathlib.Path(path.decode(), name).touch

    def __call__(self, parent):
        os.kill(parent[0], signal.SIGINT)
        time.sleep(99)
"""


@pytest.mark.skipif(not CAN_FORK, reason="Only a server that forks is used again.")
def test_a_kept_server_gives_clean_workers_and_is_replaced_once_it_has_been_idle():
    with Child(keep=True) as child:
        server = child.call(os.getppid)
        child.call(sys.setrecursionlimit, 1234)
    with Child(keep=True) as child:
        assert child.call(os.getppid) == server
        assert child.call(sys.getrecursionlimit) != 1234
    os.kill(server, signal.SIGALRM)  # As its own alarm does after a minute.
    with Child(keep=True) as child:
        assert child.call(os.getppid) != server


def test_a_method_is_closed_at_the_end_and_after_ctrl_c(tmp_path, monkeypatch):
    (tmp_path / "closing.py").write_text(CLOSING)
    monkeypatch.syspath_prepend(tmp_path)
    runner = etx.Runner("closing", __import__("closing").Method)
    with Child(keep=True) as child:
        child.load(runner, bytes(tmp_path), "ended")
    with pytest.raises(KeyboardInterrupt), Child() as child:  # noqa: PT012
        worker = psutil.Process(child.call(os.getpid))
        child.load(runner, bytes(tmp_path), "interrupted")([os.getpid()])
    assert (tmp_path / "ended").exists()
    assert (tmp_path / "interrupted").exists()
    assert not is_alive(worker)


# Every process imports this as it starts. psutil has its own code for Windows, so here it keeps its signals.
WITHOUT_POSIX = """
import os, select, signal, sys, types
import psutil, subprocess
psutil.signal = types.SimpleNamespace(**vars(signal))
for name in "fork killpg getpgid setsid sched_getaffinity getuid mkfifo".split():
    delattr(os, name)
for name in "SIGKILL SIGHUP SIGALRM SIGCHLD SIGPIPE SIGUSR1 alarm".split():
    delattr(signal, name)
del select.select  # On Windows it takes no pipe.
sys.modules["executorch"] = None  # It sees Linux, and so needs those names.
"""
USE = """
import os, etx
from etx.runtime.child import Child

with Child(fork=True) as child:
    assert child.call(eval, "hasattr(__import__('os'), 'killpg')") is False
    tasks = [etx.Task("os:abort"), etx.Task("time:sleep", [99], timeout=1), etx.Task("operator:add", [1, 2])]
    with etx.WorkerPool(reuse=True) as pool:
        print([getattr(result, "code", result) for _, result in sorted(pool.run(tasks))])
"""


def test_processes_need_no_call_that_windows_lacks(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_POSIX)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = subprocess.run([sys.executable, "-c", USE], capture_output=True, text=True, timeout=120)
    assert done.stdout == "['crashed', 'timeout', 3]\n", done.stderr
