"""A bundle's self-test must be able to fail."""

from pathlib import Path

import numpy as np
import torch

import etx


def test_outputs_of_nothing_but_zeros_are_refused(cli, module_of):
    model = module_of(lambda self, x: (x - 5).relu())
    etx.export(model, (torch.rand(8),), etx.ExportRecipe(), verify=False).save("a.pte")
    command = ("bundle", "a.pte", "--for", "firmware", "-o", "out")
    cli(*command).assert_error(2, "computes nothing", "--inputs")
    assert not Path("out").exists()
    np.savez("in.npz", x=np.arange(8.0))
    assert cli(*command, "--inputs", "in.npz").code == 0


def test_the_inputs_cover_the_range_of_the_example(cli, module_of):
    model = module_of(lambda self, x: (x - 5).relu())
    etx.export(model, (torch.linspace(0, 255, 16),), etx.ExportRecipe(), verify=False).save("a.pte")
    assert cli("bundle", "a.pte", "--for", "android", "-o", "out").code == 0
    (stored,) = Path("out").rglob("call_1_input_0.bin")
    values = np.fromfile(stored, np.float32)
    assert (values.min(), values.max()) == (0, 255)


def test_a_program_that_draws_noise_has_no_outputs_to_compare(cli, module_of):
    model = module_of(lambda self, x: x + torch.randn_like(x))
    etx.export(model, (torch.rand(8),), etx.ExportRecipe(), verify=False).save("a.pte")
    done = cli("bundle", "a.pte", "--for", "android", "-o", "out")
    assert done.code == 0
    assert "draws new noise" in done.err
    assert [path.name for path in Path("out").rglob("call_1_*.bin")] == ["call_1_input_0.bin"]
