"""A side of a branch that no sample takes."""

import pytest
import torch

import etx


@pytest.mark.parametrize(
    "condition",
    ["x.max() > 50", "x.sum() < -1000", "x.abs().max() < 0.01", "x.isnan().any()", "x.mean() > 20 * x.std()"],
)
def test_a_fault_in_it_is_found_by_a_probe(on_backend, condition):
    test = eval(f"lambda x: {condition}")

    def function(x):
        return torch.cond(test(x), lambda x: x.nan_to_num(0) + 1, lambda x: x * 2, (x,))

    with pytest.raises(etx.VerificationError):
        on_backend(function, f"[x.nan_to_num(0) * 3 if {condition} else x * 2]", torch.randn(8))


def test_it_is_reached_through_an_integer_or_through_state(portable, module_of):
    def forward(self, x, mode):
        self.calls.add_(1)
        x = torch.cond(mode == 3, torch.sin, torch.cos, (x,))
        return torch.cond(self.calls > 100, torch.exp, torch.tanh, (x,))

    result, _ = portable(module_of(forward, calls=torch.tensor(0)), (torch.randn(4), torch.tensor(0)))
    checked = result.manifest["verification"]
    assert (checked["status"], [item["probed"] for item in checked["coverage"]["branches"]]) == (
        "passed",
        [["true"]] * 2,
    )


def test_if_nothing_reaches_it_the_program_is_unverified(portable, module_of):
    model = module_of(lambda _, x: torch.cond((x[0] - 77.7).abs() < 0.01, torch.sin, torch.cos, (x,)))
    with pytest.warns(etx.EtxWarning, match="takes the true branch of the cond at test_branches.py"):
        assert portable(model, (torch.randn(4),))[0].manifest["verification"]["status"] == "unverified"
    samples = [(torch.randn(4),), (torch.full((4,), 77.7),)]
    assert portable(model, samples[0], evaluation=samples)[0].manifest["verification"]["status"] == "passed"
