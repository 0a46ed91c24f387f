"""A model whose cached form is wrong by less than quantization loses is never passed, under any recipe."""

import pytest

import etx
from etx_plugin_hub import Generator
from etx_plugin_hub.models.huggingface import generation
from etx_plugin_hub.models.huggingface.generation import methods, tasks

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


@pytest.fixture(scope="module")
def llama_4(tiny):
    """Its attention's temperature rises from the position ``floor_scale`` on, which it takes from its cache."""
    return tiny("llama4_text", floor_scale=16, attn_scale=0.5)


def test_a_temperature_that_rises_with_the_position(llama_4):
    result = export(llama_4, "fp32")
    assert result.manifest["verification"]["kl_divergence"] < 1e-6
    generator = Generator(etx.Program(result.buffer, result.manifest, result.files))
    assert generator.generate("The city", raw=True, max_tokens=24).tokens == llama_4.greedy("The city", 24)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["int8-dynamic", "int4-grouped"])
def test_that_temperature_in_a_quantized_program(llama_4, recipe):
    assert export(llama_4, recipe).manifest["verification"]["float_graph_sqnr_db"] > 90


@pytest.mark.parametrize("recipe", RECIPES)
def test_that_temperature_cannot_be_lost_unseen(tiny, monkeypatch, recipe):
    monkeypatch.setattr(methods.Decoder, "_reads_position_from_cache", lambda _: False)
    with pytest.raises(etx.VerificationError) as caught:
        export(tiny("llama4_text", floor_scale=16), recipe)
    assert caught.value.code == "wrong-capture"


@pytest.mark.parametrize("recipe", ["fp32", "int8-dynamic", "int4-grouped"])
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
    with pytest.raises(etx.VerificationError) as caught:
        export(model, recipe)
    assert caught.value.code == "wrong-capture"
