import pytest

import etx

RUNNER = """
import torch

def load(program, method):
    state = []

    def run(inputs):
        (x,) = inputs
        state.append(x)
        return [{result}]
    return run

@hook
def create_runner():
    return etx.Runner("simulator", load)
"""


@pytest.fixture
def on_backend(acme, module_of):
    """Export ``function`` for a backend whose program computes the expression ``result``, and give the verdict."""

    def export(function, result, x, **arguments):
        acme(RUNNER.format(result=result))
        model = module_of(lambda _, x: function(x))
        return etx.export(model, (x,), "acme/fp32", **arguments).manifest["verification"]

    return export
