"""``etx doctor``."""

from __future__ import annotations

import dataclasses
import subprocess
import sys

import click

from etx.cli import output
from etx.errors import UnavailableError
from etx.registry import catalog, discovery, runners, versions
from etx.spec.records import Check

_LOAD_RUNTIME = (
    "from executorch.runtime import Runtime; print(*Runtime.get().backend_registry.registered_backend_names)"
)


@click.command()
@output.json_flag
@click.pass_context
def doctor(context: click.Context, as_json: bool) -> None:
    """Check that the libraries go together, and what each recipe and runner needs on this machine.

    The exit code is 4 if no export can work. A recipe or runner that is unavailable does not change it.
    """
    essential = versions.checks()
    if all(check.ok for check in essential):
        essential.append(_runtime())
    checks = list(essential)
    for plugin in discovery.all_plugins():
        detail = plugin.problem or f"{plugin.distribution} {plugin.version}"
        checks.append(
            Check(f"plugin {plugin.name}", not plugin.problem, detail, f"Repair or uninstall {plugin.distribution}.")
        )
    entries: list[catalog.RecipeEntry | runners.RunnerEntry] = [*catalog.all_recipes(), *runners.all_runners()]
    checks += dict.fromkeys(check for entry in entries for check in entry.checks())
    checks = [dataclasses.replace(check, remedy="") if check.ok else check for check in checks]
    if as_json:
        output.print_json([dataclasses.asdict(check) for check in checks])
    else:
        rows = []
        for check in checks:
            rows.append(("ok" if check.ok else "PROBLEM", check.name, check.detail))
            rows += [("", "", line) for line in check.remedy.splitlines()]
        output.print_rows(rows)
    if not all(check.ok for check in essential):
        context.exit(UnavailableError.exit_code)


def _runtime() -> Check:
    """Check that the runtime loads. This uses a child process, because a mismatched native module can abort."""
    done = subprocess.run([sys.executable, "-P", "-c", _LOAD_RUNTIME], capture_output=True, text=True, check=False)
    if done.returncode == 0:
        return Check("runtime", True, f"loads, with the backends {', '.join(done.stdout.split()) or '(none)'}")
    last = done.stderr.strip().splitlines()[-1:] or [f"exit code {done.returncode}"]
    return Check("runtime", False, last[0][:300], "Reinstall executorch and torch together, in a fresh environment.")
