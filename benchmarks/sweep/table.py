"""The sweep's results as Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

COLUMNS = ["fp32", "int8", "plain"]
ACCELERATORS = ["qualcomm", "qualcomm-fp16", "coreml"]
_TITLES = {"eager": "Eager PyTorch", "fp32": "etx, fp32", "int8": "etx, int8", "plain": "Plain ExecuTorch, fp32"}
_TITLES |= {"qualcomm": "Qualcomm, quantized", "qualcomm-fp16": "Qualcomm, fp16", "coreml": "Core ML, fp16"}


@dataclass(frozen=True)
class Result:
    """``variation`` and ``classes`` say how much the model's own outputs differ between the evaluation samples."""

    architecture: str
    column: str
    outcome: str
    message: str
    seconds: float
    variation: float | None = None
    classes: int | None = None

    @property
    def key(self) -> tuple[str, str]:
        return self.architecture, self.column


def markdown(results: Sequence[Result]) -> str:
    columns = list(dict.fromkeys(result.column for result in results))
    rows: dict[str, list[Result]] = {}
    for result in results:
        rows.setdefault(result.architecture, []).append(result)
    titles = [_TITLES[column] for column in columns]
    lines = [_row("Library", "Architectures", *titles), "|---" * (len(columns) + 2) + "|"]
    for library in (*dict.fromkeys(name.partition(":")[0] for name in rows), "All"):
        own = [row for name, row in rows.items() if library in ("All", name.partition(":")[0])]
        passed = [sum(result.outcome == "passed" for result in column) for column in zip(*own, strict=True)]
        lines.append(_row(library, str(len(own)), *(f"{count} ({count / len(own):.0%})" for count in passed)))
    lines += ["", _row("Architecture", "Variation", *titles, "Cause, in etx"), "|---" * (len(columns) + 3) + "|"]
    for name, row in sorted(rows.items()):
        causes = [_cause(result) for result in row if result.outcome != "passed" and result.column != "plain"]
        lines.append(_row(name, _variation(row[0]), *(result.outcome for result in row), causes[0] if causes else ""))
    return "\n".join(lines)


def _variation(result: Result) -> str:
    if result.variation is None:
        return ""
    return f"{result.variation:.0%}" + (f", {result.classes} classes" if result.classes else "")


def _cause(result: Result) -> str:
    """Without the folders of this machine."""
    return re.sub(r"[^\s(]*site-packages/", "", result.message.partition("\n")[0]).replace("|", "\\|")


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
