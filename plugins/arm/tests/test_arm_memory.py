"""What firmware must reserve, against what the runtime reads from the saved program."""

import struct

import pytest
import torch
from torch import nn

import etx

SHAPE = (1, 8, 16, 16)
# The float input and its integers. The smaller output takes their place.
PLANNED = 8 * 16 * 16 * (4 + 1)


def net():
    return nn.Sequential(nn.Conv2d(8, 32, 3), nn.Conv2d(32, 2, 3))


def scratch_size(buffer):
    """A block of the payload has a name of 16 bytes, a header of 16, and its data."""
    return struct.unpack_from("<I", buffer, buffer.index(b"scratch_size\0") + 32)[0]


@pytest.mark.parametrize(
    ("npu", "scratch_in", "file_in"), [("u55", "sram", "flash"), ("u65", "dram", "dram"), ("u85", "sram", "sram")]
)
def test_the_totals_of_each_default_memory_mode(export, npu, scratch_in, file_in):
    result = export(net(), SHAPE, f"ethos-{npu}-int8", verify=False)
    estimates, scratch, file = result.manifest["estimates"], scratch_size(result.buffer), len(result.buffer)
    cache = estimates["sram_bytes"] if npu == "u65" else 0
    assert result.manifest["backend"]["memory"] == {
        "scratch_bytes": scratch,
        "fast_scratch_bytes": cache,
        "planned_bytes": PLANNED,
        "file_bytes": file,
        "scratch_in": scratch_in,
        "file_in": file_in,
    }
    totals = {
        "u55": {"total_sram_bytes": scratch + PLANNED},
        "u65": {"total_sram_bytes": cache, "total_dram_bytes": scratch + PLANNED + file},
        "u85": {"total_sram_bytes": scratch + PLANNED + file},
    }[npu]
    assert {key: size for key, size in estimates.items() if "total" in key} == totals | {"total_flash_bytes": file}
    assert 0 < estimates["flash_bytes"] < file
    assert estimates.get("dram_bytes") == (scratch + estimates["flash_bytes"] if npu == "u65" else None)


def test_a_file_in_sram_counts_against_the_budget_to_the_byte(export):
    model = net()

    def within(budget):
        options = {"optimise": "Size", "sram_budget": budget}
        return export(model, torch.ones(SHAPE), "ethos-u85-int8", options=options, verify=False).manifest

    with pytest.warns(etx.EtxWarning, match="of sram_budget go to the program file"):
        needed = within(10**6)["estimates"]["total_sram_bytes"]
    with pytest.raises(etx.VerificationError, match=f"(?s)needs {needed} bytes.*program file.*Shared_Sram") as error:
        within(needed - 1)
    assert error.value.code == "over-budget"
