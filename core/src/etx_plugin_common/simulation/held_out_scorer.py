"""Measure the error of a network's outputs, and undo a change that helped only single layers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from etx_plugin_common.simulation.network import FEWEST_LOGITS, Network
from etx_plugin_common.simulation.samples import Samples
from etx_plugin_common.simulation.spool import Spool
from etx_plugin_common.simulation.stream import Stream

STRIDE = 8


class HeldOutScorer:
    """A scorer that compares the network's outputs with the float model's, on the samples in ``numbers``."""

    def __init__(self, network: Network, samples: Samples, numbers: Sequence[int]) -> None:
        self._network, self._samples, self._numbers = network, samples, numbers
        self._expected = Spool()
        for output in self._outputs(self.stream(exact=True)):
            self._expected.append(output)
        self._least: float | None = None

    def stream(self, exact: bool) -> Stream:
        return self._samples.stream(exact, STRIDE, numbers=self._numbers)

    def error(self, stream: Stream) -> float:
        return sum(_error(self._expected[index], output) for index, output in enumerate(self._outputs(stream)))

    @contextlib.contextmanager
    def only_if_better(self, what: str, by_db: float = 0.0) -> Iterator[None]:
        """Undo the changes made inside this context, unless they reduce the error by at least ``by_db``."""
        network = self._network
        before = network.snapshot()
        least = self.error(self.stream(exact=False)) if self._least is None else self._least
        yield
        self._least = least
        if not network.differs_from(before):
            return
        if (found := self.error(self.stream(exact=False))) <= least * 10 ** (-by_db / 10):
            self._least = found
        else:
            network.restore(before)
            network.editor.decline(network.editor.graph.output_node(), f"{what} did not improve the outputs")

    def _outputs(self, stream: Stream) -> Iterator[torch.Tensor]:
        stream.run()
        for node in self._network.outputs:
            for number, value in zip(self._numbers, stream.values(node), strict=True):
                if value.is_floating_point():
                    yield self._samples.unpadded(number, value)


def are_logits(output: torch.Tensor) -> bool:
    return output.dim() > 0 and output.shape[-1] >= FEWEST_LOGITS


def _error(expected: torch.Tensor, found: torch.Tensor) -> float:
    if expected.shape != found.shape or not expected.numel():
        return float(expected.shape != found.shape)
    if are_logits(expected):
        wanted = expected.log_softmax(-1)
        return float((wanted.exp() * (wanted - found.log_softmax(-1))).nansum(-1).mean())
    is_finite = expected.isfinite()
    size = float(expected[is_finite].square().sum())
    return float((found - expected)[is_finite].square().sum()) / size if size else 0.0
