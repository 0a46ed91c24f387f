"""Verification judges the bytes in the saved file, and those bytes depend only on the model and the settings."""

import dataclasses
import getpass
import os
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import etx
from etx_plugin_coreml import _compat
from etx_plugin_coreml.package import Package

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")


def net():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8)).eval()


def samples():
    return [(torch.randn(4, 16),) for _ in range(4)]


def identifier(payload):
    return payload.partition(b'"identifier": "')[2].partition(b'"')[0]


def with_a_wrong_weight(package):
    """The first blob's record holds the offset of its data, whose first value is replaced."""
    weights = bytearray(package.weights)
    start = int.from_bytes(weights[80:88], "little")
    weights[start : start + 2] = np.float16(3).tobytes()
    return dataclasses.replace(package, weights=bytes(weights))


def with_operator(name):
    def change(package):
        specification = _compat.ct.proto.Model_pb2.Model.FromString(bytes(package.model))
        (block,) = specification.mlProgram.functions["main"].block_specializations.values()
        next(item for item in block.operations if item.type == "tanh").type = name
        return dataclasses.replace(package, model=specification.SerializeToString())

    return change


def plant(monkeypatch, change):
    usual = Package.to_bytes
    monkeypatch.setattr(Package, "to_bytes", lambda package, units: usual(change(package), units))


@pytest.mark.parametrize("change", [with_a_wrong_weight, with_operator("atan")])
def test_a_fault_in_the_payload_fails_the_export(export, monkeypatch, change):
    plant(monkeypatch, change)
    with pytest.raises(etx.VerificationError, match="lowering fault"):
        export(net(), [(x * 3,) for (x,) in samples()])


def test_an_operator_with_no_evaluation_is_never_passed(export, monkeypatch):
    plant(monkeypatch, with_operator("l2_norm"))
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh()).eval()
    verification = export(model, [(torch.randn(2, 3, 16),) for _ in range(2)]).manifest["verification"]
    assert verification["status"] == "unverified"
    assert "l2_norm" in verification["note"]


def test_the_commands_judge_the_saved_file(cli):
    exported = cli("export", "demo:digits", "-r", "coreml/fp16", "-o", "digits.pte")
    assert exported.code == 0, exported.err
    assert "Apple's compiler did not run" in " ".join(exported.out.split())
    assert cli("verify", "digits.pte", "demo:digits").code == 0
    program = Path("digits.pte").read_bytes()
    assert program.count(b"\x04relu") > 0
    Path("bad.pte").write_bytes(program.replace(b"\x0a\x04relu", b"\x0a\x04tanh"))
    outcome = cli("verify", "bad.pte", "demo:digits", "--runner", "coreml/mil", "--min-sqnr", "25")
    assert outcome.code == 3, outcome.err


_EXPORT = """
import hashlib, torch, etx
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(32, 32), nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)).eval()
samples = [(torch.randint(32, (2, 6)),) for _ in range(3)]
shapes = ({0: torch.export.Dim("batch", max=4), 1: torch.export.Dim("length", max=9)},)
result = etx.export(model, samples[0], "coreml/int4", calibration=samples, dynamic_shapes=shapes, verify=False)
digest = hashlib.sha256(result.buffer).hexdigest()
"""


def test_another_process_gives_the_same_bytes_and_prints_nothing(tmp_path):
    here = {}
    exec(_EXPORT, here)
    variables = os.environ | {"PYTHONHASHSEED": "7", "TMPDIR": str(tmp_path), "ETX_CACHE_SIZE": "0"}
    command = [sys.executable, "-c", f"{_EXPORT}print(digest)"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert (done.stdout.strip(), done.stderr) == (here["digest"], "")
    for private in (str(date.today()), f"/{getpass.getuser()}", "/tmp", ".py", sys.prefix):
        assert private.encode() not in here["result"].buffer


def test_the_identifier_changes_with_the_model_and_the_settings(export):
    model, given = net(), samples()
    variants = [{}, {}, {"options": {"target": 18}}, {"options": {"compute_units": "cpu_only"}}]
    found = [identifier(export(model, given, verify=False, **variant).payloads[0]) for variant in variants]
    model[0].weight.data[0, 0] += 1
    found.append(identifier(export(model, given, verify=False).payloads[0]))
    assert found[0] == found[1]
    assert len(set(found)) == 4
