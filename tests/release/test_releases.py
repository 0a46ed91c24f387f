"""Hold this commit to every release that has a record in a folder beside this file."""

import json
import runpy
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import etx

HERE = Path(__file__).parent
RECORDS = {path.parent.name: json.loads(path.read_bytes()) for path in sorted(HERE.glob("*/surface.json"))}
surface = types.SimpleNamespace(**runpy.run_path(str(HERE / "surface.py")))
ANNOUNCED = surface.announced_in((HERE.parents[1] / "CHANGELOG.md").read_text(encoding="utf-8"))
each_release = pytest.mark.parametrize("release", RECORDS)


def stored(pattern):
    return [pytest.param(path, id=f"{path.parent.name}-{path.name}") for path in sorted(HERE.glob(f"*/{pattern}"))]


def test_the_first_release_has_its_record():
    assert "04e5272" in RECORDS
    assert len(stored("*.pte")) >= 5


@each_release
def test_names_hooks_commands_recipes_and_passes(release, cli):
    released = surface.Surface(set(RECORDS[release]["facts"]), RECORDS[release]["required"])
    assert surface.of_installed(lambda command: cli(command, "--json").json).breaks(released, ANNOUNCED) == []


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, more=None, *, c=2: None, False),
        (lambda a, b=1, c=2: None, False),
        (lambda a, renamed=1, *, c=2: None, True),
        (lambda a, more=None, b=1, *, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b=1, *, c=2, more: None, True),
        (lambda a, *, b=1, c=2: None, True),
    ],
)
def test_a_break_in_a_signature_is_seen(later, breaks):
    before, after = surface.Surface(), surface.Surface()
    surface.add_name(before, "f", lambda a, b=1, *, c=2: None)
    surface.add_name(after, "f", later)
    assert bool(after.breaks(before)) == breaks


LOST = {
    "PassSpec.alias_of": ["etx.PassSpec.alias_of", "etx.PassSpec(alias_of) at 5", "etx.PassSpec(alias_of=None)"],
    "etx.graph.trace": ["etx.graph.trace", "etx.graph.trace(function) at 0"],
    "a/gelu": ["pass a/gelu at the stage aten"],
    "a/int8 -O cpu": ["recipe a/int8 -O cpu=arm"],
    "a_int8": ["recipe a/int8 as a_int8"],
    "etx export --pass": ["command etx export --pass VALUE", "command etx export --pass repeats"],
    "load_model(options=)": ["hook load_model(options)"],
}
KEPT = {"etx.PassSpec", "recipe a/int8", "command etx export", "hook load_model"}


@pytest.mark.parametrize("name", LOST)
@pytest.mark.parametrize(
    ("changelog", "is_excused"),
    [
        ("- The first.\n- Now\n  `{}` is gone. Upgrade: do without.", True),
        ("- `{}` is gone.\n- Another is gone. Upgrade: do without.", False),
        ("- Another is gone. Upgrade: use `{}`.", False),
        ("- {} is gone. Upgrade: do without.", False),
        ("- `old_{}` is gone. Upgrade: do without.", False),
        ("- `etx.PassSpec`, `a/int8`, `etx export` and `load_model` are stricter. Upgrade: take care.", False),
    ],
)
def test_the_changelog_excuses_the_break_that_it_lists_and_no_other(name, changelog, is_excused):
    facts = {fact for lost in LOST.values() for fact in lost}
    breaks = surface.Surface(KEPT).breaks(surface.Surface(KEPT | facts), surface.announced_in(changelog.format(name)))
    assert breaks == [f"gone or changed: {fact}" for fact in sorted(facts - set(LOST[name] if is_excused else ()))]


def test_a_new_required_argument_must_be_listed_too():
    before, after = (surface.Surface(required={"etx.f": names, "a/int8": names}) for names in ([], ["more"]))
    announced = surface.announced_in("- `etx.f(more=)` is required. Upgrade: give it.")
    assert after.breaks(before, announced) == ["newly required: more of a/int8"]


@pytest.mark.parametrize(
    ("release", "command"), [(release, command) for release in RECORDS for command in RECORDS[release]["json_keys"]]
)
def test_json_keys(release, command, cli):
    shutil.copytree(HERE / release, ".", dirs_exist_ok=True)
    printed = cli(*command.split(), "--json").json
    keys = {
        key
        for key in RECORDS[release]["json_keys"][command]
        if not key.rpartition(".")[0].endswith(surface.OPEN_OBJECTS)
    }
    lost = keys - surface.json_keys(printed)
    assert {key.removeprefix("[].") for key in lost} - ANNOUNCED == set()
    if command.startswith("batch"):
        assert [(job["path"], job["status"]) for job in printed["jobs"]] == [("digits/small.pte", "passed")]
        passes = {name.partition("/")[2] for name in etx.load("programs/digits/small.pte").manifest["passes"]}
        assert passes & {"fold-scales", "simplify", "gelu"} == {"fold-scales"}


@pytest.mark.parametrize("path", stored("*.pte"))
def test_a_manifest_opens_whole(path, cli):
    assert cli("inspect", path, "--json").json == json.loads(Path(f"{path}.json").read_bytes())
    assert "passed" in cli("inspect", path).out


@pytest.mark.parametrize("path", [item for item in stored("*.npz") if "inputs" not in item.id])
def test_a_program_gives_what_it_gave(path, cli):
    assert cli("run", path.with_suffix(".pte"), "--inputs", path.with_name("inputs.npz"), "-o", "out.npz").code == 0
    expected, actual = np.load(path)["output"], np.load("out.npz")["output"]
    # Another processor may round an int8 step the other way.
    np.testing.assert_allclose(actual, expected, atol=np.ptp(expected) / 100)


@each_release
def test_methods_state_and_nesting(release):
    program = etx.load(HERE / release / "methods.pte")
    pair = {"a": torch.tensor([1.0, 2.0]), "b": torch.arange(3.0)}
    first, second = (program.method("count")(pair, 2) for _ in range(2))
    assert (first["total"].tolist(), second["total"].tolist()) == ([3, 5], [5, 9])
    assert (second["rest"][0].tolist(), second["rest"][1]) == ([0, 2, 4], None)
    assert program.method("rectify")(torch.tensor([-1.0, 1.0])).tolist() == [0, 1]


def test_a_manifest_that_names_passes_of_its_time_is_verified_and_compared(cli):
    old, new = (HERE / release / "xnnpack.pte" for release in ("04e5272", "dc31b2f"))
    assert "xnnpack/linears" in etx.load(old).manifest["passes"]
    assert (
        cli("verify", shutil.copytree(old.parent, Path("old")) / old.name, "demo:digits", "--max-samples", 8).code == 0
    )
    assert cli("diff", old, new, "--json").code == 0
