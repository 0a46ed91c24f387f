"""Run a trial in a process of its own, so that a crash or a hang is one more outcome."""

import contextlib
import multiprocessing
from collections.abc import Callable
from typing import Any

import psutil
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

import etx
from etx.runtime.child import Child

_FLOOR_DB = 60


def isolated(function: Callable[[], tuple[str, Any]], seconds: float) -> tuple[str, Any]:
    """Return the outcome and the details that ``function`` gives in a fork, or else what became of that fork."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function()))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(seconds) else ("hang", f"No result in {seconds} s.")
    except EOFError:
        process.join(5)
        return "crash", f"The process ended with {process.exitcode}."
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in (*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)):
                member.kill()
        process.join()


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def is_close(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Tell whether a result reaches the floor that etx has for float32."""
    got, wanted = got.double(), wanted.double()
    return got.shape == wanted.shape and bool((got - wanted).norm() <= wanted.norm() * 10 ** (-_FLOOR_DB / 20))


def export(*args: Any, **kwargs: Any) -> etx.ExportResult:
    """Call ``etx.export`` with a server for verification that is a fork of this process, and so imports nothing."""
    with Child(fork=True, keep=True):
        pass
    return etx.export(*args, **kwargs)


def plain(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[list[Any]], list[Any]]:
    """Export as ExecuTorch's tutorial does, and return the loaded program."""
    from executorch.runtime import Runtime

    program = torch.export.export(model, args, kwargs)
    buffer = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer
    loaded = Runtime.get().load_program(buffer)
    method = loaded.load_method("forward")
    return lambda inputs, _keep=loaded: method.execute(inputs)
