"""What ENN takes, read from the installed ExecuTorch's source: without the SDK, it cannot be imported."""

from __future__ import annotations

import ast
import functools
from dataclasses import dataclass

import etx
from etx_plugin_samsung.enn.native import executorch_folder


@dataclass(frozen=True)
class Support:
    """Operators by names such as ``aten.add.Tensor``."""

    builders: frozenset[str]
    rewritten: frozenset[str]
    kept_whole: tuple[str, ...]

    def takes(self, name: str) -> bool:
        return name in self.builders or name in self.rewritten


@functools.cache
def read() -> Support:
    folder = executorch_folder()
    # A builder counts only if the package imports it.
    imports = ast.walk(ast.parse((folder / "builders" / "__init__.py").read_text(encoding="utf-8")))
    builders: frozenset[str] = frozenset()
    for name in (node.name for node in imports if isinstance(node, ast.alias) and node.name.startswith("op_")):
        source = (folder / "builders" / f"{name}.py").read_text(encoding="utf-8")
        builders |= frozenset(_assigned(source, "target"))
    partitioner = (folder / "partition" / "enn_partitioner.py").read_text(encoding="utf-8")
    rewritten, kept = _assigned(partitioner, "SUPPORTED_OPS"), _assigned(partitioner, "ops_not_to_decompose")
    if not (builders and rewritten and kept):
        raise etx.ExportError(
            "The operators that ENN takes could not be read from this ExecuTorch.",
            "Export with --skip-pass samsung/forecast.",
        )
    return Support(builders, frozenset(rewritten), tuple(kept))


def _assigned(source: str, variable: str) -> list[str]:
    """The operators in every assignment to ``variable``, whether written as strings or as attributes."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == variable:
            for item in node.value.elts if isinstance(node.value, ast.List | ast.Tuple) else [node.value]:
                text = str(item.value) if isinstance(item, ast.Constant) else ast.unparse(item)
                names.append(text.removeprefix("exir_ops.edge.").removeprefix("torch.ops."))
    return names
