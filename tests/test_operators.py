"""A seeded slice of PyTorch's operator database, as ``nox -s operators`` runs it whole."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# For each backend: how many cases are drawn, and how many of those must export and be right.
SLICES = {"xnnpack": (40, 39), "tosa": (8, 7), "coreml": (8, 8), "qualcomm": (8, 7)}


@pytest.mark.parametrize("column", SLICES)
def test_a_seeded_slice_of_the_database(column, tmp_path):
    pytest.importorskip("expecttest")
    (drawn, least), results = SLICES[column], tmp_path / "results.jsonl"
    arguments = ["--columns", column, "--draw", str(drawn), "--seed", "1", "-j", "1", "--results", results]
    done = subprocess.run([sys.executable, ROOT / "benchmarks/operators", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = [json.loads(line)["outcome"] for line in results.read_text().split("\n") if line]
    assert len(outcomes) == drawn
    assert outcomes.count("right") >= least, done.stderr


def test_the_judge_finds_a_program_that_is_right_only_on_tame_values():
    pytest.importorskip("expecttest")
    code = """
import database, oracle, torch
samples = database.samples("abs", "float32", 0)
assert oracle.fault("abs", samples, lambda xs: [x.abs() for x in xs], oracle.FLOAT32) is None
assert "large" in oracle.fault("abs", samples, lambda xs: [x.abs().clamp(max=99) for x in xs], oracle.FLOAT32)
samples = [item for item in database.samples("rand_like", "float32", 0) if torch.float64 not in item.leaves[1:]][:1]
assert "distribution" in oracle.fault("rand_like", samples, lambda xs: [x * 0 + 0.5 for x in xs], oracle.FLOAT32)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "benchmarks/operators", check=True)
