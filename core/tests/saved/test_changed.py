"""``etx verify`` and ``etx diff`` after the model, or a file beside the program, has changed."""

import json
from pathlib import Path

import pytest

import etx

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")

SOURCE = """
import etx, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(5000, 4), nn.BatchNorm1d(4)
        self.register_buffer("limit", torch.full((4,), 1e20))
        self.register_buffer("waves", torch.arange(4.0).sin(), persistent=False)

    def forward(self, ids):
        self.dropped(hidden := self.norm(self.table(ids)))
        return hidden.minimum(self.limit) + self.waves

def model(change="", end=2):
    torch.manual_seed(0)
    net = Net().eval().requires_grad_(False)
    torch.manual_seed(len(change))
    net.dropped = nn.Linear(4, 4)
    exec(change)
    return etx.Model(net, (torch.tensor([1, 2, 3]),), files={"words.txt": b"cat"}, constant_methods={"end": end})
"""


@pytest.fixture
def verify(cli):
    Path("first.py").write_text(SOURCE)
    etx.export("first.py:model", recipe=etx.ExportRecipe()).save("a.pte")

    def run(change="", *flags, end=2):
        name = f"later_{len(list(Path().glob('later*')))}.py"
        Path(name).write_text(f"{SOURCE}\ndef changed():\n    return model({change!r}, {end})")
        return cli("verify", "a.pte", f"{name}:changed", *flags)

    return run


def test_every_value_of_a_buffer_or_a_parameter_counts(verify):
    """The example's outputs show neither change."""
    verify("net.limit[0] = 1e19").assert_error(3, "weights are not those", "other values in limit")
    verify("net.table.weight[4001, 1] += 1").assert_error(3, "other values in table.weight")
    verify("net.norm.running_mean += 1").assert_error(3, "made from: norm.running_mean")
    assert verify("net.limit[0] = 1e19", "--min-sqnr", 60).code == 0
    verify(end=3).assert_error(3, "end gives 2 in the program, and 3 in the model")


def test_what_cannot_matter_is_no_alarm(verify):
    for change in ("'Only the layer that is dropped differs.'", "net.norm.num_batches_tracked += 1"):
        outcome = verify(change)
        assert (outcome.code, "weights" in outcome.err) == (0, False), outcome.err
    rounded = verify("net.waves[1] = net.waves[1].nextafter(torch.tensor(2.0))")
    assert (rounded.code, "made from: waves" in rounded.err) == (0, True)
    manifest = json.loads(Path("a.pte.json").read_text())
    del manifest["model_tensors"], manifest["input_ranges"]  # As an earlier release wrote it.
    Path("a.pte.json").write_text(json.dumps(manifest))
    outcome = verify()
    assert (outcome.code, "weights" in outcome.err) == (0, False)


def test_a_side_file_that_is_altered_or_missing(verify, cli):
    etx.ExportResult.read("a.pte").save("b.pte")
    assert cli("diff", "a.pte", "b.pte").code == 0
    side_file = Path("a.pte.files/words.txt")
    for damage, words in ((lambda: side_file.write_text("dog"), "does not match"), (side_file.unlink, "is missing")):
        damage()
        for outcome in (verify(), cli("diff", "a.pte", "b.pte"), cli("diff", "b.pte", "a.pte")):
            outcome.assert_error(2, str(side_file), words)
