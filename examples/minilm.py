"""Sentence embeddings with sentence-transformers/all-MiniLM-L6-v2. Needs ``pip install transformers``.

etx export examples/minilm.py:model -r xnnpack/int8-dynamic -o minilm.pte
etx export examples/minilm.py:model -r xnnpack/fp32 --dynamic input_ids:1=1..256 -o minilm.pte
"""

import torch
from transformers import AutoModel, AutoTokenizer

import etx

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry leaves at seven, so we should be at the harbour by half past six.",
    "How do I reset my password?",
    "Quantization stores each weight in fewer bits, which makes a model smaller and often faster.",
    "She planted tomatoes, beans and two rows of onions behind the shed.",
    "The central bank kept interest rates unchanged for the third month in a row.",
    "Turn off the kitchen lights.",
    "Although the film is nearly three hours long, and its first act wanders, the ending repays the wait.",
    "A cold front will bring heavy rain and strong winds to the coast on Thursday.",
]


class Embedder(torch.nn.Module):
    """The mean of the token vectors, without the padding, scaled to length 1."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME, add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        total = torch.bmm(attention_mask[:, None].to(tokens.dtype), tokens)[:, 0]
        return {"embedding": torch.nn.functional.normalize(total, dim=-1)}


def model() -> etx.Model:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    samples = [
        dict(tokenizer(text, padding="max_length", max_length=128, return_token_type_ids=False, return_tensors="pt"))
        for text in SENTENCES
    ]
    return etx.Model(Embedder().eval(), samples[0], calibration=samples, evaluation=samples)
