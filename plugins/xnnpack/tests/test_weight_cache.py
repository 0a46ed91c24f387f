"""Programs on the wheel's runtime with XNNPACK's weight cache turned on, as it is on Android and iOS."""

import contextlib
import copy
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import executorch.runtime
import pytest
import torch
from torch import nn

import etx
from etx_plugin_xnnpack.workarounds import weight_cache


@pytest.fixture(scope="module")
def cache_on(tmp_path_factory):
    if not (compiler := shutil.which("g++")):
        assert not os.environ.get("CI"), "CI must have g++"
        pytest.skip("needs g++")
    root, library = Path(executorch.runtime.__file__).parents[1], tmp_path_factory.mktemp("switch") / "switch.so"
    headers = [root / "include", root / "include/executorch/runtime/core/portable_type/c10"]
    flags = ["-std=c++17", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS", *(f"-I{h}" for h in headers)]
    source = Path(__file__).with_name("weight_cache.cpp")
    subprocess.run([compiler, *flags, source, f"-L{root / 'lib'}", "-lexecutorch", "-o", library], check=True)
    executorch.runtime.Runtime.get()
    switch = ctypes.CDLL(str(library)).set_weight_cache

    @contextlib.contextmanager
    def turned_on():
        assert switch(True) == 0
        try:
            yield
        finally:
            switch(False)

    return turned_on


class Both(nn.Module):
    def __init__(self, first, second, between=torch.sigmoid):
        super().__init__()
        self.first, self.second, self.between = first, second, between

    def forward(self, x):
        return self.second(self.between(self.first(x)))


def twice(layer, **arguments):
    return Both(layer, layer, **arguments).eval()


def scaled(layer):
    other = copy.deepcopy(layer)
    other.weight.data *= 4
    return other


def with_a_multiple(layer):
    return Both(layer, scaled(layer)).eval()


def in_two_shapes():
    first, second = nn.Linear(16, 32, bias=False), nn.Linear(32, 16, bias=False)
    second.weight.data = first.weight.data.reshape(16, 32).clone()
    return Both(first, second).eval()


ROWS, IMAGE = (4, 32), (1, 8, 5, 5)
CASES = {
    "called twice": (lambda: twice(nn.Linear(32, 32, bias=False)), ROWS, "int8-static"),
    "per tensor": (lambda: twice(nn.Linear(32, 32, bias=False)), ROWS, "int8-static-per-tensor"),
    "in two partitions": (lambda: twice(nn.Linear(32, 32, bias=False), between=torch.erf), ROWS, "int8-static"),
    "convolution": (lambda: twice(nn.Conv2d(8, 8, 3, padding=1, bias=False)), IMAGE, "int8-static"),
    "depthwise": (lambda: twice(nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)), IMAGE, "int8-static"),
    "a multiple": (lambda: with_a_multiple(nn.Linear(32, 32, bias=False)), ROWS, "int8-dynamic"),
    "a multiple with a bias": (lambda: with_a_multiple(nn.Linear(32, 32)), ROWS, "int8-dynamic"),
    "a multiple in groups": (lambda: with_a_multiple(nn.Linear(32, 32)), ROWS, "int4-grouped"),
    "two shapes": (in_two_shapes, (4, 16), "fp32"),
}


def export(case):
    make, shape, recipe = CASES[case]
    samples = [(torch.randn(shape),) for _ in range(4)]
    return etx.export(make(), samples[0], f"xnnpack/{recipe}", calibration=samples), samples[0]


def outputs(results, x):
    """All are loaded before any runs, as in an app that keeps them."""
    programs = [etx.Program(result.buffer, result.manifest) for result in results]
    methods = [program.method(name) for program in programs for name in program.method_names]
    return torch.stack([method(x) for method in methods])


@pytest.mark.parametrize("case", CASES)
def test_the_cache_changes_no_result(cache_on, case):
    result, (x,) = export(case)
    assert result.manifest["verification"]["coverage"]["backend"] == ["XNNPACK's weight cache"]
    expected = outputs([result], x)
    with cache_on():
        assert torch.equal(outputs([result], x), expected)


def test_methods_and_programs_do_not_share_a_packed_weight(cache_on):
    layer, x = nn.Linear(32, 32, bias=False).eval(), torch.randn(ROWS)
    results = [
        etx.export({"one": layer, "four": scaled(layer)}, {"one": (x,), "four": (x,)}, "xnnpack/int8-dynamic"),
        etx.export(scaled(scaled(layer)), (x,), "xnnpack/int8-dynamic"),
    ]
    expected = outputs(results, x)
    with cache_on():
        assert torch.equal(outputs(results, x), expected)


def test_a_weight_with_two_scales_is_still_stored_once():
    samples = [(torch.randn(1, 256),)]
    result = etx.export(twice(nn.Linear(256, 256, bias=False)), samples[0], "xnnpack/int8-static", calibration=samples)
    assert len(result.buffer) < 1.2 * 256 * 256


@pytest.mark.parametrize("case", ["called twice", "a multiple"])
def test_without_the_names_the_export_fails_and_rightly(cache_on, monkeypatch, case):
    monkeypatch.setattr(weight_cache, "name_by_use", lambda graph, store: None)
    with pytest.raises(etx.VerificationError, match="would share one packed copy"):
        export(case)
    monkeypatch.setattr(weight_cache, "check", lambda graphs: True)
    result, (x,) = export(case)
    expected = outputs([result], x)
    with cache_on():
        assert not torch.equal(outputs([result], x), expected), "ExecuTorch has mended this: drop the workaround"
