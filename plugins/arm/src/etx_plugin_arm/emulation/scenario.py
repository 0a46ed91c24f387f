"""Run one VGF file with Arm's scenario runner, for an ExecuTorch whose runtime has no VGF backend."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scenario_runner
import torch
import vgfpy

import etx

_DAMAGED = "If the file is damaged, copy it again. Otherwise export again."


class _Slot(NamedTuple):
    """A slot is an input or an output of a VGF file. An input's ``binding`` is its number among the arguments."""

    binding: int
    shape: list[int]
    format: int


class Partition:
    """A partition is one loaded VGF file. It takes its arguments as ExecuTorch's VGF backend does."""

    def __init__(self, payload: bytes) -> None:
        self._input_count, inputs, outputs = _read_interface(payload)
        builder, source = scenario_runner.ScenarioBuilder(), scenario_runner.VgfInfo()
        slots = [*inputs, *outputs]
        tensors = [builder.add_tensor(slot.shape, scenario_runner.Format(slot.format)) for slot in slots]
        with tempfile.TemporaryDirectory(prefix="etx-vgf-") as folder:
            (path := Path(folder) / "partition.vgf").write_bytes(payload)
            source.load_source(str(path))
            dispatch = scenario_runner.DispatchVgfData(builder.add_vgf(source))
            dispatch.bindings = [
                scenario_runner.TypedBinding(0, slot.binding, tensor, scenario_runner.DescriptorType.TensorArm)
                for slot, tensor in zip(slots, tensors, strict=True)
            ]
            builder.add_dispatch_vgf(dispatch)
            self._scenario = builder.build()
        self._inputs, self._outputs = list(zip(inputs, tensors, strict=False)), tensors[len(inputs) :]

    def __call__(self, arguments: list[torch.Tensor]) -> Sequence[bytes]:
        if len(arguments) != (count := self._input_count + len(self._outputs)):
            raise etx.RunError(
                f"A partition has {count} inputs and outputs, and is called with {len(arguments)}.",
                "Remove the input that the model uses only for its shape.",
            )
        for slot, tensor in self._inputs:
            self._scenario.upload(tensor, np.ascontiguousarray(arguments[slot.binding].numpy()).reshape(slot.shape))
        self._scenario.run()
        return [self._scenario.download(tensor).tobytes() for tensor in self._outputs]


def _read_interface(payload: bytes) -> tuple[int, list[_Slot], list[_Slot]]:
    """Return the number of inputs, the slots of those that the converter has not removed, and the outputs' slots."""
    header = vgfpy.CreateHeaderDecoder(payload, vgfpy.HeaderSize(), len(payload))
    if not (header and header.IsValid() and header.CheckVersion()):
        raise etx.RunError("A partition is not a VGF file of a version that Arm's library reads.", _DAMAGED)

    def decode(create: Any, offset: int, size: int) -> Any:
        if not (decoder := create(memoryview(payload)[offset : offset + size], size)):
            raise etx.RunError("A table of a VGF file cannot be read.", _DAMAGED)
        return decoder

    sequence = decode(
        vgfpy.CreateModelSequenceTableDecoder, header.GetModelSequenceTableOffset(), header.GetModelSequenceTableSize()
    )
    resources = decode(
        vgfpy.CreateModelResourceTableDecoder, header.GetModelResourceTableOffset(), header.GetModelResourceTableSize()
    )

    def slot(handle: Any, index: int) -> _Slot:
        resource = sequence.getBindingSlotMrtIndex(handle, index)
        if resources.getDescriptorType(resource) != int(scenario_runner.DescriptorType.TensorArm):
            raise etx.UnavailableError(
                "A partition takes an image or a buffer, and only tensors can be emulated with this ExecuTorch.",
                "Use ExecuTorch 1.6.0 or later, or run the program on the device.",
                code="no-runner",
            )
        shape = list(resources.getTensorShape(resource) or ())
        return _Slot(sequence.getBindingSlotBinding(handle, index), shape, resources.getVkFormat(resource))

    handles = sequence.getModelSequenceInputBindingSlotsHandle(), sequence.getModelSequenceOutputBindingSlotsHandle()
    inputs, outputs = ([slot(handle, index) for index in range(sequence.getBindingsSize(handle))] for handle in handles)
    return sequence.getNamesSize(sequence.getModelSequenceInputNamesHandle()), inputs, outputs
