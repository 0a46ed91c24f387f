"""Start an export inside its plugins' wrappers. Importing this module imports no torch."""

from __future__ import annotations

from collections.abc import Callable

from etx.job.plan import active_plugins, check_request, make_plan
from etx.job.request import Request
from etx.program.artifact import ExportResult
from etx.spec.context import Context


def start(
    request: Request, context: Context, progress: Callable[[str], None], debug_files: dict[str, bytes] | None = None
) -> ExportResult:
    """Run the export. ``context`` and ``debug_files`` are filled as it goes, so the caller has them after a failure."""

    def plan_and_run() -> ExportResult:
        progress("Loading the recipe")
        plan = make_plan(request, context)
        from etx.pipeline.run import run  # After planning, which checks that torch and ExecuTorch go together.

        return run(plan, progress, debug_files)

    check_request(request)
    return active_plugins(request).wrap(
        "wrap_export", plan_and_run, request=request, context=context, progress=progress
    )
