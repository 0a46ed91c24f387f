"""A model that generates, on Core ML with a CPU recipe that needs samples."""

import json
from pathlib import Path


def test_the_cpu_recipe_gets_samples_up_to_the_last_position(tiny, cli):
    model = tiny("llama", num_hidden_layers=1)
    recipes = "-r", "coreml/fp16", "--cpu-recipe", "xnnpack/fp16", "--keep-on-cpu", "*mlp*"
    cli("export", model.name, "-M", f"task={model.task}", "-M", "context=24", *recipes, "-o", "a.pte")
    manifest = json.loads(Path("a.pte.json").read_text())
    assert manifest["verification"]["status"] == "passed"
    assert manifest["backends"] == ["CoreMLBackend", "XnnpackBackend"]
