"""Made-up samples that differ from each other as real ones do: in the large, and not only value by value."""

import torch
from torch.nn import functional


def picture(*shape: int) -> torch.Tensor:
    """A batch of one, with the channels first. Each has its own colour and contrast, and shapes of every size."""
    channels, sides = shape[0], shape[1:]
    mode, found = ("linear", "bilinear", "trilinear")[len(sides) - 1], torch.zeros(1, *shape)
    for octave in range(max(sides).bit_length()):
        coarse = torch.randn(1, channels, *(min(2**octave, side) for side in sides))
        found += functional.interpolate(coarse, sides, mode=mode) * (0.25 + torch.rand(())) * 0.8**octave
    return 2.5 * (found / found.square().mean().sqrt() / 2.5).tanh()


def pixels(*shape: int) -> torch.Tensor:
    """A picture with values from 0 to 1."""
    return 0.5 + picture(*shape) / 5


def sound(length: int) -> torch.Tensor:
    """A few tones that swell and fade, over some noise."""
    pitches = 0.02 * 50 ** torch.rand(4, 1)
    tones = (pitches * torch.arange(length)).sin() * (1 + picture(4, length)[0] / 3)
    return functional.layer_norm(tones.sum(0, keepdim=True) + 0.5 * torch.randn(1, length), [length])


def text(length: int) -> torch.Tensor:
    """Its tokens are in every vocabulary, and are not the special ones."""
    return torch.randint(5, 30, (1, length))


def mask(length: int) -> torch.Tensor:
    """It hides up to four tokens at the end."""
    return (torch.arange(length) < length - torch.randint(5, ())).long()[None]
