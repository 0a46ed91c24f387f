"""Level 2: ExecuTorch's real partitioner and builders, on doubles of the two native modules."""

import pytest
import torch
from executorch.backends.samsung.serialization import compile_options
from torch import nn
from torch.nn import functional as F

import etx
from etx_plugin_samsung import SamsungTester, _compat

pytestmark = pytest.mark.filterwarnings("ignore:The program is unverified")
IMAGE = (1, 4, 8, 8)


def export(model, recipe, shape=IMAGE, **arguments):
    samples = [(torch.randn(shape),)]
    return etx.export(model.eval(), samples[0], f"samsung/{recipe}", calibration=samples, verify=False, **arguments)


@pytest.mark.parametrize("recipe", ["samsung/enn-a8w8", "samsung/enn-fp16"])
def test_without_the_sdk_the_recipes_are_unavailable(cli, recipe):
    assert cli("recipes", recipe, "--json").json[0]["available"] is False
    outcome = cli("export", "gone.py:model", "-r", recipe, "-o", "a.pte")
    outcome.assert_error(4, "EXYNOS_AI_LITECORE_ROOT", "LD_LIBRARY_PATH", "build.sh -b x86_64", "native_dir")


def test_doctor_checks_each_step(cli, tmp_path, monkeypatch):
    def steps():
        found = {check["name"]: check for check in cli("doctor", "--json").json}
        return [found[name] for name in ("Exynos AI LiteCore SDK", "SDK libraries", "ENN native modules")]

    (tmp_path / "lib" / "x86_64-linux").mkdir(parents=True)
    (tmp_path / "PyEnnWrapperAdaptor.py").write_text("raise ImportError('libgraphgen_api.so: cannot open')")
    (tmp_path / "PyGraphWrapperAdaptor.py").touch()
    monkeypatch.setenv("EXYNOS_AI_LITECORE_ROOT", str(tmp_path))
    monkeypatch.setenv("ETX_SAMSUNG_NATIVE_DIR", str(tmp_path))
    sdk, libraries, modules = steps()
    assert (sdk["ok"], libraries["ok"], modules["ok"]) == (True, False, False)
    assert "libgraphgen_api.so" in modules["detail"]


@pytest.mark.parametrize(("recipe", "dtype", "scales"), [("enn-a8w8", "int8", 16), ("enn-fp16", "float32", None)])
def test_the_demo_lowers_whole_and_is_unverified_with_no_device(sdk, cli, graphs_in, recipe, dtype, scales):
    manifest = cli("export", "demo:digits", "-r", f"samsung/{recipe}", "-o", "a.pte", "--json").json
    assert (manifest["backends"], manifest["operators"]) == (["EnnBackend"], [])
    assert manifest["verification"]["status"] == "unverified"
    assert "no device is configured" in manifest["verification"]["note"]
    with open("a.pte", "rb") as file:
        (graph,) = graphs_in(file.read())
    first = next(operator for operator in graph["operators"] if "CONV" in operator["type"])
    weight = graph["tensors"][first["inputs"][1]]
    assert (weight["data"], weight.get("scales")) == (dtype, scales)


@pytest.mark.parametrize(
    ("chipset", "mode", "expected"),
    [("e9955", "Default", "E9955"), ("Exynos 2600", "HIGH_PERFORMANCE", "E9965"), ("exynos2500", "default", "E9955")],
)
def test_chipset_and_mode_reach_the_program(sdk, chipset, mode, expected):
    result = export(nn.ReLU(), "enn-fp16", options={"chipset": chipset, "perf_mode": mode})
    spec = compile_options.gen_samsung_backend_compile_spec(expected, compile_options.PerformanceMode[mode.upper()])
    assert bytes(_compat.first_plan(result.buffer).delegates[0].compile_specs[0].value) == spec.value
    assert result.manifest["options"]["chipset"] == expected


def test_another_chipset_is_refused_with_the_list(cli):
    outcome = cli("export", "demo:digits", "-r", "samsung/enn-a8w8", "-O", "chipset=E9945", "-o", "a.pte")
    outcome.assert_error(2, "E9955", "E9965", "Exynos 2500", "Exynos 2600")


def test_alpha_never_reaches_enn(sdk, module_of, graphs_in):
    model = module_of(lambda _, x: torch.add(x, x.relu(), alpha=3))
    (graph,) = graphs_in(export(model, "enn-fp16").buffer)
    assert [operator["type"] for operator in graph["operators"]] == ["RELU", "ELTMUL", "ELTSUM", "ELTSUM"]
    with pytest.warns(etx.EtxWarning, match="has alpha: it stays on the CPU"):
        assert "aten::add.out" in export(model, "enn-fp16", skip_passes=["samsung/expand-alpha"]).manifest["operators"]


@pytest.mark.filterwarnings("ignore::etx.EtxWarning")
def test_a_quantized_layer_on_the_cpu_gets_floats_and_leaves_no_idle_partition(sdk, graphs_in):
    model = nn.Sequential(conv(), nn.MaxPool2d(3, 2, ceil_mode=True), conv())
    result = export(model, "enn-a8w8", keep_on_cpu=["2"])
    (graph,) = graphs_in(result.buffer)
    assert [operator["type"] for operator in graph["operators"]] == ["QUANTIZE", "CONV2D", "DEQUANTIZE"]
    assert result.manifest["operators"] == ["aten::convolution.out", "aten::max_pool2d_with_indices.out"]
    (stored,) = (
        torch.frombuffer(bytearray(data.storage), dtype=torch.float32)
        for data in _compat.deserialize_pte_binary(result.buffer).program.constant_buffer
        if len(data.storage) == model[2].weight.nbytes
    )
    assert 0 < (stored - model[2].weight.flatten()).abs().max() < model[2].weight.abs().max() / 127


def test_nothing_on_the_npu_is_an_error(sdk, module_of):
    with pytest.raises(etx.ExportError, match="Nothing reached the NPU.*cumsum"):
        export(module_of(lambda _, x: x.cumsum(1)), "enn-fp16")


def conv():
    return nn.Conv2d(4, 4, 3, padding=1)


NETWORKS = {
    "plain": lambda _: nn.Sequential(
        conv(), nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64, 3)
    ),
    "split": lambda make: nn.Sequential(conv(), make(lambda _, x: x.cumsum(1)), conv(), nn.ELU(), conv()),
    "residual": lambda make: make(lambda s, x: F.hardswish(s.b(s.a(x).erf()) + x), a=conv(), b=conv()),
    "gated": lambda make: make(lambda s, x: x * F.hardsigmoid(s.a(x.mean((2, 3), True))).exp(), a=conv()),
    "branches": lambda make: make(lambda s, x: torch.cat([s.a(x).flip(1), s.b(x.abs())], 1), a=conv(), b=conv()),
    "hazards": lambda _: nn.Sequential(
        conv(), nn.Upsample(scale_factor=2), nn.MaxPool2d(3, 2, ceil_mode=True), conv(), nn.Upsample(size=12)
    ),
    "mixer": lambda _: nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Softplus(), nn.Linear(8, 2)),
}


@pytest.mark.filterwarnings("ignore:.*it stays on the CPU")
@pytest.mark.parametrize("name", NETWORKS)
def test_the_forecast_equals_the_real_partitioners_result(sdk, module_of, name):
    model = NETWORKS[name](module_of)
    forecast = export(model, "preview-a8w8").manifest["backend"]["forecast"]
    real = export(model, "enn-a8w8").manifest["delegation"]
    left = [{key: entry[key] for key in ("op", "count", "modules")} for entry in real["fallback"]]
    assert forecast["partitions"] == real["partitions"]
    assert forecast["fallback"] == sorted(left, key=lambda entry: entry["op"])
    if not _compat.HAS_PASS_MANAGER:  # Later releases take more of these operators.
        assert bool(left) == (name != "plain")


def test_the_tester_uses_compile_specs_and_never_passes_without_a_device(sdk):
    spec = compile_options.gen_samsung_backend_compile_spec("E9965")
    tester = SamsungTester(conv(), (torch.randn(IMAGE),), [spec]).quantize(cali_dataset=[(torch.randn(IMAGE),)])
    tester.export().to_edge_transform_and_lower().check_count({"executorch_call_delegate(": 1}).to_executorch()
    assert bytes(_compat.first_plan(tester.get_artifact().buffer).delegates[0].compile_specs[0].value) == spec.value
    with pytest.raises(etx.UnavailableError, match="no device is configured"):
        tester.run_method_and_compare_outputs()
