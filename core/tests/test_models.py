"""What a model may look like: inputs, outputs, modes, state, layouts, and several methods."""

import collections
import dataclasses
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import etx


@dataclasses.dataclass
class Detections:
    boxes: torch.Tensor
    scores: torch.Tensor


Pair = collections.namedtuple("Pair", "low high")


def test_keyword_inputs_and_a_dict_output_keep_their_names(portable, module_of):
    model = module_of(lambda _, a, *, b, scale=1.0: {"sum": a + b * scale, "parts": [a - b, None]})
    a, b = torch.randn(2, 3)
    result, program = portable(model, {"b": b, "a": a, "scale": 2.0})
    method = result.manifest["methods"]["forward"]
    assert [item["name"] for item in method["inputs"]] == ["a", "b"]
    assert [item["name"] for item in method["outputs"]] == ["sum", "parts.0"]
    assert_close(program(b, b=a), model(b, b=a, scale=2.0))
    with pytest.raises(etx.UsageError, match=r"scale was fixed at 2\.0"):
        program(a, b=b, scale=3.0)


def test_dataclass_and_named_tuple_outputs_keep_their_fields(portable, module_of):
    x = torch.randn(3)
    _, program = portable(module_of(lambda _, x: (Detections(x + 1, x * 2), Pair(-x, x.abs()))), (x,))
    found, pair = program(x)
    assert_close((found.boxes, found.scores, pair.low, pair.high), (x + 1, x * 2, -x, x.abs()))


def test_nested_inputs(portable, module_of):
    model = module_of(lambda _, batch, pair: batch["x"] * pair[0] + pair[1])
    x, y, z = torch.randn(3, 4)
    _, program = portable(model, ({"x": x}, [y, z]))
    assert_close(program({"x": z}, (x, y)), z * x + y)


def test_one_tensor_given_twice_is_two_inputs(portable, module_of):
    x, y = torch.randn(2, 4)
    _, program = portable(module_of(lambda _, a, b: a - 2 * b), (x, x))
    assert_close(program(x, y), x - 2 * y)


@pytest.mark.parametrize("form", ["module", "program", "graph module"])
def test_training_mode_is_exported_as_eval_with_a_warning(portable, form):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Dropout(0.5)), torch.randn(2, 2, 4, 4)
    model(x + 3)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    given = model if form == "module" else torch.export.export(model, (x,))
    with pytest.warns(etx.EtxWarning, match="training mode"):
        _, program = portable(given.module() if form == "graph module" else given, (x,))
    assert all(layer.training for layer in model.modules())
    assert_close(dict(model.state_dict()), before)
    assert_close(program(x), model.eval()(x))


def test_a_mutable_buffer_starts_at_its_value(portable, module_of):
    model = module_of(lambda self, x: x + self.count.add_(1), count=torch.tensor([10.0]))
    _, program = portable(model, (torch.zeros(1),))
    assert [program(torch.zeros(1)).item() for _ in range(3)] == [11, 12, 13]
    assert model.count.item() == 10


def test_state_outside_the_model_fails_verification(portable, module_of):
    calls = []

    def forward(self, x):
        calls.append(x)
        return x + len(calls)

    with pytest.raises(etx.VerificationError, match="Python state"):
        portable(module_of(forward), (torch.randn(4),))


def test_a_model_that_writes_to_its_input(portable, module_of):
    x = torch.ones(3)
    with pytest.warns(etx.EtxWarning, match="writes to its input x"):
        _, program = portable(module_of(lambda _, x: x.add_(1) * 2), (x,))
    assert program(x).tolist() == [4, 4, 4]
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("model", "example"),
    [
        (nn.Conv2d(1, 5, 3), torch.randn(1, 7, 5, 1).permute(0, 3, 1, 2)),
        (nn.Linear(3, 2), torch.randn(3, 4).t()),
        (nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last), torch.randn(1, 3, 5, 5)),
    ],
    ids=["permuted", "transposed", "channels-last weights"],
)
def test_strided_examples(portable, model, example):
    assert_close(portable(model, (example,))[1](example), model(example))


def test_a_missing_kernel_is_named_with_its_module(portable, module_of):
    model = module_of(lambda self, x: self.rank(x), rank=module_of(lambda _, x: torch.sort(x).values))
    with pytest.raises(etx.VerificationError, match=r"aten::sort.* \(in rank\)"):
        portable(model, (torch.randn(8),))


def test_several_methods(portable):
    encoder, decoder, x = nn.Linear(4, 2), nn.Linear(2, 4), torch.randn(1, 4)
    result, program = portable({"encode": encoder, "decode": decoder}, {"encode": (x,), "decode": (x[:, :2],)})
    assert set(result.manifest["methods"]) == {"encode", "decode"}
    assert_close(program.method("decode")(program.method("encode")(x)), decoder(encoder(x)))
    with pytest.raises(etx.UsageError, match="encode, decode"):
        program(x)


def test_a_pt2_file_brings_its_example_names_and_dynamic_axes(portable, module_of, tmp_path):
    model = module_of(lambda self, x, *, gain: {"y": self.layer(x) * gain}, layer=nn.Linear(3, 2))
    shapes = {"x": {0: torch.export.Dim("batch", max=6)}, "gain": None}
    exported = torch.export.export(model, (torch.randn(2, 3),), {"gain": torch.ones(1)}, dynamic_shapes=shapes)
    torch.export.save(exported, tmp_path / "m.pt2")
    _, program = portable(str(tmp_path / "m.pt2"))
    x, gain = torch.randn(5, 3), torch.tensor([3.0])
    assert_close(program(x, gain=gain), model(x, gain=gain))


def test_a_model_that_holds_a_lock(portable, module_of):
    _, program = portable(module_of(lambda _, x: x + 1, lock=threading.Lock()), (torch.zeros(1),))
    assert program(torch.ones(1)).item() == 2


def test_an_export_under_inference_mode(portable):
    model = nn.Linear(2, 2)
    with torch.inference_mode():
        result, _ = portable(model, (torch.randn(1, 2),))
    assert result.manifest["verification"]["status"] == "passed"


def test_control_flow(portable, module_of):
    model = module_of(lambda _, x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * 2, (x,)))
    _, program = portable(model, (torch.ones(2),))
    assert program(torch.full((2,), -3.0)).tolist() == [-6, -6]
