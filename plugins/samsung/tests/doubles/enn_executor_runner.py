"""Stands in for the runner on the phone: it executes the pushed program on the pushed bytes, on the host."""

import argparse
import os
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("--model", "--input", "--output_path", "--warm_up", "--num_executions"):
    parser.add_argument(flag)
parser.add_argument("--dump_statistics", action="store_true")
flags, fault = parser.parse_args(), os.environ.get("FAULT")
if fault == "fails":
    sys.exit("E executorch: NPU is busy")
if fault == "hangs":
    Path(os.environ["PHONE"] + ".started").touch()
    time.sleep(30)
if fault == "short":
    Path(flags.output_path, "output_0.bin").write_bytes(b"1234")
if fault:
    sys.exit()

import torch  # noqa: E402
from executorch.runtime import Runtime  # noqa: E402

__import__("executorch.kernels.quantized")
program = Runtime.get().load_program(flags.model)
method = program.load_method("forward")
inputs = [
    torch.frombuffer(bytearray(Path(name).read_bytes()), dtype=torch.float32).reshape(
        method.metadata.input_tensor_meta(index).sizes()
    )
    for index, name in enumerate(flags.input.split())
]
start = time.perf_counter()
for index, output in enumerate(method.execute(inputs)):
    Path(flags.output_path, f"output_{index}.bin").write_bytes(output.numpy().tobytes())
if flags.dump_statistics:
    Path("statistics.txt").write_text(f"init: 1.5\nload: 2.5\navg: {(time.perf_counter() - start) * 1000:f}\n")
