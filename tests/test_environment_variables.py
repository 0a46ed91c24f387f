"""Each backend lists the variables that it reads, so that no other variable makes the cache miss."""

import pytest

MODEL = """
import torch

def model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 4), (torch.randn(1, 4),)
"""


@pytest.mark.parametrize(
    ("recipe", "variable"),
    [
        ("arm/tosa-fp32", "MODEL_CONVERTER_LIB_DIR"),
        ("samsung/preview-a8w8", "EXYNOS_AI_LITECORE_ROOT"),
        ("openvino/fp32", "DNNL_MAX_CPU_ISA"),
    ],
)
def test_only_a_variable_that_the_backend_reads_is_in_the_key(cli, tmp_path, monkeypatch, recipe, variable):
    (tmp_path / "net.py").write_text(MODEL)

    def is_cached():
        flags = ("--calibrate", "example", "--no-verify", "--json")
        return cli("export", "net.py:model", "-r", recipe, "-o", "a.pte", *flags).json["cached"]

    assert not is_cached()
    is_cached()  # The first export of a process may have set variables of the backend's own, as OpenVINO's does.
    monkeypatch.setenv("UNRELATED", "1")
    assert is_cached()
    monkeypatch.setenv(variable, "ALL")
    assert not is_cached()
