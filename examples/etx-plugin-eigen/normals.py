"""A model of the new kind: the surface normal and the curvature of each patch of a point cloud."""

import torch


class Normals(torch.nn.Module):
    """A small network weighs the points of a patch. The normal is the direction in which they then vary least."""

    def __init__(self) -> None:
        super().__init__()
        self.weigh = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def forward(self, patches: torch.Tensor) -> dict[str, torch.Tensor]:
        centred = patches - patches.mean(1, keepdim=True)
        weighted = centred * self.weigh(centred).sigmoid()
        spreads, directions = torch.linalg.eigh(weighted.transpose(1, 2) @ weighted)
        return {"normal": directions[:, :, 0], "curvature": spreads[:, 0] / (spreads.sum(1) + 1e-12)}


def model() -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    """Return the model with an example: 16 patches of 32 points, each near a plane of its own."""
    torch.manual_seed(0)
    flat = torch.randn(16, 32, 3) * torch.tensor([1.0, 0.6, 0.1])
    return Normals().eval(), (flat @ torch.linalg.qr(torch.randn(16, 3, 3)).Q,)
