"""Read what a child process has printed."""

from __future__ import annotations

import subprocess


def last_words(done: subprocess.CompletedProcess[str]) -> str:
    """Return the last line of a process's errors, or of its output if it printed no error."""
    return (done.stderr.strip() or done.stdout.strip() or "no message").splitlines()[-1]
