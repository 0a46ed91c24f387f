"""A worker's side: one job on each line, and one reply."""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
import warnings


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Backends print.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(200_000)  # The imports make millions of objects, and no garbage.
    warnings.simplefilter("ignore")
    from etx_plugin_devkit.conformance import checks

    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            reply = {"result": getattr(checks, name)(*arguments)}
        except Exception as error:  # noqa: BLE001 (the process boundary)
            reply = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"}
        print(json.dumps(reply), file=replies)
