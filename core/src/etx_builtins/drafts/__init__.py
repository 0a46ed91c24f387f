"""Does the work of ``etx.Draft``: it simulates an export's quantized graph, and can go on to finish the export."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import etx

if TYPE_CHECKING:
    from etx.job.request import Request

ETX_API = 1


@etx.hookimpl(trylast=True)
def create_study(request: Request, progress: Callable[[str], None], original: Any) -> Any:
    from etx_builtins.drafts.lazy import LazyStudy

    return LazyStudy(request, progress, original)
