"""What the runtime, a compiler or a backend said reaches the error."""

import subprocess
import sys

import pytest
import torch

import etx
from etx.errors import describe

COMPILER = """
import sys
print("Acme compiler 3.1")
for index in range(500):
    print(f"lowering node {index}", file=sys.stderr)
    if index == 200:
        print("\\x1b[31merror:\\x1b[0m conv_7 has a stride of 5\\n  strides go up to 3", file=sys.stderr)
sys.exit("compilation stopped")
"""


def described(function):
    with pytest.raises(Exception, match=r".") as raised:
        function()
    text = describe(raised.value)
    assert "\n" not in text
    assert len(text) < 800
    return text


def compile_():
    return subprocess.run([sys.executable, "-c", COMPILER], capture_output=True, check=True)


def chained():
    try:
        compile_()
    except subprocess.CalledProcessError as error:
        raise RuntimeError("The compiler failed") from error


def quoted():
    done = subprocess.run([sys.executable, "-c", COMPILER], capture_output=True, text=True)
    raise RuntimeError(f"The compiler failed:\n\n{done.stdout}\n{done.stderr}")


@pytest.mark.parametrize("function", [compile_, chained, quoted])
def test_a_compilers_reason_is_kept(function):
    text = described(function)
    assert "error: conv_7 has a stride of 5 | strides go up to 3" in text
    assert "compilation stopped" in text


def test_a_short_message_is_whole():
    assert describe(ValueError("Cannot lower:\n\n  conv_7\n  ^^^\n  stride 5")) == (
        "ValueError: Cannot lower: | conv_7 | stride 5"
    )


def test_torchs_advice_is_left_out(module_of):
    model = module_of(lambda _, x: x if x.sum() > 0 else -x)
    text = described(lambda: torch.export.export(model, (torch.ones(2),)))
    assert "data-dependent" in text
    assert "TORCH_LOGS" not in text


def test_the_runtimes_error_is_hexadecimal_and_has_its_log_line():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    recipe = etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(partitioners=[XnnpackPartitioner()]))
    result = etx.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),), recipe, verify=False)
    program = etx.Program(result.buffer.replace(b"XnnpackBackend", b"UnknownBackend"), result.manifest)
    words = r"was not found \(ExecuTorch error 0x20\). The runtime says: Backend UnknownBackend is not registered.\n"
    with pytest.raises(etx.RunError, match=words):
        program.method("forward")
