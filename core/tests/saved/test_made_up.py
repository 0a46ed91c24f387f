"""Made-up inputs cover each input's range, its type's, or the vocabulary."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import etx

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")


def save(file, model, example, recipe=None, **arguments):
    etx.export(model, example, recipe or etx.ExportRecipe(), **{"verify": False, **arguments}).save(file)


def as_an_earlier_release(*files):
    for path in (Path(f"{file}.json") for file in files):
        fields = json.loads(path.read_text())
        later = ("input_ranges", "answers_by_inputs", "model_tensors")
        path.write_text(json.dumps({key: value for key, value in fields.items() if key not in later}))


def verdict(cli, first, second, *flags):
    return json.loads(cli("diff", first, second, "--json", *flags).out)["status"]


class Camera(nn.Module):
    """Its pooling leaves nothing of plain noise."""

    def __init__(self, order):
        super().__init__()
        torch.manual_seed(0)
        self.order, self.layers = order, nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))

    def forward(self, pixels):
        return self.layers((torch.cat([pixels[:, n : n + 1].float() for n in self.order], 1) - 128) / 64)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_rgb_and_bgr_are_told_apart(cli, int8, dtype):
    samples = [((torch.rand(1, 3, 1, 1) * 200 + torch.rand(1, 3, 32, 32) * 55).to(dtype),) for _ in range(24)]
    for file, order, own in (
        ("rgb", (0, 1, 2), samples[:12]),
        ("again", (0, 1, 2), samples[12:]),
        ("bgr", (2, 1, 0), samples),
    ):
        save(f"{file}.pte", Camera(order).eval(), own[0], int8, calibration=own, verify=file == "rgb")
    assert (verdict(cli, "rgb.pte", "again.pte"), verdict(cli, "rgb.pte", "bgr.pte")) == ("passed", "failed")
    first, second = etx.known_answers("rgb.pte"), etx.known_answers("bgr.pte")
    seen = torch.cat([sample[0] for sample in samples[:12]])
    assert list(map(float, first[0].inputs[0].aminmax())) == pytest.approx(list(map(float, seen.aminmax())), abs=0.1)
    swapped = etx.load("bgr.pte")(*first[0].inputs)
    assert (swapped - first[0].expected[0]).norm() > 0.1 * swapped.norm()
    assert len(second) == 2
    as_an_earlier_release("rgb.pte")
    assert verdict(cli, "rgb.pte", "bgr.pte") == "failed"
    if dtype == torch.uint8:
        as_an_earlier_release("bgr.pte")
        assert verdict(cli, "rgb.pte", "bgr.pte") == "failed"


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds = nn.Embedding(1200, 4), nn.Embedding(2, 4)

    def forward(self, ids, kinds, mask):
        return ((self.words(ids.view(-1).long()) + self.kinds(kinds)) * mask[..., None]).sum(1)


def test_two_text_models_are_told_apart(cli):
    example = (torch.zeros(1, 32, dtype=torch.int32), torch.zeros(1, 32).long(), torch.ones(1, 32).long())
    first = Text().requires_grad_(False)
    for file, rows in (("a", slice(0)), ("row", slice(777, 778)), ("most", slice(2, None))):
        other = copy.deepcopy(first)
        other.words.weight[rows] += 1
        save(f"{file}.pte", other.eval(), example)
    assert [verdict(cli, "a.pte", f"{file}.pte") for file in ("a", "row", "most")] == ["passed", "failed", "failed"]
    ids, kinds, mask = etx.known_answers("a.pte")[0].inputs
    assert (ids.max(), ids.min() < 100, set(kinds[0].tolist()), set(mask[0].tolist())) == (1199, True, {0, 1}, {0, 1})
    as_an_earlier_release("a.pte", "most.pte")
    assert [verdict(cli, "a.pte", f"{file}.pte") for file in ("a", "most")] == ["passed", "failed"]


def test_integers_that_fit_only_some_sizes_are_narrowed(cli, module_of):
    shapes = {"x": {0: torch.export.Dim("nodes", min=2, max=30)}, "index": None}
    model, example = module_of(lambda self, x, index: x[index]), (torch.rand(20, 3) * 50, torch.tensor([0, 19, 7]))
    save("a.pte", model, example, dynamic_shapes=shapes)
    assert verdict(cli, "a.pte", "a.pte") == "passed"
    assert etx.known_answers("a.pte")[0].inputs[0].max() > 40


def test_recorded_answers_cover_the_range_too(cli, npu):
    for file, order, top in (("rgb", (0, 1, 2), 256), ("dark", (0, 1, 2), 200), ("bgr", (2, 1, 0), 220)):
        samples = [(torch.randint(top, (1, 3, 8, 8), dtype=torch.uint8),)]
        save(f"{file}.pte", Camera(order).eval(), samples[0], "chip/npu", evaluation=samples, verify=True)
    assert etx.known_answers("dark.pte")[0].inputs[0].max() in range(190, 200)
    assert [verdict(cli, "rgb.pte", f"{file}.pte", "--min-sqnr", 30) for file in ("dark", "bgr")] == [
        "passed",
        "failed",
    ]
    as_an_earlier_release("rgb.pte")
    assert verdict(cli, "rgb.pte", "dark.pte") == "passed"
    assert etx.known_answers("rgb.pte")[0].inputs[0].max() == 1
    save("never.pte", Camera((2, 1, 0)).eval(), samples[0], "chip/npu")
    manifest = json.loads(Path("never.pte.json").read_text())
    assert "known_answers" not in manifest
    cli("diff", "dark.pte", "never.pte").assert_error(3, "were not compared", "--no-outputs")
    assert verdict(cli, "dark.pte", "never.pte", "--no-outputs") == "passed"
