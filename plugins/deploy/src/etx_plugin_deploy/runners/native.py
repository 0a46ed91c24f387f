"""``deploy/native`` starts the C++ runner on this machine."""

from __future__ import annotations

import dataclasses
import platform

import etx
from etx_plugin_deploy import cache
from etx_plugin_deploy.runners import kit, methods, tools
from etx_plugin_deploy.runners.session import Launch

SPEC = etx.RunnerSpec("native", "This machine, in C++ with a phone's settings", tools.Options)


def checks(options: tools.Options) -> list[etx.Check]:
    return tools.on_linux(tools.compiler(platform.machine()).check(options.compiler))


def create(name: str, options: tools.Options, progress: cache.Progress) -> etx.Runner:
    built = kit.built(platform.machine(), options.compiler, progress)
    launch = Launch("The native runner", [str(built.folder / "runner")], options.timeout, built.delegate_library)
    return dataclasses.replace(methods.runner(name, launch), is_host=True)
