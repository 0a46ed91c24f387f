"""The results as Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass

RIGHT, WRONG, NO_SAMPLE = "right", "wrong", "no-sample"
TITLES = {"xnnpack": "etx", "plain": "Plain ExecuTorch", "tosa": "TOSA", "qualcomm": "Qualcomm", "coreml": "Core ML"}
# No result of etx may be one of these. Any other outcome but the first two above is a refusal, by its error's code.
FAULTS = (WRONG, "crash", "hang", "unexpected")


@dataclass(frozen=True)
class Result:
    operator: str
    dtype: str
    column: str
    outcome: str
    message: str

    @property
    def key(self) -> tuple[str, str, str]:
        return self.operator, self.dtype, self.column


def totals(results: Sequence[Result]) -> str:
    lines = ["| | Cases | Right | Refused | Passed and wrong | Crashed or hung |", "|---" * 6 + "|"]
    for column in dict.fromkeys(result.column for result in results):
        found = [result.outcome for result in results if result.column == column and result.outcome != NO_SAMPLE]
        right, wrong, crashed = found.count(RIGHT), found.count(WRONG), sum(map(found.count, FAULTS[1:]))
        cells = [len(found), f"{right} ({right / max(len(found), 1):.1%})", len(found) - right - wrong - crashed]
        lines.append(f"| {' | '.join(map(str, [TITLES[column], *cells, wrong, crashed]))} |")
    return "\n".join(lines)


def operators(results: Sequence[Result]) -> str:
    """Return a row for each operator. A cell says ``right`` if every type is, or names those that are not."""
    rows: dict[str, dict[str, list[Result]]] = {}
    for result in results:
        if result.outcome != NO_SAMPLE:
            rows.setdefault(result.operator, {}).setdefault(result.column, []).append(result)
    columns = list(dict.fromkeys(result.column for result in results))
    lines = [f"| Operator | Types | {' | '.join(map(TITLES.get, columns))} |", "|---" * (len(columns) + 2) + "|"]
    for name, row in sorted(rows.items(), key=lambda item: _shown(item[0]).lower()):
        types = "".join(result.dtype[0] for result in next(iter(row.values())))
        lines.append(f"| `{_shown(name)}` | {types} | {' | '.join(_cell(row.get(column, [])) for column in columns)} |")
    return "\n".join(lines)


def _shown(name: str) -> str:
    return name.replace("nn.functional.", "F.")


def _cell(results: Sequence[Result]) -> str:
    types: dict[str, str] = {}
    for result in results:
        word = result.outcome if result.outcome in (RIGHT, *FAULTS) else "refused"
        types[word] = types.get(word, "") + result.dtype[0]
    if len(types) == 1:
        return next(iter(types))
    return ", ".join(f"{word} ({letters})" for word, letters in types.items() if word != RIGHT)
