"""The branches for Windows, taken on any system."""

import ctypes
import types

import pytest

from etx_plugin_arm import options, reference


def test_the_banner_is_hidden_without_a_handle_for_the_process(monkeypatch, capfd):
    library = ctypes.CDLL(None)

    def load(name):
        """As on Windows, where None is a TypeError. This system's C library stands in for Microsoft's."""
        return {"ucrtbase": library}[name]

    monkeypatch.setattr(reference, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(reference, "ctypes", types.SimpleNamespace(CDLL=load))
    with reference._no_banner():
        library.puts(b"banner")
    library.fflush(None)
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(("platform", "path"), [("win32", r"C:\boards\a"), ("linux", "C:boardsa")])
def test_a_backslash_in_a_flag_is_kept_on_windows(monkeypatch, platform, path):
    monkeypatch.setattr(options, "sys", types.SimpleNamespace(platform=platform))
    assert options._words(r"--flag C:\boards\a 'b c' #d") == ["--flag", path, "b c", "#d"]
