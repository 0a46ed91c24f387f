"""Selection by a mask, where one mask is used both inside and outside a region that capture inlines."""

import torch

import etx


class Selecting(torch.nn.Module):
    def forward(self, x, y):
        mask = x > 0
        with torch.autocast("cpu", enabled=False):
            inside = y[mask].sum()
        return inside + x[mask].sum()


def test_a_mask_may_select_inside_an_inlined_region_and_again_after_it(tmp_path):
    x, y = torch.tensor([1.0, -2.0, 3.0, -4.0]), torch.tensor([10.0, 20.0, 30.0, 40.0])
    result = etx.export(Selecting().eval(), (x, y), etx.ExportRecipe())
    assert result.manifest["verification"]["status"] == "passed"
    result.save(tmp_path / "model.pte")
    assert etx.load(tmp_path / "model.pte")(x, y) == 44
