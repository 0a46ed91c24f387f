"""A Llama-shaped model in llama.cpp's and ONNX Runtime GenAI's 4-bit formats."""

from __future__ import annotations

import collections
import ctypes
import functools
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Q4_0 has the fastest kernels, and IQ4_NL with an importance matrix is the most accurate.
FASTEST, FITTED = "Q4_0", "IQ4_NL-imatrix"
# Products in int8, logits for the last token alone, and one table for the embedding and the output layer.
GENAI_OPTIONS = (
    "accuracy_level=4",
    "prune_lm_head=true",
    "block_size=32",
    "shared_embeddings=true",
    "op_types_to_quantize=MatMul/Gather",
)


def _importances(model: Any, texts: Sequence[Sequence[int]]) -> dict[str, Any]:
    """llama.cpp's importance matrix: the mean square of each input of each linear but the output layer."""
    import torch

    found: dict[str, Any] = collections.defaultdict(float)

    def add(name: str, _: Any, inputs: Any) -> None:
        found[name] += inputs[0][0].square().sum(0) / sum(map(len, texts))

    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(functools.partial(add, f"{name}.weight"))
    with torch.no_grad():
        for text in texts:
            model.model(torch.tensor([text]))
    return {name: values.numpy() for name, values in found.items()}


def build_gguf(model_id: str, folder: Path, calibration: Sequence[Sequence[int]]) -> None:
    """With no vocabulary, since the benchmark gives token ids. The second file is fitted to ``calibration``."""
    import gguf
    import llama_cpp
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    config, source = model.config, folder / "F32.gguf"
    writer = gguf.GGUFWriter(source, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers the two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    importances = _importances(model, calibration)
    entries = (llama_cpp.llama_model_imatrix_data * (len(importances) + 1))()  # The last is empty, and ends them.
    for entry, (name, values) in zip(entries, importances.items(), strict=False):
        entry.name, entry.size = names.get_name(name, try_suffixes=(".weight",)).encode(), len(values)
        entry.data = values.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    for file, kind in ((FASTEST, FASTEST), (FITTED, "IQ4_NL")):
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.imatrix = entries if file == FITTED else None
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(folder / f"{file}.gguf"), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not write {kind}")
    source.unlink()


def build_genai(model_id: str, folder: Path) -> None:
    from huggingface_hub import snapshot_download

    source = snapshot_download(model_id, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    places = ["-i", source, "-o", folder / "genai", "-c", folder / "cache"]
    subprocess.run(
        [*builder, *places, "--extra_options", "hf_token=false", *GENAI_OPTIONS], check=True, capture_output=True
    )
