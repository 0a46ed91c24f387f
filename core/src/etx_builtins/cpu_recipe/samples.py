"""Give each stretch its samples: the values that reach it while the lowered graph runs in PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node

from etx._compat import torch_compat
from etx.data.samples import Sample
from etx.job.method import Method
from etx.job.selection import Selection


class StretchInputs(Interpreter):
    """This runs the graph on all samples when the first is asked for, and keeps the ``wanted`` values in ``folder``.

    The body of a branch or a loop gets no samples.
    """

    def __init__(
        self, method: Method, program: ExportedProgram, wanted: Sequence[Sequence[Node]], outer: Selection, folder: Path
    ) -> None:
        super().__init__(program.graph_module)
        self.method, self.outer = method, outer
        self._program, self._wanted, self._folder = program, wanted, folder
        self._values: dict[Node, Any] = dict.fromkeys(node for nodes in wanted for node in nodes)

    def read(self, number: int) -> Iterator[Sample]:
        for index, label in enumerate(self._labels):
            yield Sample(label, torch.load(self._folder / f"{number}-{index}"))

    def run_node(self, n: Node) -> Any:
        if n.target is torch_compat.ASSERT_SCALAR:  # The saved program has none, and takes sizes that these refuse.
            return None
        result = super().run_node(n)
        if n in self._values:
            self._values[n] = result.clone(memory_format=torch.contiguous_format)
        return result

    @functools.cached_property
    def _labels(self) -> list[str]:
        labels, signature = list[str](), self._program.graph_signature
        stored = {**self._program.state_dict, **self._program.constants}
        stored |= {name: stored[name].clone() for name in signature.buffers_to_mutate.values()}
        for index, sample in enumerate(() if self.method.is_body else self.outer.for_passes(self.method)):
            inputs = (tensor.clone() for tensor in sample.tensors)
            stored |= {name: value.clone() for name, value in sample.state.items()}
            given = [stored[spec.target] if spec.target else next(inputs) for spec in signature.input_specs]
            with torch.no_grad():
                results = self.run(*given, enable_io_processing=False)
            written = zip(signature.output_specs, results, strict=True)
            stored |= {spec.target: value for spec, value in written if spec.target in stored}
            for number, nodes in enumerate(self._wanted):
                torch.save([self._values[node] for node in nodes], self._folder / f"{number}-{index}")
            labels.append(sample.label)
        return labels


class StretchSelection(Selection):
    """The samples of one stretch. They have passed the first recipe's rounding, as they will in the program."""

    def __init__(self, inputs: StretchInputs, number: int) -> None:
        super().__init__(inputs.outer.request, inputs.outer.context)
        self._inputs, self._number = inputs, number

    def for_calibration(self, method: Method, held_out: list[Any]) -> tuple[str, Iterable[Sample]]:
        name, _ = self._inputs.outer.for_calibration(self._inputs.method, [])
        return name, self.for_passes(method)

    def for_passes(self, method: Method) -> Iterator[Sample]:
        return self._inputs.read(self._number)

    def verifies_on_what_passes_see(self, method: Method) -> bool:
        return self._inputs.outer.verifies_on_what_passes_see(self._inputs.method)
