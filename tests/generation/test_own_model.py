"""The example that the docs show."""

import runpy
from pathlib import Path

import torch
from tokenizers import Tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_decoder.py"


def test_it_is_verified_and_generates(cli):
    manifest = cli("export", f"{EXAMPLE}:model", "-r", "xnnpack/fp32", "-o", "own.pte", "--json").json
    assert manifest["verification"]["kl_divergence"] < 1e-6
    module = runpy.run_path(str(EXAMPLE))["model"]().module
    tokens = Tokenizer.from_file("own.pte.files/tokenizer.json").encode("Hello").ids
    for _ in range(8):
        with torch.no_grad():
            tokens.append(int(module(torch.tensor([tokens]), torch.tensor([0])).argmax()))
    assert cli("generate", "own.pte", "Hello", "--max-tokens", "8", "--json").json["tokens"] == tokens[5:]
