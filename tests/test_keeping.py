"""--keep-float and --keep-on-cpu on the NPU backends, and under a partitioner that takes anything."""

import pytest
import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch import nn

import etx


def net():
    layers = [nn.Conv2d(2, 4, 1), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.Mish(), nn.Conv2d(4, 2, 1)]
    return nn.Sequential(*layers).eval()


def export(recipe, **arguments):
    samples = [(torch.randn(1, 2, 4, 4),) for _ in range(8)]
    return etx.export(net(), samples[0], recipe, calibration=samples, **arguments).manifest


@pytest.mark.filterwarnings("ignore::etx.EtxWarning")
@pytest.mark.parametrize("recipe", ["arm/tosa-int8", "samsung/preview-a8w8"])
def test_a_layer_whose_range_the_next_one_shares_stays_in_float(recipe):
    manifest = export(recipe, keep_float=["0", "3"])
    assert manifest["quantization"]["weight_share"] == 0.75
    assert manifest["verification"]["sqnr_db"] > 30


@pytest.mark.filterwarnings("ignore::etx.EtxWarning")
def test_a_fusable_activation_stays_on_the_cpu():
    manifest = export("arm/ethos-u55-int8", keep_on_cpu=["[23]"])
    kept = [entry for entry in manifest["delegation"]["fallback"] if "--keep-on-cpu" in entry["reason"]]
    assert {name for entry in kept for name in entry["modules"]} == {"2", "3"}
    assert (manifest["delegation"]["partitions"], manifest["verification"]["status"]) == (2, "passed")


class Anything(BackendDetails):
    @staticmethod
    def preprocess(program, specs):
        return PreprocessResult(b"anything")


class Greedy(Partitioner):
    def partition(self, program):
        for node in program.graph.nodes:
            if node.op == "call_function":
                node.meta["delegation_tag"] = "all"
        return PartitionResult(program, {"all": DelegationSpec(Anything.__name__, [])})


def test_a_partition_is_cut_at_a_kept_module():
    recipe = etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(partitioners=[Greedy()]))
    stretches = export(recipe, keep_on_cpu="1", verify=False)["delegation"]["map"]
    assert [(part["backend"], part["from"]) for part in stretches] == [
        ("Anything", "0"),
        (None, "1"),
        ("Anything", "2"),
    ]
