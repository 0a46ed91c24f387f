"""ExecuTorch's own flows for Qualcomm: its recipe for float16, and ``QnnQuantizer`` with its default observers."""

import contextlib
import importlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from etx_plugin_qualcomm import sdk

_SOC = "SM8650"
_TYPES = {"qualcomm/int8": "use_8a8w", "qualcomm/a16w8": "use_16a8w"}


@contextlib.contextmanager
def _with_an_sdk() -> Iterator[None]:
    """Give ExecuTorch the same libraries as etx has. Without ``QNN_SDK_ROOT`` it would download others."""
    importlib.import_module("torch._dynamo")  # Importing it after the libraries would crash.

    libraries = sdk.find()
    with tempfile.TemporaryDirectory() as root:
        (Path(root) / "lib").mkdir()
        (Path(root) / "lib" / "x86_64-linux-clang").symlink_to(libraries.folder)
        os.environ[sdk.ROOT] = root
        libraries.load()
        yield
        del os.environ[sdk.ROOT]


def export(tool: str, recipe: str, module: Any, calibration: Sequence[tuple[torch.Tensor, ...]]) -> tuple[bytes, Any]:
    with _with_an_sdk():
        return _by_recipe(module, calibration[0]) if tool == "recipe" else _by_quantizer(recipe, module, calibration)


def _by_recipe(module: Any, example: tuple[torch.Tensor, ...]) -> tuple[bytes, Any]:
    from executorch.backends.qualcomm.recipes import QNNRecipeType
    from executorch.export import ExportRecipe, export

    session = export(module, [example], ExportRecipe.get_recipe(QNNRecipeType.FP16, soc_model=_SOC))
    return session.get_pte_buffer(), session.get_executorch_program_manager().exported_program()


def _by_quantizer(recipe: str, module: Any, calibration: Sequence[tuple[torch.Tensor, ...]]) -> tuple[bytes, Any]:
    """Follow ExecuTorch's example scripts, whose ``make_quantizer`` scales convolutions by channel."""
    from executorch.backends.qualcomm.export_utils import make_quantizer
    from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype
    from executorch.backends.qualcomm.utils import utils
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = make_quantizer(quant_dtype=QuantDtype[_TYPES[recipe]], soc_model=_SOC)
    observed = prepare_pt2e(torch.export.export(module, calibration[0]).module(), quantizer)
    with torch.no_grad():
        for sample in calibration:
            observed(*sample)
    specs = utils.generate_qnn_executorch_compiler_spec(
        utils.get_soc_to_chipset_map()[_SOC], utils.generate_htp_compiler_spec(use_fp16=False)
    )
    program = utils.to_edge_transform_and_lower_to_qnn(convert_pt2e(observed), calibration[0], specs).to_executorch()
    return program.buffer, program.exported_program()
