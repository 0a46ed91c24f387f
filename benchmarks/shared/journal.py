"""A file of results, from which a long run resumes."""

import contextlib
import dataclasses
import json
import sys
import threading
from pathlib import Path
from typing import Any


class Journal:
    """Each result is a dataclass of the type ``kind``, with a ``key`` and an ``outcome``. A later one replaces it."""

    def __init__(self, path: Path, kind: type) -> None:
        self._path, self._lock = path, threading.Lock()
        self.results: dict[tuple[str, ...], Any] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        for line in path.read_text().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError, TypeError):  # The last line of a killed run, or other fields.
                result = kind(**json.loads(line))
                self.results[result.key] = result

    def add(self, result: Any) -> None:
        with self._lock, self._path.open("a") as file:
            file.write("\n" + json.dumps(dataclasses.asdict(result)))
            self.results[result.key] = result
        print(f"{', '.join(result.key)}: {result.outcome}", file=sys.stderr)
