import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import etx
from etx_plugin_arm.compilers import vela

SHAPE = (1, 4, 8, 8)
RECIPES = [spec.name for spec in etx.list_recipes() if spec.name.startswith(("arm/tosa", "arm/ethos"))]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_demo_with_spaces_in_every_path(cli, tmp_path, monkeypatch, recipe):
    (tmp_path / "my temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "my temp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    manifest = cli(
        "export", "demo:digits", "-r", recipe, "-o", "my models/a b.pte", "--max-samples", "60", "--json"
    ).json
    checked = manifest["verification"]
    assert (checked["status"], manifest["delegation"]["partitions"]) == ("passed", 1)
    assert checked["sqnr_db"] > 33
    assert checked["top1_agreement"] > 0.98
    assert str(tmp_path).encode() not in Path("my models/a b.pte").read_bytes() + json.dumps(manifest).encode()
    if "ethos" in recipe:
        assert min(manifest["estimates"].values()) > 1000
        summary = cli("inspect", "my models/a b.pte").out
        assert "the TOSA that was fed to Vela" in summary
        assert "cycles" in summary
    else:
        assert "estimates" not in manifest


def test_executorchs_names_are_aliases(cli):
    from executorch.backends.arm.recipes.arm_recipe_types import ArmRecipeType

    assert len({cli("recipes", kind.value, "--json").json[0]["name"] for kind in ArmRecipeType}) == 8


def with_cpu_work(module_of):
    def forward(self, x):
        values, places = self.first(x).topk(4, -1)
        return {"y": self.second(values + self.offset).mean(1), "rows": self.table(places.clamp(max=0))}

    parts = {"first": nn.Conv2d(4, 4, 3), "second": nn.Conv2d(4, 2, 1), "table": nn.Embedding(2, 3)}
    return module_of(forward, offset=torch.rand(4), **parts)


@pytest.mark.parametrize("recipe", ["tosa-fp32", "tosa-int8"])
def test_a_saved_program_runs_with_cpu_operators_between_its_partitions(export, module_of, cli, recipe):
    model, x = with_cpu_work(module_of), torch.randn(SHAPE)
    result = export(model, x, recipe)
    assert result.manifest["delegation"]["partitions"] >= 2
    np.savez("in.npz", x=x)
    assert cli("run", result.save("a.pte"), "--inputs", "in.npz", "-o", "out.npz").code == 0
    np.testing.assert_allclose(np.load("out.npz")["y"], model(x)["y"].detach(), atol=1e-5 if "fp" in recipe else 0.02)


@pytest.mark.parametrize("recipe", ["tosa-fp32", "tosa-int8"])
def test_a_branch_on_a_number_that_is_read_from_a_tensor(export, module_of, recipe):
    model = module_of(lambda _, x: x.tanh() if x.sum().item() > 0 else x.sigmoid())
    result = export(model, (4, 8), recipe)
    assert result.manifest["delegation"]["partitions"]
    program = etx.Program(result.buffer, result.manifest)
    for x in (torch.rand(4, 8), -torch.rand(4, 8)):
        torch.testing.assert_close(program(x), model(x), atol=0.05, rtol=0)


def test_state_starts_at_its_value(export, module_of):
    model = module_of(lambda self, x: x.tanh() + self.count.add_(1), count=torch.tensor([10.0]))
    result = export(model, torch.ones(1), "tosa-fp32")
    program = etx.Program(result.buffer, result.manifest)
    assert [program(torch.zeros(1)).item() for _ in range(3)] == [11, 12, 13]


def test_estimates_cover_all_partitions_and_a_compiled_program_cannot_run_here(export, module_of, cli):
    result = export(with_cpu_work(module_of), SHAPE, "ethos-u55-int8")
    parts, estimates = result.manifest["backend"]["vela"], result.manifest["estimates"]
    assert len(parts) == result.manifest["delegation"]["partitions"] >= 2
    assert estimates["cycles"] == sum(part["cycles"] for part in parts)
    assert estimates["sram_bytes"] == max(part["sram_bytes"] for part in parts)
    np.savez("in.npz", x=torch.randn(SHAPE))
    cli("run", result.save("a.pte"), "--inputs", "in.npz", "-o", "out.npz").assert_error(4, "arm/tosa")


def test_a_kernel_that_executorch_lacks_is_not_hidden_by_pytorch(export, between_convolutions):
    with pytest.raises(etx.VerificationError, match=r"aten::linalg_matrix_exp.* \(in 1\)"):
        export(between_convolutions(lambda x: torch.matrix_exp(x)), SHAPE)


def test_nothing_on_the_npu_is_an_error_with_the_reason(export):
    with pytest.raises(etx.ExportError, match=r"(?s)Nothing reached the NPU.*stride of \(3, 3\)"):
        export(nn.ConvTranspose2d(3, 1, 5, stride=3), (1, 3, 4, 4), "ethos-u55-int8", skip_passes=["common/conv2d"])


@pytest.mark.parametrize("spread", [1, 20])
def test_a_clamp_before_a_concatenation_stays_on_the_npu(export, module_of, spread):
    model = module_of(lambda self, x: torch.cat([F.relu6(self.conv(x)), x], 1), conv=nn.Conv2d(4, 4, 1))
    manifest = export(model, torch.randn(SHAPE) * spread, "ethos-u55-int8").manifest
    assert manifest["delegation"]["partitions"] == 1
    assert all(operator.startswith("cortex_m::") for operator in manifest["operators"])
    assert manifest["verification"]["sqnr_db"] > 35


def test_a_result_that_skips_a_partition_keeps_its_type(export, module_of):
    def forward(self, x):
        query, key, value = (part.reshape(2, 4, 4) for part in self.projection(x).chunk(3, -1))
        return (query @ key).softmax(-1) @ value  # The U55 has no 16-bit product.

    with pytest.warns(etx.EtxWarning, match="left to the CPU"):
        result = export(module_of(forward, projection=nn.Linear(8, 24)), (4, 8), "ethos-u55-a16w8")
    assert result.manifest["verification"]["sqnr_db"] > 35


def test_dynamic_shapes_are_refused(export):
    with pytest.raises(etx.UsageError, match="only fixed shapes"):
        export(nn.Linear(4, 4), (2, 4), dynamic_shapes=({0: torch.export.Dim("b", max=4)},))


def test_int16_modules_are_globs_and_raise_the_accuracy(export):
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.ReLU(), nn.Linear(8, 8))
    x = torch.randn(64, 8)
    plain, wide = (
        export(model, x, "ethos-u85-int8", options={"int16_modules": globs}).manifest["verification"]["sqnr_db"]
        for globs in ([], ["0.*", "2"])
    )
    assert wide > plain + 3
    with pytest.raises(etx.UsageError, match=r"(?s)head\* matches no module.*0\.0"):
        export(model, x, options={"int16_modules": ["head*"]})


def test_quantized_io(export, tmp_path):
    model, x = nn.Conv2d(4, 4, 1), torch.randn(SHAPE)
    program = etx.load(export(model, x, options={"quantized_io": True}).save(tmp_path / "a.pte"))
    (source,), (result,) = (program.manifest["methods"]["forward"][key] for key in ("inputs", "outputs"))
    assert (source["dtype"], result["dtype"], program.manifest["operators"]) == ("int8", "int8", [])
    codes = program((x / source["scale"] + source["zero_point"]).round().clamp(-128, 127).to(torch.int8))
    torch.testing.assert_close((codes.float() - result["zero_point"]) * result["scale"], model(x), atol=0.05, rtol=0)
    torch.testing.assert_close(program(x), model(x), atol=0.05, rtol=0)


def test_an_sram_budget_is_met_or_fails_with_the_smallest_size(cli):
    Path("net.py").write_text(
        "import torch\nfrom torch.nn import Conv2d\n"
        "def model():\n"
        "    layers = Conv2d(3, 48, 3), Conv2d(48, 48, 3), Conv2d(48, 8, 3, 2)\n"
        "    return torch.nn.Sequential(*layers), (torch.randn(1, 3, 64, 64),)\n"
    )

    def export(*options):
        flags = [part for option in options for part in ("-O", option)]
        flags += ["--calibrate", "example", "--no-verify", "--json"]
        return cli("export", "net.py:model", "-r", "arm/ethos-u55-int8", "-o", "a.pte", *flags)

    free, smallest, fitted = (
        export(*options).json["estimates"] for options in ([], ["optimise=size"], ["sram_budget=320KiB"])
    )
    assert smallest["total_sram_bytes"] <= fitted["total_sram_bytes"] <= 320 * 1024 < free["sram_bytes"]
    assert fitted["cycles"] <= smallest["cycles"]
    # The arena alone would fit. The float input and its integers take 3 * 64 * 64 * (4 + 1) bytes more.
    outcome = export(f"sram_budget={smallest['sram_bytes']}")
    outcome.assert_error(3, f"needs {smallest['sram_bytes'] + 61440} bytes", "61440 for the planned buffers")


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("macs=512", "32, 64, 128, 256"),
        ("system_config=Ethos_U85_SYS_DRAM_Mid", "Ethos_U55_Deep_Embedded"),
        ("memory_mode=Shared", "Shared_Sram"),
        ("config_ini=gone.ini", "gone.ini does not exist"),
        ("optimise=fast", "'Performance' or 'Size'"),
        ("sram_budget=lots", "KiB"),
        ("sram_budget=0", "greater than 0"),
        ("sram_budget=512,000", "separators"),
        ("extra_flags=--no-such-flag", "--no-such-flag"),
        ("extra_flags=--optim Size", "use the option optimise"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(cli, option, words):
    cli("export", "gone.py:model", "-r", "arm/ethos-u55-int8", "-O", option, "-o", "a.pte").assert_error(2, words)


def test_options_reach_vela(export, tmp_path):
    ini = tmp_path / "my board.ini"
    ini.write_text(vela.configuration(None).replace("Ethos_U55_Deep_Embedded", "Board"), "utf-16", newline="\r\n")
    options = {"macs": 32, "config_ini": ini, "system_config": "Board", "extra_flags": "--tensor-allocator Greedy"}
    small, usual = (
        export(nn.Conv2d(16, 16, 3), (1, 16, 16, 16), "ethos-u55-int8", options=given, verify=False).manifest
        for given in (options, {})
    )
    assert small["estimates"]["cycles"] > 1.5 * usual["estimates"]["cycles"]
    assert small["options"]["config_ini"] == "my board.ini"
    assert "Greedy" in small["backend"]["vela"][0]["flags"]


def test_a_vgf_converter_that_cannot_start_is_exit_4_with_the_cause(cli, tmp_path, monkeypatch):
    converter = tmp_path / "converter"
    converter.write_text("#!/bin/sh\necho 'libm.so.6: version `GLIBC_2.38'\\'' not found' >&2\nexit 1\n")
    converter.chmod(0o755)
    monkeypatch.setenv("MODEL_CONVERTER_PATH", str(converter))
    cli("export", "demo:digits", "-r", "arm/vgf-int8", "-o", "a.pte").assert_error(4, "GLIBC_2.38", "converter==0.11")


def test_a_vocoders_convolutions_reach_the_npu():
    layers = torch.nn.Conv1d(4, 8, 8, 4), torch.nn.ReLU(), torch.nn.ConvTranspose1d(8, 4, 16, 8, 4)
    samples = [(torch.randn(1, 4, 32),) for _ in range(4)]
    result = etx.export(torch.nn.Sequential(*layers), samples[0], "arm/ethos-u55-int8", calibration=samples)
    assert result.manifest["delegation"]["partitions"] == 1
    assert all("quantize" in entry["op"] for entry in result.manifest["delegation"]["fallback"])


def test_a_transposed_convolution_of_16_bits_reaches_the_u55():
    samples = [(torch.randn(1, 4, 4, 4),)]
    result = etx.export(nn.ConvTranspose2d(4, 4, 2, 2), samples[0], "arm/ethos-u55-a16w8", calibration=samples)
    assert all("quantize" in entry["op"] for entry in result.manifest["delegation"]["fallback"])


def test_a_selection_that_the_quantizer_cannot_take_is_left_to_the_app(module_of):
    def selecting(net, x):
        scores, classes = net.head(x).max(1)
        return classes[scores > 0], x[scores > 0].mean(0)

    head, inputs = torch.nn.Linear(4, 3), (torch.randn(8, 4),)
    with pytest.raises(
        etx.ExportError, match=r"test_arm_recipes.py, line [0-9]+: `return classes\[scores > 0\]"
    ) as raised:
        etx.export(module_of(selecting, head=head), inputs, "arm/tosa-int8", calibration=[inputs])
    assert "before that selection" in raised.value.remedy
    dynamic = etx.export(module_of(selecting, head=head), inputs, etx.ExportRecipe())
    assert dynamic.manifest["verification"]["status"] == "passed"
    whole = module_of(lambda net, x: tuple(net.head(x).max(1)), head=head)
    assert etx.export(whole, inputs, "arm/tosa-int8", calibration=[inputs]).manifest["verification"]["sqnr_db"] > 30
