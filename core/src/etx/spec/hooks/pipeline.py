"""The hooks by which a plugin takes part in an export, in the order in which an export calls them.

They go to the export's active plugins and to no other: see ``etx.registry.active``. A hook whose name starts with
``wrap_`` calls ``proceed`` to have the step done, and may act before and after it.
"""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass
