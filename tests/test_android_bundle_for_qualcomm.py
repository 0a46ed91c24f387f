"""The Android bundle of a real Qualcomm program, which gives part of its work to XNNPACK."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import etx
from etx.registry import discovery


@pytest.mark.filterwarnings("ignore::etx.EtxWarning")
def test_the_module_fits_the_program_and_has_the_simulators_answers(cli, tmp_path, monkeypatch):
    try:
        recipe = etx.get_recipe("qualcomm/fp16", soc="SM8750")
    except etx.UnavailableError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(error.cause)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
    samples = [(torch.randn(1, 8),) for _ in range(2)]
    result = etx.export(model, samples[0], recipe, calibration=samples, keep_on_cpu=["2"], cpu_recipe="xnnpack/fp32")
    assert result.manifest["backends"] == ["QnnBackend", "XnnpackBackend"]
    result.save("a.pte")

    def bundle(folder):
        assert cli("bundle", "a.pte", "--for", "android", "-o", folder, "--json").json["warnings"] == []
        return {path.name: path for path in Path(folder).rglob("*")}

    files = bundle("app")
    gradle, release = files["build.gradle.kts"].read_text(), result.manifest["backend"]["qnn_version"]
    assert "org.pytorch:executorch-android-qnn:" in gradle
    assert release.startswith(re.search(r'qnn-runtime:(2\.\d+\.\d+)"', gradle)[1])
    assert all(words in files["Npu.kt"].read_text() for words in ('SOC = "SM8750"', "libQnnHtpV79Skel.so"))
    assert "sqnr >= 25.0" in files["ModelTest.kt"].read_text()
    given, wanted = (np.fromfile(files[f"call_1_{side}_0.bin"], "f4") for side in ("input", "output"))
    torch.testing.assert_close(torch.from_numpy(wanted), model(torch.from_numpy(given)), atol=5e-3, rtol=0)
    for target in ("cpp", "firmware"):
        cli("bundle", "a.pte", "--for", target, "-o", target).assert_error(2, "QnnBackend", "--for android")

    # The people who build the app may have neither Qualcomm's libraries nor the plugin. The manifest has the answers.
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path / "no SDK"))
    assert bundle("without the SDK")["call_1_output_0.bin"].read_bytes() == wanted.tobytes()
    monkeypatch.delitem(discovery.entry_points(), "qualcomm")
    assert bundle("without the plugin")["call_1_output_0.bin"].read_bytes() == wanted.tobytes()
