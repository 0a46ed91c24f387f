"""The log-mel front end of a speech model, as a program of its own."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import etx


class LogMel(torch.nn.Module):
    """``forward(waveform[n])`` takes up to one window of samples, and gives ``[1, bands, frames]``.

    The Fourier transform is a matrix product, which a backend takes. ExecuTorch's own front end leaves it to the CPU.
    """

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.samples, self.width, self.hop = extractor.n_samples, extractor.n_fft, extractor.hop_length
        bins = torch.arange(self.width // 2 + 1, dtype=torch.float64)
        angles = 2 * torch.pi * bins[:, None] * torch.arange(self.width) / self.width
        waves = torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(self.width, dtype=torch.float64)
        self.waves = torch.nn.Parameter(waves.float())
        self.filters = torch.nn.Parameter(torch.tensor(extractor.mel_filters.T).float().repeat(1, 2))

    def forward(self, waveform: torch.Tensor) -> dict[str, torch.Tensor]:
        frames, half, hops = self.samples // self.hop, self.width // 2, -(-self.width // self.hop)
        whole = torch.cat([waveform, waveform.new_zeros(self.samples)])[: self.samples]
        left, right = whole[1 : half + 1].flip(0), whole[-half - 1 : -1].flip(0)
        padded = torch.cat([left, whole, right, whole.new_zeros(self.hop)])[: (frames + hops - 1) * self.hop]
        rows = padded.reshape(-1, self.hop)
        windows = torch.cat([rows[start : start + frames] for start in range(hops)], 1)[:, : self.width]
        power = torch.nn.functional.linear(torch.nn.functional.linear(windows, self.waves).square(), self.filters)
        levels = power.clamp(min=1e-10).log() / np.log(10).item()
        levels = torch.maximum(levels, levels.amax((0, 1), keepdim=True) - 8)
        return {"input_features": ((levels + 4) / 4).t().reshape(1, -1, frames)}


def export(extractor: Any, waveforms: Sequence[np.ndarray], recipe: str) -> dict[str, bytes]:
    """Its side files. It is in float, on the backend of ``recipe``, and verified against ``extractor``."""

    def sequence(waveform: np.ndarray) -> list[etx.Call]:
        features = extractor(waveform, sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"]
        return [etx.Call("forward", (torch.from_numpy(waveform),), features)]

    name = f"{recipe.partition('/')[0]}/fp32"
    full = np.resize(waveforms[0], extractor.n_samples)
    result = etx.export(
        LogMel(extractor).eval(),
        (torch.from_numpy(waveforms[0][: extractor.n_samples]),),
        name if any(spec.name == name for spec in etx.list_recipes()) else etx.ExportRecipe(),
        dynamic_shapes={"waveform": {0: torch.export.Dim("samples", min=1, max=extractor.n_samples)}},
        evaluation=[sequence(waveform[: extractor.n_samples]) for waveform in (*waveforms, full)],
    )
    return {"preprocessor.pte": result.buffer, "preprocessor.pte.json": json.dumps(result.manifest, indent=2).encode()}
