"""An export changes nothing for the other threads of the process, and leaves nothing behind."""

import contextlib
import gc
import io
import logging
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from executorch.exir.delegate import executorch_call_delegate
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  It defines torch.ops.llama.
from torch import nn
from torch._subclasses.fake_impls import op_implementations_dict
from torchao.quantization.pt2e.quantizer import Quantizer

import etx
from etx_builtins.generation import attention

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning", "ignore:The PyTorch API of nested tensors")


def export(module_of, hold):
    """Export a model, and call ``hold(stage)`` from inside tracing, quantization and lowering."""

    class Holding(Quantizer, Partitioner):
        def annotate(self, model):
            hold("quantization")
            return model

        def validate(self, model):
            pass

        def partition(self, program):
            hold("lowering")
            return PartitionResult(program, {})

    recipe = etx.ExportRecipe(
        quantization_recipe=etx.QuantizationRecipe(quantizers=[Holding()]),
        lowering_recipe=etx.LoweringRecipe(partitioners=[Holding()]),
    )
    inputs = (torch.ones(2),)
    etx.export(holding_model(module_of, hold), inputs, recipe, calibration=[inputs], verify=False)


def holding_model(module_of, hold):
    def forward(_, x):
        if torch.compiler.is_exporting():
            hold("tracing")
        return x + 1

    return module_of(forward)


def test_another_thread_computes_what_it_would_without_etx(module_of, monkeypatch):
    # The kernel that an export uses for attention gives other numbers here, so that it can be told from ExecuTorch's.
    monkeypatch.setattr(attention, "custom_sdpa", lambda query, *_: query)
    lstm, x, spectrum = nn.LSTM(4, 4), torch.randn(1, 2, 4), torch.randn(5, 3, dtype=torch.complex64)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    query, cache = torch.randn(1, 3, 2, 16), torch.randn(1, 8, 2, 16)

    @torch.no_grad()
    def compute():
        results = {
            "istft": torch.istft(spectrum, 8, window=torch.ones(8), length=4),
            "lstm": lstm(x)[0],
            # The fast path gives zeros for the padding.
            "encoder": encoder(x, src_key_padding_mask=torch.tensor([[False, True]])),
            "attention": torch.ops.llama.custom_sdpa(query, cache, cache, 2, None, 0.0, True),
        }
        flags = {"fast path": torch.backends.mha.get_fastpath_enabled(), "rnn": torch._dynamo.config.allow_rnn}
        return {name: value.tolist() for name, value in results.items()} | flags

    with ThreadPoolExecutor(1) as other:
        seen, idle, ours = {}, other.submit(compute).result(), []

        def hold(stage):
            seen[stage] = other.submit(compute).result()

        # torch.export changes some things for the whole process, so that is what tracing is compared with.
        torch.export.export(holding_model(module_of, hold), (torch.ones(2),))
        expected = {"tracing": seen.pop("tracing"), "quantization": idle, "lowering": idle}
        export(module_of, lambda stage: (hold(stage), stage == "lowering" and ours.append(compute())))
    assert seen == expected
    assert ours[0]["attention"] == query.tolist()


def test_another_thread_logs_warns_and_prints_and_the_export_does_not(module_of, capsys, monkeypatch):
    handled, unhandled = logging.getLogger("etx_test.handled"), logging.getLogger("etx_test.unhandled")
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(handled, "handlers", [logging.StreamHandler(log := io.StringIO())])

    def speak(text):
        handled.warning(text)
        unhandled.warning(text)  # This reaches standard error only while the root logger has no handler.
        warnings.warn(text, stacklevel=1)

    def hold(stage):
        logging.basicConfig()
        speak("ours")
        other.submit(speak, stage).result()
        other.submit(print, stage).result()

    with ThreadPoolExecutor(1) as other, warnings.catch_warnings(record=True, action="always") as caught:
        export(module_of, hold)
    warned = [str(item.message) for item in caught if item.category is UserWarning]
    for heard in (log.getvalue().split(), warned, *map(str.split, capsys.readouterr())):
        assert heard == ["tracing", "quantization", "lowering"]
    assert logging.root.handlers == []


def functions_of_the_libraries():
    """Return every callable in the libraries' modules and classes, and in the tables that etx patches."""
    libraries = ("torch", "torchao", "executorch", "logging", "warnings")
    spaces = {name: vars(item) for name, item in list(sys.modules.items()) if name.partition(".")[0] in libraries}
    for name, space in list(spaces.items()):
        spaces |= {f"{name}.{key}": vars(value) for key, value in list(space.items()) if issubclass(type(value), type)}
    spaces |= {
        "fake rules": op_implementations_dict,
        "delegate": executorch_call_delegate.python_key_table,
        "lstm": torch.ops.aten.lstm.input.py_kernels,
    }
    return {(name, key): value for name, space in spaces.items() for key, value in space.items() if callable(value)}


def settings():
    kernels = torch._C._dispatch_dump("llama::custom_sdpa")
    return dict(os.environ), list(warnings.filters), logging.root.manager.disable, gc.get_threshold(), kernels


@pytest.mark.parametrize("failing", [None, "tracing", "quantization", "lowering"])
def test_everything_is_put_back(module_of, failing):
    def hold(stage):
        if stage == failing:
            raise RuntimeError(stage)

    export(module_of, lambda _: None)  # The libraries patch each other as they are first imported.
    before, set_before = functions_of_the_libraries(), settings()
    with pytest.raises(etx.ExportError, match=failing) if failing else contextlib.nullcontext():
        export(module_of, hold)
    after = functions_of_the_libraries()
    assert [key for key, value in before.items() if after.get(key) is not value] == []
    assert settings() == set_before
    ours = str(Path(etx.__file__).parent)
    functions = {key: value for key, value in after.items() if type(value) is type(hold)}
    assert [key for key, function in functions.items() if function.__code__.co_filename.startswith(ours)] == []
