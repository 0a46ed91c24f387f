"""Provide the checks that every fitting pass makes first, and write its result to the graph at the end."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

import etx
from etx.graph import Editor, PassResult, make_pass
from etx_plugin_common.simulation.network import CannotFitError, Network
from etx_plugin_common.simulation.stream import state_is_local


def fitting_pass(fit: Callable[[Network], None]) -> Callable[[ExportedProgram, etx.Context], PassResult]:
    """Turn ``fit``, which changes a ``Network``, into a pass. The pass declines a graph that cannot be fitted."""

    def run(program: ExportedProgram, context: etx.Context) -> PassResult:
        def step(editor: Editor) -> None:
            network = Network(program, editor, context)
            rounded = [layer for layer in (*network.layers.values(), network.output_layer) if layer and layer.rounded]
            if not rounded:
                return
            unchanged = network.snapshot()
            try:
                if context.came_quantized:
                    raise CannotFitError("the model was quantized already, and keeps its numbers")
                if context.shares_tensors:
                    raise CannotFitError("another method has some of the same layers or state")
                if not any(layer.base is not None for layer in rounded):
                    raise CannotFitError("the float weights are not known, as after training")
                if not state_is_local(network):
                    raise CannotFitError("state is carried across layers, so they cannot be fitted one at a time")
                if any(has_free_unbacked_symbols(node.meta["val"]) for node in (*network.layers, *network.outputs)):
                    raise CannotFitError("a size depends on values, so rows cannot be paired with the float model's")
                with torch.no_grad():
                    fit(network)
            except CannotFitError as reason:
                network.restore(unchanged)
                editor.decline(editor.graph.output_node(), str(reason))
            except OSError as error:
                raise etx.ExportError(
                    f"The samples' activations could not be kept in a temporary file: {error}",
                    "Set TMPDIR to a folder with more room, or use fewer with --max-samples.",
                    code="cannot-write",
                ) from error
            else:
                network.write()

        return make_pass(step, functional=False)(program, context)

    return run
