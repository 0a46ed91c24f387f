"""A backend for these tests, which stands in for a vendor's: it computes sigmoid wrongly, and aborts on sin."""

import os

import etx

ETX_API = 1


class Options(etx.Options):
    cores: int = 1


@etx.hookimpl
def get_supported_recipes():
    return [etx.RecipeSpec(name, name, Options) for name in ("cpu", "npu", "absent")]


@etx.hookimpl
def check_recipe(name):
    return [etx.Check("Toy SDK", name != "absent", "not found", "Install it.")]


@etx.hookimpl
def create_recipe(name):
    from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
    from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult

    def operator(node):
        return node.target.__name__.split(".")[1] if node.op == "call_function" and "." in node.target.__name__ else ""

    class Toy(BackendDetails):
        @staticmethod
        def preprocess(program, specs):
            payload = "".join(map(operator, program.graph.nodes))
            return os.abort() if payload == "sin" else PreprocessResult(payload.encode())

    class OneByOne(Partitioner):
        def partition(self, program):
            taken = [node for node in program.graph.nodes if operator(node) in ("sigmoid", "tanh", "sin")]
            for node in taken:
                node.meta["delegation_tag"] = node.name
            return PartitionResult(program, {node.name: DelegationSpec(Toy.__name__, []) for node in taken})

    return etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(partitioners=[OneByOne()] if name == "npu" else None))


def load(payload):
    return lambda tensors: [tensors[0].tanh()]


@etx.hookimpl
def create_runner(name):
    return etx.simulator("toy", {"Toy": load}) if name == "npu" else None
