"""Find the plugin that supplies a backend's C++ delegate."""

from __future__ import annotations

from etx.errors import RunError, UsageError
from etx.registry import discovery
from etx.spec.hooks.delegates import Delegate


def find_delegate(backend: str, plugin: str | None = None) -> Delegate | None:
    """Return the delegate with the id ``backend``, or None if no plugin supplies it.

    ``plugin`` is the prefix of the only plugin to ask. By default, every installed plugin is asked.
    """
    asked = [discovery.load_plugin(name) for name in discovery.entry_points() if plugin in (None, name)]
    found = {one.distribution: given for one in asked if (given := one.call("get_delegate", RunError, backend=backend))}
    if len(found) > 1:
        raise UsageError(f"{' and '.join(found)} each supply {backend}.", "Uninstall one.", code="plugin-conflict")
    for distribution, given in found.items():
        if not isinstance(given, Delegate) or not (given.library or given.source_folder or given.android_libraries):
            cause = f"get_delegate gave {given!r}, not an etx.Delegate with a library or a source folder."
            raise RunError(cause, f"Report this to the makers of {distribution}.", code="plugin-failed")
    return next(iter(found.values()), None)
