"""The decorators that declare a hook and that mark an implementation of one."""

import pluggy

hookspec = pluggy.HookspecMarker("etx")
hookimpl = pluggy.HookimplMarker("etx")
