"""Stands in for the runner on the phone: it executes the pushed program on the pushed bytes, on the host.

As the real one does, it sets the inputs once, infers repeatedly, and writes the last outputs. That of ExecuTorch 1.5
infers once more than it is told to. With RUNNER=later it does not, like later ones.
"""

import argparse
import os
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("--model", "--input", "--output_path"):
    parser.add_argument(flag)
parser.add_argument("--warm_up", type=int, default=0)
parser.add_argument("--num_executions", type=int, default=1)
parser.add_argument("--dump_statistics", action="store_true")
flags, fault, extra = parser.parse_args(), os.environ.get("FAULT"), os.environ.get("RUNNER") != "later"
inferences = flags.warm_up + extra + flags.num_executions
if fault == "hangs":
    Path(os.environ["PHONE"] + ".started").touch()
    time.sleep(30)
if flags.dump_statistics and fault != "mute":
    average = f"{inferences:f}" if inferences else "nan"  # Tells a test which run was timed.
    Path("statistics.txt").write_text("init: 1.5\nload: 2.5\n" + "1st: 9.5\n" * extra + f"avg: {average}\n")
if fault == "fails" or (fault == "repeats" and inferences > 1):
    sys.exit("E executorch: NPU is busy")
if fault == "short":
    Path(flags.output_path, "output_0.bin").write_bytes(b"1234")
if fault not in (None, "repeats") or not flags.output_path:  # With nowhere to write, running would only take time.
    sys.exit()

import torch  # noqa: E402
from executorch.runtime import Runtime  # noqa: E402

__import__("executorch.kernels.quantized")
program = Runtime.get().load_program(flags.model)
method = program.load_method("forward")._method
inputs = [
    torch.frombuffer(bytearray(Path(name).read_bytes()), dtype=torch.float32).reshape(
        method.method_meta().input_tensor_meta(index).sizes()
    )
    for index, name in enumerate(flags.input.split())
]
method.set_inputs(inputs)
for _ in range(inferences):
    method.execute()
for index, output in enumerate(method.get_outputs()):
    Path(flags.output_path, f"output_{index}.bin").write_bytes(output.numpy().tobytes())
