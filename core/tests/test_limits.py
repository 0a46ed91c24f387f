"""The limits of docs/limits.md. Each case would take gigabytes, or overflow the stack, if it were not refused."""

import collections
import functools
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.export import Dim

import etx
from etx import limits
from etx.data import samples
from etx.program.signature import Signature, resized

EXPORT = ("export", "demo:digits", "-r", "acme/fp32", "-o", "a.pte", "--no-verify")
HUGE = (100_000, 100_000, 100)


def assert_over(outcome, words):
    outcome.assert_error(2, "is over the limit of", words)
    assert json.loads(outcome.out)["error"]["code"] == "over-limit"


def refused(words):
    return pytest.raises(etx.UsageError, match=words, check=lambda error: error.code == "over-limit")


def nested(levels, leaf, wrap=lambda value: [value]):
    return functools.reduce(lambda value, _: wrap(value), range(levels), leaf)


def export(model, example=None, **arguments):
    return etx.export(model, example, etx.ExportRecipe(), verify=False, **arguments)


@pytest.fixture(scope="module")
def result():
    return export(torch.nn.ReLU(), (torch.ones(2, 4),), dynamic_shapes=({0: Dim("batch", max=8)},))


@pytest.fixture
def path(result, tmp_path):
    return result.save(tmp_path / "a.pte")


def edit(path, where, value):
    manifest = json.loads(Path(f"{path}.json").read_text())
    *parents, last = (int(key) if key.isdigit() else key for key in where.split("."))
    functools.reduce(lambda part, key: part[key], parents, manifest)[last] = value
    Path(f"{path}.json").write_text(json.dumps(manifest))
    return manifest


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--input", "100000x100000x100"], "250,000,000 elements in one input"),
        (["--input", "15000x15000"] * 9, "2,000,000,000 elements in all inputs"),
        (["--input", "x".join("1" * 33)], "32 axes"),
        (["--input", "9" * 5000], "1,000 characters"),
        (["--dynamic", "x:0=1..10000000000"], "20,000,000 for the upper bound"),
        (["--dynamic", "x:0=1..100000000"], "20,000,000 for the upper bound"),
        (["--dynamic", "x:0=1.." + "9" * 5000], "1,000 characters"),
        (["--dynamic", "x:0=1..10000000"], "[10000000, 1, 8, 8]"),
        (["--input", "x=1x1x8x8", "--dynamic", "x:2=8..20000", "--dynamic", "x:-1=8..20000"], "[1, 1, 20000, 20000]"),
        (["-O", "banks=" + "[" * 50_000], "32 levels"),
        (["-M", "task=" + '{"a":' * 33 + "1" + "}" * 33], "32 levels"),
        (["-O", "banks=" + "a" * 100_000], "100,000 characters"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_flags(acme, cli, flags, words):
    acme()
    assert_over(cli(*EXPORT, *flags, "--json"), words)


def test_what_is_at_a_limit_is_taken(acme):
    acme()
    etx.Draft(["demo:digits", "-r", "acme/fp32", "--input", "250000x1000", "--dynamic", "x:0=1..20000000"])


@pytest.mark.parametrize("x", [torch.ones(1).expand(HUGE), np.broadcast_to(np.float32(1), HUGE)], ids=type)
def test_a_huge_example_sample_or_input(result, x):
    with refused("250,000,000 elements"):
        export(torch.nn.ReLU(), (x,))
    with refused("250,000,000 elements"):
        etx.Program(result.buffer, result.manifest)(x)
    with refused("evaluation sample 0.*250,000,000 elements"):
        signature = Signature.from_json(result.manifest["methods"]["forward"])
        next(samples.stream("evaluation", [(x,)], signature, etx.Model(None), etx.Context()))


@pytest.mark.parametrize(
    ("dim", "words"),
    [
        (Dim("n", max=10**10), "upper bound"),
        (Dim.DYNAMIC(max=10**8), "upper bound"),
        (2 * Dim("n", max=15_000_000), "upper bound"),
        (Dim("n", min=10**6, max=2 * 10**6), "elements in one input"),
    ],
)
def test_a_dim(dim, words):
    with refused(words):
        export(torch.nn.ReLU(), (torch.ones(4, 1000),), dynamic_shapes=({0: dim},))


@pytest.mark.parametrize(("high", "words"), [(10**8, "upper bound"), (10**6, "elements in one input")])
def test_the_range_of_an_exported_program(high, words):
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(4, 1000),), dynamic_shapes=({0: Dim("n", max=high)},))
    with refused(words):
        export(program)


def test_resizing_takes_no_more_than_its_result():
    assert resized(torch.ones(1, 1000, 1000), (1_000_000, 1, 1)).sum() == 1_000_000


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": x}, lambda x: collections.deque([x])])
def test_a_deep_example(wrap):
    with refused("32 levels"):
        export(torch.nn.Identity(), (nested(2000, torch.ones(1), wrap),))


def test_other_deep_values(module_of):
    (circle := []).append(circle)
    with refused("32 levels"):
        export(torch.nn.Identity(), (circle,))
    with refused("32 levels"):
        export(torch.nn.ReLU(), (torch.ones(2),), dynamic_shapes=(nested(5000, None),))
    with refused("The output is over"):
        export(module_of(lambda _, x: nested(33, x + 1)), (torch.ones(2),))


def test_the_deepest_example_has_a_manifest_that_loads(module_of, tmp_path):
    deepest = functools.partial(nested, 32, wrap=lambda x: {"a": x})
    model = module_of(lambda _, x: nested(32, x, lambda value: value["a"]) + 1)
    path = export(model, (deepest(torch.ones(2)),), dynamic_shapes=(deepest({0: Dim("n", max=4)}),)).save(
        tmp_path / "a.pte"
    )
    assert etx.load(path)(deepest(torch.ones(3))).tolist() == [2, 2, 2]


def header(shape, column_major=False):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": column_major, "shape": shape})
    return file.getvalue() + bytes(64)


@pytest.mark.parametrize(
    ("shape", "column_major", "words"),
    [(HUGE, False, "one array"), ((1, 10**9), False, "one input"), ((10**9, 4), True, "column-major")],
)
def test_an_array_header(path, cli, shape, column_major, words):
    Path("a.npy").write_bytes(header(shape, column_major))
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.write("a.npy", "input.npy")
    for name in ("a.npy", "a.npz"):
        assert_over(cli("run", path, "--inputs", name, "-o", "out.npz", "--json"), words)


def test_other_arrays_that_claim_more_than_they_hold(path, cli):
    torch.save(torch.ones(1).expand(HUGE), "a.pt")
    assert_over(cli("run", path, "--inputs", "a.pt", "-o", "out.npz", "--json"), "one array")
    for shape in ((10**8, 4), (-2, 4)):
        Path("a.npy").write_bytes(header(shape, column_major=True))
        cli("run", path, "--inputs", "a.npy", "-o", "out.npz").assert_error(2, "its header claims")


@pytest.mark.parametrize("levels", [200, 200_000])
def test_a_deep_manifest(path, cli, levels):
    manifest = Path(f"{path}.json")
    manifest.write_text(f'{{"more": {"[" * levels}{"]" * levels}, {manifest.read_text()[1:]}')
    assert_over(cli("inspect", path, "--json"), "128 levels")


def test_a_large_manifest_or_one_with_a_huge_input(path, cli):
    edit(path, "methods.forward.inputs.0.shape.0.max", 10**10)
    assert_over(cli("bench", path, "--json"), "elements in one input")
    with open(f"{path}.json", "r+b") as file:
        file.truncate(10**9)
    assert_over(cli("inspect", path, "--json"), "50,000,000 bytes")


@pytest.mark.parametrize(
    ("where", "value"),
    [
        ("inputs.0.shape.0.step", 0),
        ("inputs.0.shape.0.step", -1),
        ("inputs.0.shape.0.min", 9),
        ("inputs.0.shape.0.min", -1),
        ("inputs.0.shape.1", -4),
        ("inputs.0.shape.1", None),
        ("inputs.0.dtype", "float33"),
        ("inputs.0.scale", 0.5),
        ("outputs.0", {"name": "y", "dtype": "int8", "shape": [], "scale": 0, "zero_point": 0, "min": 0, "max": 1}),
        ("parameters", []),
        ("parameters.0.position", -1),
        ("parameters.0.structure", {}),
        ("parameters.0.structure.tensor", 1),
        ("returns", {"tensor": -1}),
        ("returns", {"tuple": 3}),
        ("returns", {"dict": [{"tensor": 0}]}),
        ("returns", {"record": [["a", {"tensor": 0}]]}),
        ("returns", {"list": [{"tensor": 0}, {"constant": {"float": "x"}}]}),
        ("returns", {"tuple": [{"tensor": 0}], "tensor": "0"}),
    ],
)
def test_a_manifest_that_makes_no_sense(path, result, cli, where, value):
    manifest = edit(path, f"methods.forward.{where}", value)
    cli("inspect", path).assert_error(2, "not a valid manifest (methods.forward")
    for load in (lambda: etx.load(path), lambda: etx.Program(result.buffer, manifest)):
        with pytest.raises(etx.UsageError, check=lambda error: error.code == "bad-manifest"):
            load()


@pytest.mark.parametrize(("where", "value"), [("format", "1"), ("methods", {}), ("estimates", [1]), ("keep_float", 3)])
def test_a_manifest_that_cannot_be_shown(path, cli, where, value):
    edit(path, where, value)
    cli("inspect", path).assert_error(2, "not a valid manifest")


def test_the_docs_state_each_limit():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text().lower()
    for limit in (value for value in vars(limits).values() if isinstance(value, limits.Limit)):
        assert f"{limit.what.removeprefix('for the ')} | {limit.most:,} |" in page
