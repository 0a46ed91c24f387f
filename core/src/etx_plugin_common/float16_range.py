"""``common/float16-range``: rescale what would overflow or vanish in float16, without changing the model's results.

The graph stays in float32. A backend's own pass then asks ``survey_float16`` what must still be kept out of float16.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from etx.graph import Editor, PassResult, is_float, make_pass, survey_float16
from etx_plugin_common.float16 import divisors, masks, norms, regions

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    import etx


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    first = make_pass(masks.shrink, *norms.RULES)(program, context)
    if context.will_train or context.came_quantized:
        return first

    def by_range(editor: Editor) -> None:
        survey = survey_float16(first.program, context, filter(is_float, editor.graph.nodes))
        regions.rescale(survey, editor)
        divisors.raise_floors(survey, editor)

    second = make_pass(by_range, functional=False)(first.program, context)
    return PassResult(second.program, first.changed or second.changed, [*first.declined, *second.declined])
