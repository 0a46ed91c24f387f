"""Print how large the package ``etx`` is and which of its files know of a kind of model, and fail above the limits.

The core stays small by moving features into plugins. Run it from the repository's root.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path

MOST_LINES = 17_000
MOST_FILES_THAT_KNOW_A_KIND = 8
# Kinds of model and the metrics of tasks. "mAP" is matched by its case, since "map" is an ordinary word.
KINDS = re.compile(
    r"(?<![a-z])(lstm|gru|rnn|recurrent|detect(or|ion)s?|nms|suppression|istft|whisper|speech|language model"
    r"|generat(es|ing|ion)|logits_method|tokens|kl|divergence|perplexity|wer|word error|(?-i:mAP))(?![a-z])",
    re.IGNORECASE,
)


def main() -> int:
    package = Path("core/src/etx")
    texts = {path: path.read_text(encoding="utf-8") for path in sorted(package.rglob("*.py"))}
    lines = sum(text.count("\n") for text in texts.values())
    knowing = [path.relative_to(package).as_posix() for path, text in texts.items() if KINDS.search(text)]
    print(f"etx has {lines:,} lines in {len(texts)} files; the limit is {MOST_LINES:,}.")
    print(
        f"{len(knowing)} files mention a kind of model or a task's metric; the limit is {MOST_FILES_THAT_KNOW_A_KIND}."
    )
    print(*(f"  {name}" for name in knowing), sep="\n")
    return int(not texts or lines > MOST_LINES or len(knowing) > MOST_FILES_THAT_KNOW_A_KIND)


if __name__ == "__main__":
    sys.exit(main())
