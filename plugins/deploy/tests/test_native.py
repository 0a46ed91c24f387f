"""The C++ runner, on this machine."""

import gc
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import etx
from etx_plugin_deploy import cache, dtypes
from etx_plugin_deploy.runners import proof

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")


def loaded(result, runner):
    return etx.Program(result.buffer, result.manifest, runner=runner)


def test_the_numbers_of_the_types_are_executorchs():
    from executorch.exir.tensor import enum_to_scalar_map

    theirs = {str(dtype).removeprefix("torch."): int(code) for code, dtype in enum_to_scalar_map.items()}
    theirs = {name: code for name, code in theirs.items() if not name.startswith(("qint", "quint", "bits"))}
    assert theirs.items() <= {name: entry.code for name, entry in dtypes.BY_NAME.items()}.items()


def test_every_type_and_shape_goes_there_and_back(native, export, module_of):
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64", "uint16"]
    inputs = [(torch.rand(2, 3) * 100).to(getattr(torch, name)) for name in names]
    inputs += [torch.randn(2, dtype=torch.complex64), torch.tensor(2.5), torch.ones(0, 3)]
    model = module_of(lambda self, items: (items[0] ^ True, items[1:]))
    flipped, others = loaded(export(model, (inputs,), portable=True), native)(inputs)
    assert_close([flipped, *others], [~inputs[0], *inputs[1:]], rtol=0, atol=0)


def test_methods_with_shared_state_and_dynamic_shapes(native, export, module_of):
    total = torch.tensor([5.0])
    methods = {
        "add": module_of(lambda self, x: self.total.add_(x.sum()) * 1, total=total),
        "scale": module_of(lambda self, x: self.total * x, total=total),
    }
    shapes = {name: {"x": {0: torch.export.Dim("n", max=9)}} for name in methods}
    examples = dict.fromkeys(methods, (torch.ones(2),))
    result = export(methods, examples, portable=True, dynamic_shapes=shapes, verify=True, runner=native)
    assert result.manifest["verification"]["runner"] == "deploy/native"
    program = loaded(result, native)
    for _ in range(2):
        assert program.method("add")(torch.ones(9)).tolist() == [14]
        assert program.method("scale")(torch.ones(3)).tolist() == [14] * 3
        program.reset()


def test_the_weight_cache_is_on_as_on_a_phone(native):
    """Plain ExecuTorch gives these two methods one packed weight, which only a phone's settings show."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    first, second = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)
    second.weight.data = first.weight.data * 4
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
    recipe = etx.ExportRecipe(
        quantization_recipe=etx.QuantizationRecipe(quantizers=[xnnpack.XNNPACKQuantizer().set_global(config)]),
        lowering_recipe=etx.LoweringRecipe(partitioners=[XnnpackPartitioner()]),
    )
    methods = {"first": first, "second": second}
    examples = dict.fromkeys(methods, (torch.randn(4, 16),))
    assert etx.export(methods, examples, recipe).manifest["verification"]["sqnr_db"] > 30
    with pytest.raises(etx.VerificationError, match="lowering fault"):
        etx.export(methods, examples, recipe, runner=native)


def test_the_kernels_for_language_models_equal_executorchs(native, export, module_of):
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

    def forward(self, query, new, position, slots, mask):
        start = position.item()
        torch._check(start >= 0)
        torch._check(start <= 5)
        torch.ops.llama.update_cache(new, self.keys, start)
        torch.ops.llama.update_cache_with_indices(new + 1, self.values, 0, slots)
        ways = [(start, None, 0.0, True, None), (start, None, 0.0, False, 0.3), (0, mask, 0.0, False, None)]
        return [torch.ops.llama.custom_sdpa(query, self.keys, self.values, *way) for way in ways]

    def call(start):
        mask = torch.randn(3, 8).masked_fill(torch.arange(8) % 3 == 1, -torch.inf)
        slots = torch.stack([torch.randperm(8)[:3] for _ in range(2)])
        return torch.randn(2, 3, 4, 8), torch.randn(2, 3, 2, 8), torch.tensor([start]), slots, mask

    model = module_of(forward, keys=torch.randn(2, 8, 2, 8), values=torch.randn(2, 8, 2, 8))
    result = export(model, call(0), portable=True)
    ours, theirs = loaded(result, native), loaded(result, None)
    for inputs in map(call, (0, 3, 5, 1)):
        assert_close(ours(*inputs), theirs(*inputs))
    assert "update_cache and custom_sdpa" in native.note_for(result.buffer)
    with pytest.raises(etx.RunError, match="InvalidArgument"):
        ours(*call(6))


def test_a_failed_call_is_an_error_and_the_next_one_works(native, export):
    table = nn.Embedding(3, 2)
    program = loaded(export(table, (torch.tensor([1]),), portable=True), native)
    with pytest.raises(etx.RunError, match="The runtime says: .*indices"):
        program(torch.tensor([3]))
    assert_close(program(torch.tensor([2])), table.weight[2:])


def test_a_missing_backend_or_kernel_and_damage(native, digits, endless):
    with pytest.raises(etx.UnavailableError, match="has no AcmeNpuBackend"):
        native.load(digits.buffer.replace(b"XnnpackBackend", b"AcmeNpuBackend"), "forward")
    with pytest.raises(etx.RunError, match="acme::convolution") as caught:
        native.load(endless.buffer.replace(b"aten::convolution", b"acme::convolution"), "forward")
    assert caught.value.code == "no-kernel"
    with pytest.raises(etx.RunError, match="could not be loaded"):
        native.load(digits.buffer[:200], "forward")


def test_a_crash_and_a_hang_are_errors_and_leave_no_process(native, endless, runner_processes):
    program = loaded(endless, native)
    assert program(torch.ones(2)) == 16
    (process,) = runner_processes()
    threading.Timer(0.2, process.send_signal, [signal.SIGSEGV]).start()
    with pytest.raises(etx.RunError, match=r"crashed \(SIGSEGV\)") as caught:
        program(torch.ones(4000))
    assert caught.value.code == "crashed"
    program.reset()
    assert program(torch.ones(2)) == 16

    with pytest.raises(etx.RunError, match="no answer for 1 s") as caught:
        loaded(endless, etx.get_runner("deploy/native", timeout=1))(torch.ones(4000))
    assert caught.value.code == "timeout"
    del program, caught
    gc.collect()
    assert not runner_processes()


def test_a_runner_in_the_middle_of_a_call_ends_with_a_killed_caller(native, endless, tmp_path, runner_processes):
    script = "import etx, sys, torch; p = etx.load(sys.argv[1], runner='deploy/native')\n"
    script += "p(torch.ones(2)); print(); p(torch.ones(4000))"
    command = [sys.executable, "-uc", script, endless.save(tmp_path / "endless.pte")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        time.sleep(0.3)
        assert len(runner_processes()) == 1
        caller.kill()
    assert not runner_processes(until=0)


def test_run_and_bench_take_it_also_without_a_manifest(native, cli):
    with np.load(proof.FOLDER / "answers.npz") as answers:
        np.savez("in.npz", answers["image"], answers["rows"])
        program, flags = proof.FOLDER / "int8-static.pte", ["--runner", "deploy/native"]
        assert cli("run", program, "--inputs", "in.npz", "-o", "out.npz", *flags).code == 0
        assert_close(np.load("out.npz")["output_1"], answers["int8-static.1"], atol=0.03, rtol=0)
    figures = cli("bench", program, "--seconds", 0, "--threads", 2, "--json", *flags).json
    assert figures["runner"] == "deploy/native"
    assert figures["runs"] == 5
    assert figures["memory_bytes"] > program.stat().st_size
    assert 0 < figures["min_ms"] <= figures["latency_ms"]


def test_a_folder_is_made_once_and_again_if_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("ETX_CACHE_DIR", str(tmp_path))
    builds = []

    def make(into):
        builds.append(into)
        time.sleep(0.2)
        (into / "part").write_text("whole")

    threads = [threading.Thread(target=cache.made, args=("kit", make, print)) for _ in range(3)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert len(builds) == 1
    (builds[0] / "part").write_text("cut")
    assert (cache.made("kit", make, print) / "part").read_text() == "whole"


def test_a_compiler_that_fails_is_named_and_leaves_nothing(native, tmp_path, monkeypatch):
    monkeypatch.setenv("ETX_CACHE_DIR", str(tmp_path / "cache"))
    compiler = tmp_path / "broken"
    compiler.write_text('#!/bin/sh\n[ "$1" = -dumpmachine ] && exec uname -m\necho "error: no <vector>" >&2; exit 1\n')
    compiler.chmod(0o755)
    with pytest.raises(etx.UnavailableError, match="could not be built: error: no <vector>"):
        etx.get_runner("deploy/native", compiler=str(compiler))
    assert not [path for path in (tmp_path / "cache/deploy").iterdir() if path.is_dir()]
