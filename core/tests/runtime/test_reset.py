"""``Program.reset``."""

import concurrent.futures
import sys

import pytest
import torch

import etx

ONE = torch.ones(1)


class Total(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        self.register_buffer("total", torch.tensor([start]))

    def forward(self, x):
        return self.total.add_(x) + 0


@pytest.fixture(scope="module")
def result():
    methods = {"forward": Total(10.0), "other": Total(20.0)}
    return etx.export(methods, dict.fromkeys(methods, (ONE,)), etx.ExportRecipe(), verify=False)


def test_every_method_starts_again(result):
    program = etx.Program(result.buffer, result.manifest)
    program.reset()
    other = program.method("other")
    for _ in range(2):
        assert [call(ONE).item() for call in (program, other, program, program.method("other"))] == [11, 21, 12, 22]
        program.reset()


def test_calls_and_resets_from_many_threads(result):
    program, stderr = etx.Program(result.buffer, result.manifest), sys.stderr
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: program(ONE).item(), range(64))) == list(range(11, 75))
        program.reset()
        totals = list(pool.map(lambda index: program(ONE).item() if index % 4 else program.reset(), range(400)))
        list(pool.map(lambda index: program.method(program.method_names[index % 2])(ONE), range(400)))
    assert set(totals) <= {None, *range(11, 311)}
    assert totals.count(11) > 1
    assert sys.stderr is stderr


def test_a_runner_is_closed_once_even_if_another_fails_to(result, acme):
    acme("""
        closed = []

        class Loaded:
            def __init__(self, program, name): self.name = name
            def __call__(self, inputs): return inputs
            def close(self):
                closed.append(self.name)
                if self.name == "other":
                    raise OSError("the board is gone")

        @hook
        def create_runner(): return etx.Runner("board", Loaded)
    """)
    program = etx.Program(result.buffer, result.manifest | {"recipe": "acme/fp32"})
    functions = [program.method(name) for name in program.method_names]
    with pytest.raises(etx.RunError, match=r"close other.*the board is gone"):
        program.reset()
    program.reset()
    assert sorted(sys.modules["etx_plugin_acme"].closed) == ["forward", "other"]
    assert [function(ONE).item() for function in functions] == [1, 1]
