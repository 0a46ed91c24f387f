"""The sweep's results as Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

COLUMNS = ["fp32", "int8", "plain"]
_TITLES = {"fp32": "etx, fp32", "int8": "etx, int8", "plain": "Plain ExecuTorch, fp32"}


@dataclass(frozen=True)
class Result:
    architecture: str
    column: str
    outcome: str
    message: str
    seconds: float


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
    lines += ["", _row("Architecture", *titles, "Cause, in etx"), "|---" * (len(columns) + 2) + "|"]
    for name, row in sorted(rows.items()):
        causes = [_cause(result) for result in row if result.outcome != "passed" and result.column != "plain"]
        lines.append(_row(name, *(result.outcome for result in row), causes[0] if causes else ""))
    return "\n".join(lines)


def _cause(result: Result) -> str:
    """Without the folders of this machine."""
    return re.sub(r"[^\s(]*site-packages/", "", result.message.partition("\n")[0]).replace("|", "\\|")


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
