"""Plan the check of a saved program, reusing what may safely be taken from its manifest. This imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from etx.job.plan import Plan, check_request, prepare_request
from etx.job.request import Request
from etx.program import stored_options
from etx.registry import discovery
from etx.registry.active import ActivePlugins, installed_owners, scheme_owner
from etx.spec.context import Context
from etx.spec.recipe import ExportRecipe


def plan_recheck(request: Request, manifest: Mapping[str, Any] | None, context: Context) -> Plan:
    """Return a plan that has no recipe. The export's plugins take part again, since the model may need them."""
    check_request(request)
    stored = [name for name in (manifest or {}).get("plugins") or () if name not in request.plugins]
    installed = {*discovery.entry_points(), *(plugin.name for plugin in discovery.built_in_plugins())}
    if named := [name for name in stored if name in installed]:
        context.note(f"As at the export: --plugin {' --plugin '.join(named)}.")
    for name in (name for name in stored if name not in installed):
        message = f"The export also had --plugin {name}, which is not installed, so its own checks are not made."
        context.warn(message, code="option-not-reused")
    plugins = ActivePlugins.of([*request.plugins, *named], [*installed_owners(manifest), scheme_owner(request.model)])
    request = prepare_request(_with_model_options(request, manifest or {}, context), plugins)
    return Plan(
        request=request, recipe=ExportRecipe(), owner=None, passes=(), plugins=plugins, context=context, is_first=False
    )


def _with_model_options(request: Request, manifest: Mapping[str, Any], context: Context) -> Request:
    """Add the export's ``-M`` options that grant no permission, if MODEL is loaded by the same scheme."""
    scheme, stored = request.model.partition(":")[0], manifest.get("model_options") or {}
    if scheme != manifest.get("model_scheme") or not (owner := scheme_owner(request.model)):
        return request
    missing = {key: value for key, value in stored.items() if key not in request.model_options}
    if taken := stored_options.of_model(missing, owner, scheme):
        context.note(f"As at the export: {' '.join(f'-M {key}={value}' for key, value in taken.items())}.")
    options = {**taken, **request.model_options}
    if left := [key for key in (*stored, *(manifest.get("withheld_model_options") or ())) if key not in options]:
        context.warn(
            f"The export also had -M {', -M '.join(left)}, which a manifest cannot set. Give it if MODEL needs it.",
            code="option-not-reused",
        )
    return replace(request, model_options=options)
