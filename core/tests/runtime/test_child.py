"""The runner's process: its environment, and a system without POSIX's calls."""

import os
import subprocess
import sys

from etx.runtime.child import Child


def test_variables_that_the_runtime_sets_are_kept_and_the_others_follow_the_parent(tmp_path, monkeypatch):
    library = tmp_path / "openvino/libs/libopenvino_c.so"
    library.parent.mkdir(parents=True)
    library.touch()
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
