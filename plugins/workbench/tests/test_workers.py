"""The pool, with tasks that misbehave. A ``sitecustomize`` module adds them to the workers."""

import psutil
import pytest

from etx_plugin_workbench.workers import Task, run_all

TASKS = """
import os, pathlib, signal, subprocess, sys, time
from etx_plugin_workbench import tasks

def hang(path):
    pathlib.Path(path).write_text(str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]).pid))
    time.sleep(99)

def killed_once(path):
    if not os.path.exists(path):
        open(path, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return {"status": "passed"}

def grow(megabytes):
    held = b"x" * (megabytes << 20)
    time.sleep(1.5)
    return {"status": "passed"}

vars(tasks).update(hang=hang, killed_once=killed_once, grow=grow, crash=os.abort)
"""


@pytest.fixture(autouse=True)
def _misbehaving(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(TASKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def test_a_crash_a_hang_or_a_kill_costs_at_most_one_task(tmp_path):
    pid, mark = tmp_path / "pid", str(tmp_path / "mark")
    tasks = [Task("crash"), Task("hang", {"path": str(pid)}, timeout=5), Task("killed_once", {"path": mark})]
    ended = dict(run_all(tasks, jobs=2))
    assert "SIGABRT" in ended[0]["reason"]
    assert "5 seconds" in ended[1]["reason"]
    assert ended[2] == {"status": "passed"}
    child = int(pid.read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_tasks_that_do_not_fit_together_take_turns():
    ended = dict(run_all([Task("grow", {"megabytes": size}) for size in (150, 150, 400)], jobs=3, memory=280 << 20))
    assert [ended[index]["status"] for index in range(3)] == ["passed", "passed", "failed"]
    assert "memory" in ended[2]["reason"]
