"""Make programs right with XNNPACK's weight cache, which Android's and iOS's runtimes have on and the wheel's has off.

XNNPACK packs a layer's weight together with its scales, its bias and its shape. The cache, which all of an app's
methods and programs share, knows a packed weight only by the names of the weight and the bias, and ExecuTorch names
a constant after its bytes. So two layers with the same integers and other scales would get one packed copy.

Here a weight is named after its use too. Inside one partition the runtime finds a name by the address of the data, and
equal data is stored once, so there a second use needs data of its own: a bias if that is enough, else the weight.
"""

from __future__ import annotations

import copy
import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema

import etx

_NO_VALUE = 2**32 - 1
_TYPES = schema.XNNDatatype
# With these inputs a layer's bias is part of the cache's key. Each has the type that its bias then has, by weight.
_BIAS_TYPES = {
    (_TYPES.xnn_datatype_fp32, _TYPES.xnn_datatype_fp32): _TYPES.xnn_datatype_fp32,
    (_TYPES.xnn_datatype_qint8, _TYPES.xnn_datatype_qint8): _TYPES.xnn_datatype_qint32,
    (_TYPES.xnn_datatype_qint8, _TYPES.xnn_datatype_qcint8): _TYPES.xnn_datatype_qcint32,
}


def partitions(context: etx.Context) -> list[schema.XNNGraph]:
    """Those of this export, as they were saved."""
    return context.state.setdefault("xnnpack/partitions", [])


@dataclasses.dataclass
class _Use:
    """A layer that packs a constant. ``field`` is where its node names that."""

    graph: schema.XNNGraph
    item: schema.XNode
    field: str

    def value(self, field: str) -> Any:
        identifier = getattr(self.item.xnode_union, field, _NO_VALUE)
        return None if identifier == _NO_VALUE else self.graph.xvalues[identifier].xvalue_union

    def data(self, field: str) -> schema.ConstantDataOffset | None:
        index = _tensor(value).constant_buffer_idx if (value := self.value(field)) else 0
        return self.graph.constant_data[index] if index else None

    @property
    def weight(self) -> Any:
        return self.data(self.field)

    @property
    def bias_type(self) -> Any:
        """None unless the bias is part of the key."""
        types = tuple(_tensor(self.value(field)).datatype for field in ("input1_id", self.field))
        is_fixed = self.field == "filter_id" and (self.data("bias_id") or not self.value("bias_id"))
        return _BIAS_TYPES.get(types) if is_fixed else None  # type: ignore[arg-type]

    @property
    def key(self) -> tuple[str, ...]:
        bias = self.bias_type and self.data("bias_id")
        return (self.weight.named_key, *([bias.named_key] if bias else []))

    @property
    def packing(self) -> str:
        """A checksum of all that the packed copy may depend on, besides the weight's own bytes."""
        node, bias = self.item.xnode_union, self.data("bias_id")
        parts: list[Any] = [type(node).__name__, [item for item in vars(node).items() if not item[0].endswith("_id")]]
        parts += [_tensor(self.value(self.field)).dims, bias and bias.named_key.partition("-")[0]]
        for value in map(self.value, ("input1_id", self.field, "output_id")):
            scales = dict(vars(getattr(value, "quant_params", None) or schema.Buffer(b"")))
            if (index := scales.pop("scale_buffer_idx", -1)) > 0:
                scales["scale"] = self.graph.constant_data[index].named_key
            parts += [_tensor(value).datatype.name, scales]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _tensor(value: Any) -> schema.XNNTensorValue:
    return getattr(value, "tensor_value", value)


def _uses(graph: schema.XNNGraph) -> Iterator[_Use]:
    for item in graph.xnodes:
        is_product = isinstance(item.xnode_union, schema.XNNBatchMatrixMultiply)
        if (use := _Use(graph, item, "input2_id" if is_product else "filter_id")).weight:
            yield use


def name_by_use(graph: schema.XNNGraph, store: Any) -> None:
    """Change a partition, and the ``NamedDataStore`` that has its constants."""
    uses, packings = list(_uses(graph)), dict[tuple[str, ...], str]()
    for use in uses:
        if packings.setdefault(use.key, packing := use.packing) != packing:
            _give_own_data(use, store, packing)
    by_name = defaultdict(set)
    for use in uses:
        by_name[use.weight.named_key].add(use.packing)
    # Every constant with those bytes, since any of their names may be the one that the address leads to.
    for name, found in by_name.items():
        new = hashlib.sha256(repr([name, sorted(found)]).encode()).hexdigest()
        for entries in (store.pte_data, *store.external_data.values()):
            if name in entries:
                entries[new] = entries.pop(name)
        for data in graph.constant_data:
            data.named_key = new if data.named_key == name else data.named_key


def _give_own_data(use: _Use, store: Any, packing: str) -> None:
    """A copy with bytes after its end, which nothing reads. A layer with no bias gets one of zeros."""
    graph, field = use.graph, "bias_id" if use.bias_type else use.field
    alignment = _entry(store, use.weight.named_key).alignment
    if old := use.data(field):
        value, name = copy.deepcopy(use.value(field)), old.named_key
        content = bytes(store.buffers[_entry(store, name).buffer_index])
    else:
        value, channels = copy.deepcopy(use.value(use.field)), _tensor(use.value("output_id")).dims[-1]
        vars(_tensor(value)).update(datatype=use.bias_type, num_dims=1, dims=[channels])
        if hasattr(getattr(value, "quant_params", None), "channel_dim"):
            value.quant_params.channel_dim = 0
        content = bytes(4 * channels)
        name = hashlib.sha256(content).hexdigest()
    name = f"{name}-{packing}"
    store.add_named_data(name, content + packing.encode(), alignment)
    vars(_tensor(value)).update(id_out=len(graph.xvalues), constant_buffer_idx=len(graph.constant_data))
    graph.constant_data.append(dataclasses.replace(use.weight, size=len(content), named_key=name))
    setattr(use.item.xnode_union, field, len(graph.xvalues))
    graph.xvalues.append(schema.XValue(value))


def _entry(store: Any, name: str) -> Any:
    return next(entries[name] for entries in (store.pte_data, *store.external_data.values()) if name in entries)


def check(graphs: Sequence[schema.XNNGraph]) -> bool:
    """Fail if two uses of one packed weight differ, in any partitions or methods. False if there is none to pack."""
    packings: dict[tuple[str, ...], str] = {}
    for use in (use for graph in graphs for use in _uses(graph)):
        if packings.setdefault(use.key, use.packing) != use.packing:
            raise etx.VerificationError(
                f"Verification failed: two layers have the same weight of shape {_tensor(use.value(use.field)).dims} "
                "with other scales or settings, and would share one packed copy of it on Android and iOS.\n"
                "The cause is a lowering fault: XNNPACK's weight cache could not tell them apart.",
                "Report this to the makers of etx-plugin-xnnpack. Until then, give each layer weights of its own.",
                code="wrong-lowering",
            )
    return bool(packings)
