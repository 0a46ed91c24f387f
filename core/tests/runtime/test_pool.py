"""``etx.WorkerPool``, with tasks that misbehave."""

import os
import subprocess
import sys
import time

import psutil
import pytest

import etx
from etx.runtime.processes.process import is_alive

TASKS = """
import os, pathlib, signal, subprocess, sys, time

def hang(path):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"], start_new_session=True)
    pathlib.Path(f"{path}.new").write_text(f"{os.getpid()} {child.pid}")
    os.replace(f"{path}.new", path)
    time.sleep(99)

def killed_once(path):
    if not os.path.exists(path):
        open(path, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return "passed"

def crash_beside_a_fork():
    if not os.fork():
        time.sleep(99)
    print("out of luck", flush=True)
    os.abort()

def grow(megabytes):
    held = b"x" * (megabytes << 20)
    time.sleep(1.5)
    return "passed"
"""


@pytest.fixture(autouse=True)
def _misbehaving(tmp_path, monkeypatch):
    (tmp_path / "misbehaving.py").write_text(TASKS)
    monkeypatch.syspath_prepend(tmp_path)


def run(tasks, *arguments, **settings):
    with etx.WorkerPool(*arguments, **settings) as pool:
        return [result for _, result in sorted(pool.run(tasks))]


def any_alive(path):
    return any(psutil.pid_exists(pid) and is_alive(psutil.Process(pid)) for pid in map(int, path.read_text().split()))


def test_a_crash_a_hang_or_a_kill_costs_at_most_one_task(tmp_path):
    crashed, hung, retried, failed = run(
        [
            etx.Task("misbehaving:crash_beside_a_fork"),
            etx.Task("misbehaving:hang", [tmp_path / "pids"], timeout=5),
            etx.Task("misbehaving:killed_once", [tmp_path / "mark"]),
            etx.Task("operator:truediv", [1, 0]),
        ],
        2,
    )
    assert (crashed.code, hung.code, retried, failed.code) == ("crashed", "timeout", "passed", "run-failed")
    assert "SIGABRT). Its last words: out of luck" in crashed.cause
    assert "5 seconds" in hung.cause
    assert "ZeroDivisionError" in failed.cause
    assert not any_alive(tmp_path / "pids")


def test_tasks_that_do_not_fit_together_take_turns():
    *passed, large = run([etx.Task("misbehaving:grow", [size]) for size in (150, 150, 400)], 3, memory=280 << 20)
    assert (passed, large.code) == (["passed", "passed"], "out-of-memory")


@pytest.mark.parametrize(("reuse", "processes"), [(False, 3), (True, 2)])
def test_a_process_is_reused_on_request_until_it_dies(reuse, processes):
    tasks = [etx.Task("os:getpid"), etx.Task("os:getpid"), etx.Task("os:abort"), etx.Task("os:getpid")]
    assert len({pid for pid in run(tasks, 1, reuse=reuse) if isinstance(pid, int)}) == processes


def test_a_task_has_its_folder_and_variables(tmp_path):
    tasks = [etx.Task("os:getcwd", folder=str(tmp_path)), etx.Task("os:getcwd"), etx.Task("os:getenv", ["COLOUR"])]
    assert run(tasks, 1, variables={"COLOUR": "red"}, reuse=True) == [str(tmp_path), os.getcwd(), "red"]


def test_workers_end_with_a_parent_that_is_killed(tmp_path):
    script = "import etx; list(etx.WorkerPool().run([etx.Task('misbehaving:hang', ['pids'])]))"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as parent:
        while not (tmp_path / "pids").exists():
            assert parent.poll() is None
            time.sleep(0.05)
        assert any_alive(tmp_path / "pids")
        parent.kill()
    deadline = time.monotonic() + 20
    while any_alive(tmp_path / "pids") and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any_alive(tmp_path / "pids")


def test_an_error_keeps_the_process_and_a_task_that_exits_or_cannot_be_sent_is_reported():
    tasks = [etx.Task("os:getpid"), etx.Task("operator:truediv", [1, 0]), etx.Task("builtins:print", [lambda: 1])]
    first, failed, unsent, last, exited = run([*tasks, etx.Task("os:getpid"), etx.Task("os:_exit", [0])], 1, reuse=True)
    assert (failed.code, unsent.code, exited.code, last) == ("run-failed", "plugin-failed", "crashed", first)


def test_a_script_without_a_main_guard_runs_once_even_as_a_daemon(tmp_path):
    (tmp_path / "script.py").write_text(
        "import etx, multiprocessing\n"
        "multiprocessing.current_process().daemon = True\n"
        "print('started', file=open('log', 'a'), flush=True)\n"
        "with etx.WorkerPool() as pool:\n"
        "    print(list(pool.run([etx.Task('operator:add', [1, 2])])))\n"
    )
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "[(0, 3)]\n"
    assert (tmp_path / "log").read_text() == "started\n"
