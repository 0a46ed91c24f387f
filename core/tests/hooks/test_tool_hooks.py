"""The hooks behind ``etx.known_answers``, ``etx.Draft`` and the cache's key, implemented by a plugin from outside."""

import pytest
import torch

import etx


def test_the_owner_of_a_recipe_gives_the_known_answers(acme, tmp_path):
    acme("""
        @hook
        def get_known_answers(manifest, inputs):
            return None if inputs is None else [etx.Call("forward", (), manifest["recipe"])]
    """)
    path = etx.export(torch.nn.ReLU(), (torch.randn(4),), "acme/fp32", verify=False).save(tmp_path / "a.pte")
    assert [call.expected for call in etx.known_answers(path, "golden.bin")] == ["acme/fp32"]
    call = etx.known_answers(path)[0]
    assert torch.equal(call.expected[0], call.inputs[0].relu())


def test_a_plugin_changes_what_a_draft_measures(acme):
    acme("""
        class OnOurSimulator:
            def __init__(self, usual):
                self._usual = usual

            def __getattr__(self, name):
                return getattr(self._usual, name)

            def accuracy(self, in_float, samples):
                return self._usual.accuracy(in_float, samples) | {"acme_cycles": 12}

        @hook
        def create_study(proceed):
            return OnOurSimulator(proceed())
    """)
    arguments = ["demo:digits", "-r", "acme/fp32", "--max-samples", "2"]
    draft = etx.Draft(arguments)
    for found in (draft.accuracy(), draft.variant(arguments).accuracy()):
        assert (found["acme_cycles"], found["top1_agreement"]) == (12, 1)


LISTS = """
@hook
def get_environment_variables():
    return ["SDK_ROOT"]
"""


@pytest.mark.parametrize(("source", "others_count"), [(LISTS, False), ("", True)])
def test_the_cache_key_has_the_listed_variables_or_else_all(acme, monkeypatch, source, others_count):
    acme(source)
    draft = etx.Draft(["demo:digits", "-r", "acme/fp32"])

    def changes(name):
        before = draft.fingerprint
        monkeypatch.setenv(name, "another value")
        return draft.fingerprint != before

    assert [changes(name) for name in ("SDK_ROOT", "ACME_MODE", "TORCH_X", "OLDPWD")] == [True, True, True, False]
    assert changes("BUILD_NUMBER") == others_count
