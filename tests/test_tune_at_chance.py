"""``etx tune`` holds metrics to their budgets itself, so it must refuse a float model at chance itself."""

from pathlib import Path

import numpy as np
import torch


def test_shifted_labels_are_refused(cli):
    model, rows = torch.nn.Linear(8, 5).eval(), torch.randn(80, 8)
    torch.export.save(torch.export.export(model, (rows[:4],)), "m.pt2")
    np.savez("in.npz", input=rows, labels=(model(rows).argmax(1) + 1) % 5)
    outcome = cli(
        "tune", "m.pt2", "-r", "xnnpack/fp32", "--eval", "in.npz", "--max-drop", "accuracy=0.01", "-o", "a.pte"
    )
    assert (outcome.code, "at chance" in outcome.err) == (2, True), outcome.err
    assert not Path("a.pte").exists()
