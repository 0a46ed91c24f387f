"""The whole pipeline, in one function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from etx.artifact import ExportResult
from etx.job import Job
from etx.pipeline import passes, report
from etx.pipeline.capture import capture
from etx.pipeline.environment import exporting, release_memory
from etx.pipeline.load import load
from etx.pipeline.lower import lower
from etx.pipeline.method import Method
from etx.pipeline.quantize import quantize
from etx.pipeline.serialize import serialize
from etx.runtime.child import Child
from etx.verification.verify import verify


def run(job: Job, cached: Callable[[Job, list[Method]], ExportResult | None] | None = None) -> ExportResult:
    with exporting(job), Child(fork=job.is_first) if job.request.verify else contextlib.nullcontext() as child:
        methods = capture(job, load(job))
        if cached and (earlier := cached(job, methods)):
            return earlier
        for method in methods:
            passes.run_stage(job, method, "aten")
            quantize(job, method)
            release_memory(method.program)
        quantization = report.quantization(job, methods)
        lowered = lower(job, methods)
        release_memory(methods[0].program)
        program = serialize(job, lowered)
        verification = verify(job, methods, program, child)
        manifest = report.manifest(job, methods, program, quantization, verification)
    return ExportResult(program.buffer, manifest, job.debug_files)
