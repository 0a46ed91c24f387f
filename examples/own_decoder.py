"""A decoder of one's own, with a key-value cache. Its weights are random, and its tokens are bytes.

etx export examples/own_decoder.py:model -r xnnpack/fp32 -o own.pte
etx generate own.pte "Hello"
"""

import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  It defines torch.ops.llama.
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn

import etx

CONTEXT, CHUNK, HEADS, WIDTH = 64, 16, 4, 64


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.projection, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 256)
        self.register_buffer("keys", torch.zeros(1, CONTEXT, HEADS, WIDTH // HEADS))
        self.register_buffer("values", torch.zeros(1, CONTEXT, HEADS, WIDTH // HEADS))

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        start, count = position.item(), tokens.shape[1]
        torch._check(start >= 0)
        torch._check(start + count <= CONTEXT)
        x = self.tokens(tokens) + self.positions(torch.arange(count) + position)
        parts = self.projection(x).chunk(3, -1)
        query, key, value = (part.reshape(1, count, HEADS, WIDTH // HEADS).contiguous() for part in parts)
        torch.ops.llama.update_cache(key, self.keys, start)
        torch.ops.llama.update_cache(value, self.values, start)
        mixed = torch.ops.llama.custom_sdpa(query, self.keys, self.values, start, None, 0.0, True)
        return self.head((x + mixed.flatten(2))[:, -1])


def calls(tokens: torch.Tensor, *counts: int) -> list[etx.Call]:
    """One text, from position 0, in parts of these lengths."""
    parts = enumerate(tokens.split(list(counts), 1))
    return [etx.Call("forward", (part, torch.tensor([sum(counts[:number])]))) for number, part in parts]


def model() -> etx.Model:
    torch.manual_seed(0)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    text = torch.randint(256, (1, CONTEXT))
    return etx.Model(
        Decoder().eval(),
        (text[:, :4], torch.tensor([0])),
        dynamic_shapes={"tokens": {1: torch.export.Dim("tokens", min=1, max=CHUNK)}},
        logits_method="forward",
        evaluation=[calls(text[:, :12], 8, 1, 1, 1, 1)],
        probes=lambda _: [calls(text, 16, 16, 16, 15, 1)],
        constant_methods={"get_max_context_len": CONTEXT, "get_max_seq_len": CHUNK, "get_eos_ids": [0]},
        files={"tokenizer.json": tokenizer.to_str().encode()},
    )
