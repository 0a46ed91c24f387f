"""A model whose cached form is wrong by less than quantization loses is refused under every recipe."""

import pytest

import etx
from etx_plugin_hub.models.huggingface import generation
from etx_plugin_hub.models.huggingface.generation import tasks

RECIPES = ["int8-dynamic", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fp32", "int4-grouped"))]


def export(model, recipe):
    """No budget on the divergence can fail it."""
    options = {"task": model.task, "context": 32}
    return etx.export(model.name, None, f"xnnpack/{recipe}", model_options=options, max_kl=20)


@pytest.fixture(scope="module")
def hybrid(tiny):
    """Its convolution's state counts for too little to show in a short trial."""
    model = tiny("lfm2")
    model.model.model.layers[0].conv.conv.weight.data[..., :-1] *= 3e-4
    model.model.save_pretrained(model.folder)
    return model


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_temperature_that_rises_with_the_position(tiny, recipe):
    """Llama 4 takes that position from a cache which it is not given. It first counts at ``floor_scale``."""
    with pytest.raises(etx.VerificationError):
        export(tiny("llama4_text", floor_scale=16), recipe)


@pytest.mark.parametrize("recipe", RECIPES)
def test_llama_4_passes_where_its_temperature_stays_the_same(tiny, recipe):
    assert export(tiny("llama4_text", floor_scale=64), recipe).manifest["verification"]["status"] == "passed"


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_hybrid_is_refused_however_little_its_state_counts(hybrid, recipe):
    with pytest.raises(etx.UsageError, match="with conv layers.* a state of their own"):
        export(hybrid, recipe)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_dropped_state_that_no_setting_names(tiny, monkeypatch, recipe):
    model = tiny("lfm2")
    model.model.model.layers[0].conv.conv.weight.data[..., :-1] *= 0.01
    model.model.save_pretrained(model.folder)
    monkeypatch.setattr(generation, "_LAYERS_WITH_STATE", set())
    monkeypatch.setattr(tasks, "_try_out", lambda *_: None)
    with pytest.raises(etx.VerificationError):
        export(model, recipe)
