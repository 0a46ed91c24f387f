"""This module writes and reads a partition's payload, which is an ``.mlpackage`` in ExecuTorch's archive format.

An archive is the files' contents, followed by its index as JSON with the bytes in reverse order. ExecuTorch's own
writer orders the files as the disk lists them, so its bytes differ from one machine to the next.
"""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_FILE, _FOLDER = 0, 1
_METADATA, _MANIFEST = "metadata.json", "model.mlpackage/Manifest.json"
_MODEL, _WEIGHTS = "com.apple.CoreML/model.mlmodel", "com.apple.CoreML/weights"
_MODEL_FILE, _WEIGHTS_FILE = f"model.mlpackage/Data/{_MODEL}", f"model.mlpackage/Data/{_WEIGHTS}/weight.bin"
_LONGEST_INDEX = 1 << 16

Data = bytes | memoryview


@dataclass(frozen=True)
class Package:
    """``model`` is Core ML's protobuf. The runtime passes tensors in the order of ``inputs`` and ``outputs``."""

    model: Data
    weights: Data
    inputs: Sequence[str]
    outputs: Sequence[str]

    def to_bytes(self, compute_units: str) -> bytes:
        """The runtime caches compiled models by their identifier, so that is a checksum of all that can differ."""
        checksum = hashlib.sha256(json.dumps([self.inputs, self.outputs, compute_units, len(self.model)]).encode())
        checksum.update(self.model)
        checksum.update(self.weights)
        identifier = f"executorch_{uuid.UUID(bytes=checksum.digest()[:16])}"
        metadata = {"inputNames": self.inputs, "outputNames": self.outputs, "identifier": identifier}
        texts = {_MANIFEST: _manifest(), _METADATA: metadata}
        files = {_WEIGHTS_FILE: self.weights, _MODEL_FILE: self.model}
        return _archive(files | {name: json.dumps(value).encode() for name, value in texts.items()})

    @classmethod
    def from_bytes(cls, payload: bytes) -> Package | None:
        """Return None for a payload that is compiled already, or that refers to a model which methods share."""
        if payload.startswith(b"CMJR") or _MODEL_FILE not in (files := _files(payload)):
            return None
        metadata = json.loads(bytes(files[_METADATA]))
        return cls(files[_MODEL_FILE], files.get(_WEIGHTS_FILE, b""), metadata["inputNames"], metadata["outputNames"])


def _manifest() -> dict[str, Any]:
    items = {_MODEL: "CoreML Model Specification", _WEIGHTS: "CoreML Model Weights"}
    entries = {
        str(uuid.uuid5(uuid.NAMESPACE_URL, path)): {
            "author": path.partition("/")[0],
            "description": description,
            "name": path.partition("/")[2],
            "path": path,
        }
        for path, description in items.items()
    }
    return {"fileFormatVersion": "1.0.0", "itemInfoEntries": entries, "rootModelIdentifier": next(iter(entries))}


def _archive(files: Mapping[str, Data]) -> bytes:
    nodes: list[dict[str, Any]] = []
    contents: list[Data] = []

    def add(name: str, below: Mapping[str, Data]) -> int:
        """Append a node after its children, and return its index. A file has its content under the empty path."""
        children, region = {}, {"offset": 0, "size": 0}
        if "" in below:
            region = {"offset": sum(map(len, contents)), "size": len(below[""])}
            contents.append(below[""])
        else:
            for child in dict.fromkeys(path.partition("/")[0] for path in below):
                inside = {path.partition("/")[2]: x for path, x in below.items() if path.partition("/")[0] == child}
                children[child] = add(child, inside)
        nodes.append({"children": children, "dataRegion": region, "kind": _FOLDER if children else _FILE, "name": name})
        return len(nodes) - 1

    add("lowered_module", files)
    return b"".join([*contents, json.dumps({"nodes": nodes}, separators=(",", ":")).encode()[::-1]])


def _files(payload: bytes) -> dict[str, Data]:
    nodes = json.JSONDecoder().raw_decode(payload[: -_LONGEST_INDEX - 1 : -1].decode("latin-1"))[0]["nodes"]

    def below(node: Any, path: str) -> dict[str, Data]:
        if node["kind"] == _FILE:
            return {path[1:]: memoryview(payload)[node["dataRegion"]["offset"] :][: node["dataRegion"]["size"]]}
        parts = (below(nodes[index], f"{path}/{name}") for name, index in node["children"].items())
        return {name: content for part in parts for name, content in part.items()}

    return below(nodes[-1], "")
