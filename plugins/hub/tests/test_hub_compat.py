"""These tests fail when a library changes a message that ``_compat`` reads, or a switch that loading sets."""

import os

import huggingface_hub.utils
import pytest
import transformers

import etx
import etx_plugin_hub
from etx_plugin_hub import _compat


@pytest.mark.parametrize("remote", ['"auto_map": {"AutoConfig": "code.Config"}, ', ""])
def test_the_message_of_a_model_that_needs_its_own_code(tmp_path, remote):
    (tmp_path / "config.json").write_text(f'{{{remote}"model_type": "own"}}')
    with pytest.raises(ValueError, match=r"own|custom code") as raised:
        transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=False)
    assert _compat.needs_remote_code(raised.value) == bool(remote)


def test_loading_puts_the_libraries_switches_back(tmp_path):
    def switches():
        bars = transformers.utils.logging.is_progress_bar_enabled(), huggingface_hub.utils.are_progress_bars_disabled()
        return bars, huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY, os.getenv("DISABLE_SAFETENSORS_CONVERSION")

    before = switches()
    with pytest.raises(etx.UsageError):
        etx_plugin_hub.load_model("hf", str(tmp_path), {}, etx.Context())
    assert switches() == before
