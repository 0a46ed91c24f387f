"""One export's dealings with the cache."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from etx.errors import EtxError, boundary
from etx.job.plan import Plan
from etx.job.request import Request
from etx.program.artifact import ExportResult
from etx.spec.context import Context
from etx_builtins.cache import keys, store, watch

if TYPE_CHECKING:
    from etx.job.method import Method

# The key of the session in the state of an export's context.
STATE = "cache"


class CacheSession(contextlib.ExitStack):
    """A model that is data is looked up before any work, and one that is code once it has been captured.

    Whatever keeps a key from being made only turns the cache off: the export itself says if it is an error.
    """

    def __init__(self, request: Request, progress: Callable[[str], None], always_watch: bool = False) -> None:
        super().__init__()
        self.is_hit = False
        self._request, self._progress, self._always_watch = request, progress, always_watch
        self._watch = watch.Watch()
        self._read_earlier: dict[str, str] = {}
        self._warned_earlier: list[str] = []
        self._settings = self._inputs = ""
        if request.use_cache and not (request.debug or request.train or request.runner) and store.limit():
            with contextlib.suppress(EtxError), boundary("No key"):
                self._settings = keys.of_settings(request)

    def export(self, context: Context, proceed: Callable[[], ExportResult]) -> ExportResult:
        """Return the cached result, or else that of ``proceed``, which is then stored."""
        context.state[STATE] = self
        with self:
            result = self._before_loading() or proceed()
            if self.is_hit:
                context.warnings[:] = self._warned_earlier  # The manifest has them without the names of files.
            else:
                self._keep(result, context.warnings)
        return dataclasses.replace(result, is_cached=self.is_hit)

    def _before_loading(self) -> ExportResult | None:
        if self._settings and keys.is_plain(self._request.model):
            self._inputs = keys.of_plain_inputs(self._request)
            if found := self._find():
                return found
        if self._settings or self._always_watch:
            self._watch = self.enter_context(watch.watching())
        return None

    def after_capture(self, plan: Plan, methods: Sequence[Method]) -> ExportResult | None:
        from etx_builtins.cache import captured, verdict

        if plan.debug:
            self._settings = ""
        if not self._settings or self._inputs:
            return None
        self._progress("Looking in the cache")
        with contextlib.suppress(EtxError), boundary("No key"):
            self._inputs = captured.key_of(plan.request, plan.context, methods) or ""
        found = self._find() if self._inputs else None
        self.is_hit = found is not None and verdict.holds(found.manifest, plan, methods, self._progress)
        if not self.is_hit:
            self._read_earlier = {}
        return found if self.is_hit else None

    def _keep(self, result: ExportResult, warnings: list[str]) -> None:
        """Store the result if it would be the same next time. If the cache cannot be written, add a warning."""
        verification = result.manifest["verification"]
        # A device's timings, or the lack of a runner, are facts of this moment.
        is_lasting = "figures" not in verification and (verification["status"] == "passed") == self._request.verify
        if not (self._settings and self._inputs and is_lasting):
            return
        entry = store.Entry(result, self.files_read(), list(warnings))
        if keys.is_plain(self._request.model) and keys.of_plain_inputs(self._request) != self._inputs:
            return
        try:
            with boundary("The cache cannot be written"):
                store.put(keys.digest(self._settings, self._inputs), entry)
        except EtxError as error:
            warnings.append(f"The export was not cached. {error.cause} Set ETX_CACHE_DIR, or use --no-cache.")

    def files_read(self) -> dict[str, str]:
        """Without those whose content is in the key, wherever they are."""
        given = (self._request.model, self._request.calibration, self._request.evaluation)
        in_key = tuple(os.path.join(os.path.abspath(path), "") for path in given if path)
        read = {path: value for path, value in self._watch.files().items() if not f"{path}{os.sep}".startswith(in_key)}
        return self._read_earlier | read

    def _find(self) -> ExportResult | None:
        key = keys.digest(self._settings, self._inputs)
        if not (found := self._valid(key)):
            self.enter_context(store.locked(key, lambda: self._progress("Waiting for the same export elsewhere")))
            found = self._valid(key)
        self.is_hit = found is not None
        return found

    def _valid(self, key: str) -> ExportResult | None:
        entry = store.get(key)
        if entry is None or any(keys.of_file(path) != checksum for path, checksum in entry.read.items()):
            return None
        self._read_earlier, self._warned_earlier = entry.read, entry.warnings
        return entry.result
