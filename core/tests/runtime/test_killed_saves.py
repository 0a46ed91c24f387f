"""A save is killed before each of its changes to the disk in turn, and leaves the old set of files or the new."""

import dataclasses
import errno
import hashlib
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import etx
from etx.program.saving import system

STEPS = {"open", "os.rename", "os.symlink", "os.link", "os.mkdir", "os.remove", "os.rmdir", "os.chmod", "ctypes.dlsym"}
SIDE_FILES = {
    "none": ({}, {}),
    "same-names": ({"a.txt": b"1", "b.txt": b"1"}, {"a.txt": b"2", "b.txt": b"2"}),
    "other-names": ({"a.txt": b"1", "b.txt": b"1"}, {"a.txt": b"2", "c.txt": b"2"}),
    "gained": ({}, {"a.txt": b"2"}),
    "lost": ({"a.txt": b"1"}, {}),
    "first": (None, {"a.txt": b"2"}),
}


@pytest.fixture(scope="module")
def result():
    """``result(index, files)`` is one of two programs, with those side files."""
    layers = (torch.nn.Linear(2, 2) for _ in range(2))
    both = [etx.export(layer, (torch.ones(1, 2),), etx.ExportRecipe(), verify=False) for layer in layers]

    def with_files(index, files):
        listed = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        return dataclasses.replace(both[index], manifest=both[index].manifest | {"files": listed}, files=files)

    return with_files


def visible(folder):
    """What any program finds there, without etx."""
    found = {}
    for path in folder.glob("[!.]*"):
        if path.is_dir():
            found |= {f"{path.name}/{name}": content for name, content in visible(path).items()}
        elif path.exists():
            found[path.name] = path.read_bytes()
    return found


def is_tidy(folder):
    return not any(path.is_symlink() or path.name.startswith(".") for path in folder.rglob("*"))


def in_child(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def stopped_at(step, save, number=signal.SIGKILL):
    """Run ``save`` in a process that gets the signal before that step. False if there are fewer steps."""

    def work():
        count = itertools.count()

        def hear(event, arguments):
            is_reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if event in STEPS and not is_reading and next(count) == step:
                os.kill(os.getpid(), number)

        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        sys.addaudithook(hear)
        save()
        os._exit(0)

    (process := in_child(work)).join()
    assert process.exitcode in (0, -number)
    return bool(process.exitcode)


def each_stop(folder, prepare, save, number=signal.SIGKILL):
    """Yields the old and the new files, with ``folder`` as each stop in turn has left it."""

    def start():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        prepare()
        return visible(folder)

    start(), save()
    new = visible(folder)
    for step in itertools.count():
        old = start()
        if not stopped_at(step, save, number):
            break
        yield old, new
    assert step > 5


def saves(result, path, case):
    old, new = SIDE_FILES[case]
    return (lambda: old is None or result(0, old).save(path)), lambda: result(1, new).save(path)


@pytest.mark.parametrize("case", SIDE_FILES)
def test_a_save_killed_at_any_step_leaves_the_old_set_or_the_new(result, tmp_path, case):
    path, outcomes = tmp_path / "out" / "a.pte", []
    prepare, save = saves(result, path, case)
    for old, new in each_stop(path.parent, prepare, save):
        found = visible(path.parent)
        assert found in (old, new)
        outcomes.append(found == new)
        side = {name.partition("/")[2] for name in found if "/" in name}
        assert {file.name for file in path.parent.glob("a.pte.files/*")} == side
        if found:
            copy = shutil.copytree(path.parent, tmp_path / f"copy-{len(outcomes)}", symlinks=True)
            read = etx.ExportResult.read(copy / "a.pte")
            assert (read.buffer, set(read.files), visible(copy)) == (found["a.pte"], side, found)
            assert not any(file.is_symlink() for file in copy.glob("[!.]*"))
        save()
        assert visible(path.parent) == new
        assert is_tidy(path.parent)
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {False, True}


def test_the_tidying_can_be_killed_too(result, tmp_path):
    path = tmp_path / "out" / "a.pte"
    prepare, save = saves(result, path, "other-names")
    for _ in each_stop(path.parent, prepare, save):
        found = visible(path.parent)
        for step in range(1, 99) if path.is_symlink() else ():
            if not stopped_at(step, lambda: etx.ExportResult.read(path)):
                break
            assert visible(path.parent) == found


def test_a_hangup_leaves_ordinary_files(result, tmp_path):
    path = tmp_path / "out" / "a.pte"
    for old, new in each_stop(path.parent, *saves(result, path, "other-names"), signal.SIGHUP):
        assert visible(path.parent) in (old, new)
        assert not any(file.is_symlink() for file in path.parent.glob("[!.]*"))


def test_a_killed_save_over_links_leaves_both_sets_whole(result, tmp_path):
    earlier = result(0, {"a.txt": b"1", "b.txt": b"1"}).save(tmp_path / "v1" / "a.pte").parent
    path, before = tmp_path / "out" / "a.pte", visible(earlier)

    def prepare():
        for name in os.listdir(earlier):
            (path.parent / name).symlink_to(Path("..", "v1", name))

    for old, new in each_stop(path.parent, prepare, lambda: result(1, {"a.txt": b"2"}).save(path)):
        assert visible(path.parent) in (old, new)
        assert etx.ExportResult.read(path).buffer == path.read_bytes()
        assert visible(path.parent) in (old, new)
        assert visible(earlier) == before


@pytest.mark.parametrize("lacks", ["exchange", "links"])
@pytest.mark.parametrize("case", ["other-names", "gained"])
def test_on_a_simpler_file_system_etx_still_reads_a_whole_set(result, tmp_path, monkeypatch, lacks, case):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(system, "exchange", lambda first, second: False)
    for name in ("symlink", "link") if lacks == "links" else ():
        monkeypatch.setattr(os, name, refuse)
    path = tmp_path / "out" / "a.pte"
    for old, new in each_stop(path.parent, *saves(result, path, case)):
        found = visible(path.parent).items()
        assert found <= old.items() or found <= new.items()
        read = etx.ExportResult.read(path)
        assert visible(path.parent) in (old, new)
        assert read.buffer == path.read_bytes()


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_is_changed_all_or_not_at_all(tmp_path, exists):
    folder = tmp_path / "out" / "app"
    files = {"a": "1", "mine": "1", "src/b": "1", "src/mine": "1", "gone/c": "1"}
    changes = {"a": "2", "src/b": "2", "src/deep/d": "2", "more/e": "2", "gone/c": None}

    def save():
        etx.save_folder(folder, lambda: changes)

    for old, new in each_stop(folder.parent, lambda: exists and etx.save_folder(folder, lambda: files), save):
        assert visible(folder.parent) in (old, new)
        assert ("app/src/mine" in new, "app/gone/c" in new) == (exists, False)
        save()
        assert visible(folder.parent) == new
        assert is_tidy(folder)


def test_saves_to_one_path_take_turns_and_a_reader_gets_one_of_them(result, tmp_path):
    both = [result(index, files) for index, files in enumerate(SIDE_FILES["other-names"])]
    path = both[0].save(tmp_path / "a.pte")
    writers = [in_child(lambda one=one: [one.save(path) for _ in range(40)]) for one in both * 2]
    while any(writer.is_alive() for writer in writers):
        assert etx.ExportResult.read(path) in both
    assert [writer.exitcode for writer in writers] == [0] * 4
    assert is_tidy(tmp_path)
    assert len(visible(tmp_path)) == 4


def test_a_loaded_program_keeps_its_own_side_files(result, tmp_path):
    program = etx.load(result(0, {"a.txt": b"1"}).save(tmp_path / "a.pte"))
    result(1, {"a.txt": b"2"}).save(tmp_path / "a.pte")
    assert program.file("a.txt") == b"1"


def test_the_remains_of_a_save_cannot_put_a_file_outside_their_folder(result, tmp_path):
    hidden = tmp_path / "out" / ".etx-00000000-0.new"
    (hidden / "old").mkdir(parents=True)
    (hidden / "entries").write_text('["../outside"]')
    (hidden / "outside").touch()
    (tmp_path / "out" / ".etx-00000000.lock").touch()
    result(0, {}).save(tmp_path / "out" / "a.pte")
    assert os.listdir(tmp_path) == ["out"]
    assert is_tidy(tmp_path)
