"""A Llama-shaped model in llama.cpp's and ONNX Runtime GenAI's 4-bit formats."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from pathlib import Path

GGUF_TYPES = ("Q4_0", "IQ4_NL")
# Products in int8, logits for the last token alone, and one table for the embedding and the output layer.
GENAI_OPTIONS = (
    "accuracy_level=4",
    "prune_lm_head=true",
    "block_size=32",
    "shared_embeddings=true",
    "op_types_to_quantize=MatMul/Gather",
)


def build_gguf(model_id: str, folder: Path) -> None:
    """With no vocabulary, since the benchmark gives token ids."""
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
    for kind in GGUF_TYPES:
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(folder / f"{kind}.gguf"), ctypes.byref(settings)):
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
