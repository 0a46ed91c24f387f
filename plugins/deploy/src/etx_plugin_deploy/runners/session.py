"""Talk to one running copy of the C++ runner, wherever it is. ``cpp/runner.cpp`` describes the messages."""

from __future__ import annotations

import contextlib
import math
import os
import re
import select
import signal
import struct
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import etx
from etx_plugin_deploy import dtypes

if TYPE_CHECKING:
    import torch

_GREETING = b"\netx runner 1\n"
_LOAD, _RUN, _TIME, _COUNT = range(4)
_FAILED, _NO_BACKEND, _NO_KERNEL = 1, 2, 3
_CHUNK, _GRACE_SECONDS = 1 << 16, 2
_MOST_BYTES_BEFORE_GREETING = 1 << 20
_LOG_LINE = re.compile(r"^[EF] [\d:.]+ executorch:(?!cpuinfo)[\w.]+:\d+\] *(.+)", re.MULTILINE)


@dataclass(frozen=True)
class Launch:
    """A launch says how to start the runner. ``title`` names it in errors, and ``upload`` is sent first of all.

    ``delegate_library(backend)`` returns the library of a backend that the runner lacks, or None if there is none.
    ``explain`` may return the error for an exit status and the log. ``kill`` ends a hung runner by its process id.
    """

    title: str
    command: Sequence[str]
    timeout: float
    delegate_library: Callable[[str], bytes | None]
    folder: Path | None = None
    variables: Mapping[str, str] | None = None
    upload: Path | None = None
    explain: Callable[[int, str], etx.EtxError | None] | None = None
    kill: Callable[[int], None] | None = None


class Session:
    """A session owns the runner's process, which ends with ``close``, with this object, or with this process."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._lock = launch, threading.Lock()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed by _stop)
        self._process = subprocess.Popen(
            launch.command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=launch.folder,
            env=launch.variables,
        )
        self.close = weakref.finalize(self, _stop, self._process, self._log, os.getpid())
        self._requests, self._replies = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        os.set_blocking(self._requests.fileno(), False)
        self._pid: int | None = None
        self._patience, self._log_start = launch.timeout, 0
        with self._turn():
            self._send(launch.upload.read_bytes() if launch.upload else b"")
            heard = bytearray()  # A login script may print first.
            while not heard.endswith(_GREETING) and len(heard) < _MOST_BYTES_BEFORE_GREETING:
                heard += self._receive(1)
            if not heard.endswith(_GREETING):
                raise EOFError
            self._pid = self._number()

    def load(self, program: bytes, methods: Sequence[str], shares_state: bool, threads: int = 0) -> float:
        """Load the methods, and return the milliseconds that it took. With 0 ``threads``, the runtime chooses."""
        with self._turn():
            self._send(_numbers(_LOAD, threads, shares_state, len(program)), program)
            self._send(_numbers(len(methods)), *map(_text, methods))
            while (status := self._number()) == _NO_BACKEND:
                self._send_delegate(self._reason())
            failure = self._failure(status, "The program could not be loaded")
            nanoseconds = 0 if failure else self._number()
        if failure:
            self.close()
            raise failure
        return nanoseconds / 1e6

    def run(self, method: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self._ask(_RUN, method, inputs, lambda: [self._tensor() for _ in range(self._number())])

    def time(self, method: str, inputs: Sequence[torch.Tensor], seconds: float) -> tuple[int, list[float]]:
        """Return the memory that loading and one call took, and the milliseconds of every call from the first on."""

        def reply() -> tuple[int, list[float]]:
            return self._number(), [self._number() / 1e6 for _ in range(self._number())]

        return self._ask(_TIME, method, inputs, reply, seconds)

    def count(self, method: str, inputs: Sequence[torch.Tensor]) -> str:
        """Call a method twice, the second time between two marks for the emulator. Return what was logged."""
        return self._ask(_COUNT, method, inputs, self._logged)

    def _ask(
        self, kind: int, method: str, inputs: Sequence[torch.Tensor], reply: Callable[[], Any], seconds: float = 0
    ) -> Any:
        parts = [_numbers(kind, int(seconds * 1e9)), _text(method), _numbers(len(inputs))]
        for tensor in inputs:
            content, code = dtypes.bytes_of(tensor), dtypes.BY_NAME[dtypes.name_of(tensor)].code
            parts += [_numbers(code, tensor.dim(), *tensor.shape, len(content)), content]
        with self._turn(seconds):
            self._send(*parts)
            if not (failure := self._failure(self._number(), "The program failed")):
                return reply()
        raise failure

    @contextlib.contextmanager
    def _turn(self, more_seconds: float = 0) -> Iterator[None]:
        """Hold the runner for one exchange. An exception in the middle of a message closes the session."""
        with self._lock:
            if not self.close.alive:
                raise etx.RunError(f"{self._launch.title} has ended.", "Reset the program, or load it again.")
            self._patience, self._log_start = self._launch.timeout + more_seconds, self._log.seek(0, os.SEEK_END)
            self._log_start *= self._pid is not None
            try:
                try:
                    yield
                except TimeoutError:
                    raise self._hung() from None
                except (EOFError, BrokenPipeError):
                    raise self._ended() from None
            except BaseException:
                self.close()
                raise

    def _send_delegate(self, backend: str) -> None:
        if (library := self._launch.delegate_library(backend)) is None:
            raise etx.UnavailableError(
                f"{self._launch.title} has no {backend}, and no installed plugin supplies it for that processor.",
                "Drop --runner, or run the program on a device whose runtime has that backend.",
                code="no-runner",
            )
        self._send(_numbers(len(library)), library)

    def _reason(self) -> str:
        return self._receive(self._number()).decode(errors="replace")

    def _failure(self, status: int, what: str) -> etx.EtxError | None:
        if not status:
            return None
        reason = self._reason()
        lines = [line.strip().rstrip(".")[:200] for line in _LOG_LINE.findall(self._logged())[:2]]
        cause = f"{what}: {reason}." + (f" The runtime says: {'; '.join(lines)}." if lines else "")
        if status == _NO_KERNEL:
            return etx.RunError(cause, "Run it on a runtime that links that kernel.", code="no-kernel")
        return etx.RunError(cause, "Check the inputs and the file, or export again with another recipe.")

    def _hung(self) -> etx.EtxError:
        if self._launch.kill and self._pid:
            self._launch.kill(self._pid)
        self._process.kill()
        return etx.RunError(
            f"{self._launch.title} gave no answer for {self._patience:g} s, and was stopped.",
            "If the program is only slow there, raise -R timeout=SECONDS.",
            code="timeout",
        )

    def _ended(self) -> etx.EtxError:
        try:
            status = self._process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            status = self._process.wait()
        log = self._logged()
        if self._launch.explain and (error := self._launch.explain(status, log)):
            return error
        number = -status if status < 0 else status - 128  # A shell reports a signal so.
        name = next((item.name for item in signal.Signals if item == number), "")
        lines = _LOG_LINE.findall(log) or log.strip().splitlines()
        words = f" Its last words: {lines[-1].strip()[:300]}" if lines else ""
        cause = f"{self._launch.title} crashed ({name or f'exit code {status}'}).{words}"
        if name in ("SIGKILL", "SIGTERM"):
            return etx.RunError(cause, "Something stopped it, perhaps for lack of memory. Try again.", code="killed")
        return etx.RunError(cause, "The program or an input is damaged, or a kernel has a fault.", code="crashed")

    def _logged(self) -> str:
        self._log.seek(self._log_start)
        return self._log.read().decode(errors="replace")

    def _wait_for(self, stream: IO[bytes], event: int) -> None:
        waiting = select.poll()
        waiting.register(stream, event)
        if not waiting.poll(self._patience * 1000):
            raise TimeoutError

    def _send(self, *parts: bytes) -> None:
        for part in (memoryview(content) for content in parts):
            while part:
                self._wait_for(self._requests, select.POLLOUT)
                part = part[self._requests.write(part[:_CHUNK]) or 0 :]

    def _receive(self, count: int) -> bytearray:
        content = bytearray()
        while len(content) < count:
            self._wait_for(self._replies, select.POLLIN)
            if not (part := self._replies.read(min(count - len(content), _CHUNK))):
                raise EOFError
            content += part
        return content

    def _number(self) -> int:
        return int.from_bytes(self._receive(8), "little")

    def _tensor(self) -> torch.Tensor:
        import torch

        dtype, rank = getattr(torch, dtypes.NAME_OF_CODE[self._number()]), self._number()
        sizes, strides = ([self._number() for _ in range(rank)] for _ in range(2))
        content = self._receive(self._number())
        if not math.prod(sizes):
            return torch.empty(sizes, dtype=dtype)
        return torch.frombuffer(content, dtype=dtype).as_strided(sizes, strides).clone()


def _numbers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}Q", *values)


def _text(text: str) -> bytes:
    return _numbers(len(text.encode())) + text.encode()


def _stop(process: Any, log: IO[bytes], owner: int) -> None:
    """End the runner by closing its input, which it notices even in the middle of a call. Kill it if it stays."""
    if os.getpid() != owner:
        return
    process.stdin.close()
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    finally:
        process.kill()
        process.wait()
        process.stdout.close()
        log.close()
