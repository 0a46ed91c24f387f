"""Damaged programs with no manifest. A failure here may end the whole test process."""

import random

import pytest
import torch
from torch.testing import assert_close

import etx

X = torch.ones(1, 4)


@pytest.fixture(scope="module")
def buffer():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softplus(), torch.nn.Linear(4, 2))
    recipe = etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(partitioners=[XnnpackPartitioner()]))
    return etx.export(model, (X,), recipe, verify=False).buffer


def test_damage_that_the_runtime_reports(buffer):
    payload = buffer.index(b"XN0")
    for damaged in (b"", buffer[:8], buffer[:-9], buffer[: payload + 4] + b"\xff" * 64 + buffer[payload + 68 :]):
        with pytest.raises(etx.RunError, match="damaged"):
            etx.Program(damaged)(X)


def test_a_sound_program_runs_and_resets(buffer):
    program = etx.Program(buffer)
    first = program(X)
    program.reset()
    assert_close(program(X), first)


def test_damage_that_aborts_the_runtime(buffer):
    """The runtime logs the backend's name, and its bindings abort on text that is not UTF-8."""
    with pytest.raises(etx.RunError, match="damaged"):
        etx.Program(buffer.replace(b"XnnpackBackend", b"Xnnpack\xffackend"))(X)


@pytest.mark.slow
def test_flipped_bytes(buffer):
    generator, refused = random.Random(0), 0
    for _ in range(200):
        damaged = bytearray(buffer)
        damaged[generator.randrange(len(damaged))] ^= generator.choice([1, 0x80, 0xFF])
        try:
            etx.Program(damaged)(X)
        except etx.EtxError:
            refused += 1
    assert refused > 50
