"""This module puts the recipes together."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from torch.export import ExportedProgram

import etx
from etx.graph import make_pass
from etx_plugin_qualcomm import _compat
from etx_plugin_qualcomm.lowering import encodings
from etx_plugin_qualcomm.lowering.partitioner import QualcommPartitioner
from etx_plugin_qualcomm.lowering.saturation import saturate
from etx_plugin_qualcomm.lowering.support import check_support
from etx_plugin_qualcomm.native import compiler
from etx_plugin_qualcomm.options import SOCS, A16W4Options, Options


def fold_early(programs: Iterable[ExportedProgram], recipe: etx.ExportRecipe) -> None:
    """Remove the activations' quantize nodes before the conversion to the Edge dialect, which is then far faster."""
    partitioners = (recipe.lowering_recipe and recipe.lowering_recipe.partitioners) or ()
    if recipe.quantization_recipe and any(isinstance(item, QualcommPartitioner) for item in partitioners):
        for program in programs:
            make_pass(encodings.fold, functional=False)(program, etx.Context())
            program.graph_module.recompile()


def create(name: str, options: Options) -> etx.ExportRecipe:
    if options.soc not in _compat.known_socs():
        remedy = 'Choose another soc, or run: pip install "executorch>=1.6,<1.7"'
        raise etx.UsageError(f"The installed ExecuTorch does not know the {options.soc}.", remedy, code="bad-option")
    soc, is_float = SOCS[options.soc], name == "fp16"
    target = compiler.Target(options.soc, is_float)
    lowering = etx.LoweringRecipe(
        partitioners=[QualcommPartitioner()],
        edge_transform_passes=[check_support],
        cpu_passes=[saturate, _compat.as_qnn_partitions],
        check_ir_validity=False,
        static_shapes=True,
        converts_in_blocks=True,
        suggests_cpu_recipe="xnnpack/fp32",
        scope=functools.partial(compiler.running, target),
    )
    if is_float:
        return etx.ExportRecipe(lowering_recipe=lowering, min_sqnr=25)

    from etx_plugin_qualcomm.quantization.quantizer import QualcommQuantizer

    block_size = options.block_size if isinstance(options, A16W4Options) else None
    quantizer = QualcommQuantizer(soc, is_int8=name == "int8", block_size=block_size)
    quantization = etx.QuantizationRecipe(quantizers=[quantizer], remedy="Use qualcomm/fp16.")
    return etx.ExportRecipe(quantization_recipe=quantization, lowering_recipe=lowering)
