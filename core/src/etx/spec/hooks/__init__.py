"""The hooks, in one module for each topic. docs/plugins.md is their reference.

An implementation may leave out the arguments that it does not need, and must give none of them a default. A plugin's
entry module must not import torch, so heavy imports go inside the hooks that need them.
"""

from etx.spec.hooks import backends, delegates, models, pipeline, tools

API_VERSION = 1
_MODULES = (backends, delegates, models, pipeline, tools)
HOOKS = {name: value for module in _MODULES for name, value in vars(module).items() if hasattr(value, "etx_spec")}
