"""Fails when a private name in ``_compat`` moves or changes its meaning."""

import pytest
from executorch.backends.arm import _passes, arm_vela
from executorch.backends.arm._passes import arm_pass_manager
from executorch.backends.arm.ethosu.backend import EthosUBackend
from executorch.backends.arm.vgf.backend import VgfBackend

from etx_plugin_arm import _compat


def test_another_partys_insertions_are_kept_and_ours_are_removed():
    theirs, registry = _passes.RemoveNoopPass(), arm_pass_manager._registered_pass_insertions
    arm_pass_manager.register_pass_insertions_before(_passes.InsertTableOpsPass, [theirs])
    try:
        with _compat.passes_inserted(print, ["arm/insert-table", "arm/insert-rescale"]):
            assert len(registry[_passes.InsertTableOpsPass].before_passes) == 2
        assert [insertions.before_passes for insertions in registry.values()] == [[theirs]]
    finally:
        arm_pass_manager.clear_registered_pass_insertions()


def test_the_compilers_are_put_back():
    def current():
        return EthosUBackend._compile_tosa_flatbuffer, VgfBackend._compile_tosa_flatbuffer, arm_vela.vela

    before = current()
    with _compat.vela_replaced(bytes.upper), _compat.converter_observed(print):
        assert EthosUBackend._compile_tosa_flatbuffer(b"tosa", None) == b"TOSA"
    with pytest.raises(EOFError):
        _compat.packed_for_the_runtime(b"")
    assert current() == before
