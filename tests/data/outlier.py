import torch
from torch import nn

import etx


def model():
    """The module named 4 has huge weights on an input that is always zero. They take the whole range of each row."""
    torch.manual_seed(0)
    layers = [nn.Linear(32, 32) for _ in range(4)]
    with torch.no_grad():
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.25)
        layers[1].weight[0] = layers[1].bias[0] = 0
        layers[2].weight[:, 0] = 25
    net = nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1]).eval()
    samples = [(torch.randn(4, 32),) for _ in range(144)]
    return etx.Model(net, samples[0], calibration=samples[:128], evaluation=samples[128:])
