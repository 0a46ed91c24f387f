"""A graph that the user has quantized with PT2E keeps its numbers under a quantized recipe."""

import pytest
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etx


def pictures():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.Flatten(), nn.Linear(128, 32)
    return nn.Sequential(*layers), lambda: 1 + torch.rand(2, 3, 8, 8)


def texts():
    layers = nn.Embedding(64, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)
    layers[1].weight.data[:2] *= 30
    return nn.Sequential(*layers), lambda: torch.randint(64, (1, 16))


@pytest.mark.parametrize(
    ("build", "is_dynamic", "recipe", "form"),
    [
        (pictures, False, "int8-static", "module"),
        (pictures, False, "int8-static-per-tensor", "program"),
        (texts, True, "int8-dynamic", "module"),
        (texts, True, "int4-per-channel", "program"),
    ],
)
def test_the_program_gives_what_the_graph_does(tmp_path, build, is_dynamic, recipe, form):
    torch.manual_seed(0)
    model, make = build()
    samples = [(make(),) for _ in range(24)]
    config = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    graph = prepare_pt2e(torch.export.export(model.eval(), samples[0]).module(), XNNPACKQuantizer().set_global(config))
    for sample in samples:
        graph(*sample)
    graph = convert_pt2e(graph)
    given = torch.export.export(graph, samples[0]) if form == "program" else graph

    def program(recipe):
        result = etx.export(given, samples[0], f"xnnpack/{recipe}", calibration=samples)
        return etx.load(result.save(tmp_path / f"{recipe}.pte"))

    with pytest.warns(etx.EtxWarning, match="quantized already"):
        quantized = program(recipe)
    x = make()
    assert torch.equal(quantized(x), program("fp32")(x))  # That recipe only lowers it.
    # XNNPACK gives each row its own dynamic range, and PyTorch the whole tensor one.
    assert (quantized(x) - graph(x)).norm() < graph(x).norm() / (20 if is_dynamic else 300)
