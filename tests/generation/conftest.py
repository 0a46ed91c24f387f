"""Tiny random models in folders, and what transformers generates with them."""

import pytest
import tokenizers
import torch
import transformers as hf

from etx_plugin_hub.model import BUILTIN

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TOKENS = {"vocab_size": 320, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Large weights and an output layer of its own keep a random model from repeating one token.
DECODER = TOKENS | {
    **{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 96},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **{"initializer_range": 0.15, "tie_word_embeddings": False},
}
WINDOW = {"sliding_window": 8}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {
    **{"num_key_value_heads": 4, "head_dim": 8, "kv_lora_rank": 16, "q_lora_rank": 16},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12},
}
PAIR = TOKENS | {
    **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in (("layers", 2), ("ffn_dim", 64))},
    **{"encoder_attention_heads": 4, "decoder_attention_heads": 4, "d_model": 64, "decoder_start_token_id": 1},
    **{"init_std": 0.3, "tie_word_embeddings": False},
}
SETTINGS = {
    "mistral": DECODER | WINDOW,
    "phi3": DECODER | WINDOW,
    "gemma2": DECODER | ALTERNATING | {"query_pre_attn_scalar": 5, "attn_logit_softcapping": 2.0},
    "gemma3_text": DECODER | ALTERNATING | {"query_pre_attn_scalar": 5},
    "cohere2": DECODER | ALTERNATING,
    "mixtral": DECODER | EXPERTS,
    "gpt_oss": DECODER | ALTERNATING | EXPERTS,
    "deepseek_v3": DECODER | LATENT,
    "gpt2": TOKENS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 96, "initializer_range": 0.3},
    "opt": DECODER | {"ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.3},
    "mamba": TOKENS | {"hidden_size": 16, "num_hidden_layers": 1},
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "llama4_text": DECODER | {"moe_layers": [], "intermediate_size_mlp": 64, "no_rope_layers": [1, 0]},
    "bloom": TOKENS | {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "t5": TOKENS
    | {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "bart": PAIR | {"max_position_embeddings": 96, "init_std": 0.1},
    "m2m_100": PAIR | {"max_position_embeddings": 96},
    "whisper": PAIR | {"max_source_positions": 50, "max_target_positions": 48, "begin_suppress_tokens": [2, 7]},
}


def tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>"]
    trained.train([str(BUILTIN / "passages.txt")], TOKENS["vocab_size"], special_tokens=special, show_progress=False)
    names = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **names)


class Tiny:
    """``name`` is the MODEL of an export. Its end token is suppressed, so that no text is cut short."""

    def __init__(self, folder, kind, **settings):
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(kind, **SETTINGS.get(kind, DECODER) | settings)
        self.task, loader = "text-generation", hf.AutoModelForCausalLM
        if config.is_encoder_decoder:
            self.task, loader = "text2text-generation", hf.AutoModelForSeq2SeqLM
        if kind == "whisper":
            self.task, loader = "speech-to-text", hf.AutoModelForSpeechSeq2Seq
            self.extractor = hf.WhisperFeatureExtractor(chunk_length=1)
            self.extractor.save_pretrained(folder)
        self.model, self.tokenizer = loader.from_config(config, attn_implementation="eager").eval(), tokenizer()
        if kind == "t5":  # Its output layer is always tied, and its own token would outweigh the layers.
            self.model.shared.weight.data *= 0.05
        self.model.generation_config.suppress_tokens = [TOKENS["eos_token_id"]]
        self.model.generation_config.forced_eos_token_id = None
        self.folder, self.name = folder, f"hf:{folder}"
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def greedy(self, inputs, count=32):
        """Of a text, a list of tokens, or features."""
        inputs = self.tokenizer(inputs)["input_ids"] if isinstance(inputs, str) else inputs
        inputs = torch.tensor([inputs]) if isinstance(inputs, list) else inputs
        settings = {"max_new_tokens": count, "do_sample": False, "attention_mask": torch.ones_like(inputs)}
        return hf.GenerationMixin.generate(self.model, inputs, **settings)[0, -count:].tolist()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return lambda kind, **settings: Tiny(tmp_path_factory.mktemp("model"), kind, **settings)
