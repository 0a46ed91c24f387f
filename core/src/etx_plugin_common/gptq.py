"""``common/gptq``: round each layer's weights on the backend's own grid, so that their errors cancel on the samples.

The layers are fitted in order. Each is fitted to reproduce the float model's results from the inputs that it really
receives from the rounded layers before it.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import torch

from etx.graph import arguments
from etx_plugin_common.fitting import biases, compensation, promotion
from etx_plugin_common.fitting.compensation import Moments
from etx_plugin_common.fitting.start import fitting_pass
from etx_plugin_common.fitting.tolerance import Tolerance, energy
from etx_plugin_common.simulation.grids import Rounded
from etx_plugin_common.simulation.held_out_scorer import HeldOutScorer
from etx_plugin_common.simulation.layers import Layer
from etx_plugin_common.simulation.network import Network
from etx_plugin_common.simulation.samples import Samples
from etx_plugin_common.simulation.stream import Stream

_ROWS_PER_INPUT, _FEWEST_SAMPLES = 16, 12
# With 8 bits there is less to gain.
_MOST_ROWS, _MOST_ROWS_FOR_INT8 = 32768, 8192
# The tokens of a text are less alike than the pixels of a picture, so a decoder needs fewer rows.
_ROWS_FOR_TEXT, _ROWS_PER_INPUT_FOR_TEXT = 9216, 5.5
_ROWS_PER_IMAGE = 1024
# With fewer rows than this for each input, a fit to 4 bits does worse on other samples than ``common/rounding``.
_ROWS_TO_BEAT_ROUNDING = 0.125
_MOST_SCORED_SAMPLES = 16
_PROBES_SHARE = 0.05
# The moments of a wider layer would take gigabytes.
_WIDEST = 16384


@fitting_pass
def run(network: Network) -> None:
    fitted = [layer for layer in network.layers.values() if _can_fit(layer)]
    if not fitted:
        return
    most = _MOST_ROWS if any(layer.rounded and layer.rounded.grid.bits < 8 for layer in fitted) else _MOST_ROWS_FOR_INT8
    widest = max(map(_width, fitted))
    most = min(most, max(_ROWS_FOR_TEXT, int(_ROWS_PER_INPUT_FOR_TEXT * widest))) if network.state else most
    samples = Samples(network, min(_ROWS_PER_INPUT * widest, most), _FEWEST_SAMPLES)
    promotion.promote(network, fitted, samples)
    with HeldOutScorer(network, samples, samples.judged[:_MOST_SCORED_SAMPLES]).only_if_better("fitting"):
        _fit_in_turn(network, fitted, samples)


def _fit_in_turn(network: Network, fitted: Sequence[Layer], samples: Samples) -> None:
    exact, rounded = samples.stream(True, 1), samples.stream(False, 1)
    stages = [
        layers
        for found in network.by_input()
        if (layers := [layer for layer in found if layer in fitted or _has_only_its_bias_fitted(layer)])
    ]
    for done, layers in enumerate(stages):
        network.context.progress("Fitting the weights", done, len(stages))
        for stream in (exact, rounded):
            stream.run(layers[0].node)
        left = list(layers)
        if products := [layer for layer in layers if layer in fitted]:
            seen, judged = _moments(network, layers[0], samples, exact, rounded)
            is_narrow = any(layer.rounded and layer.rounded.grid.bits < 8 for layer in products)
            is_rounded_well = is_narrow and "common/rounding" in network.context.passes
            least = _width(layers[0]) * _ROWS_TO_BEAT_ROUNDING if is_rounded_well else 0
            for together in _group_fittable(products) if seen.count > least else ():
                tolerances = {layer: Tolerance(layer, samples, exact, rounded) for layer in together}
                changed = _fit(network, tolerances, seen, judged)
                left = [layer for layer in left if layer not in changed]
        # An earlier bias correction was for errors that the preceding layers no longer make.
        for layer in left:
            biases.correct(layer, samples, exact, rounded)


def _has_only_its_bias_fitted(layer: Layer) -> bool:
    return layer.is_static and layer.rounded is not None and layer.bias is not None


def _can_fit(layer: Layer) -> bool:
    is_product = layer.is_linear or (layer.node.target is torch.ops.aten.conv2d.default and layer.groups == 1)
    return layer.rounded is not None and layer.is_own and is_product and _width(layer) <= _WIDEST


def _width(layer: Layer) -> int:
    assert layer.base is not None
    return layer.base[0].numel()


def _moments(
    network: Network, layer: Layer, samples: Samples, exact: Stream, rounded: Stream
) -> tuple[Moments, Moments]:
    """Return the moments of the samples to fit on, and those of the held-out samples."""
    seen, judged = (Moments(_width(layer), network.context.fit_on) for _ in range(2))
    is_decoder = bool(network.state) and layer.is_linear and not layer.is_static
    pairs = zip(*(samples.of(stream, layer.source, layer.axis) for stream in (exact, rounded)), strict=True)
    for (is_judged, x), (_, given) in pairs:
        rows = _rows(layer, layer.given(given))
        factors = compensation.row_weights(rows) if is_decoder else None
        (judged if is_judged else seen).add(rows, _rows(layer, x), factors)
    return seen, judged


def _rows(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    """Return the input as rows, each of which the layer multiplies by its whole weight."""
    if layer.is_linear:
        return x.reshape(-1, x.shape[-1])
    assert layer.base is not None
    given, kernel = arguments(layer.node), layer.base.shape[2:]
    settings = ((given[name] * 2)[:2] for name in ("dilation", "padding", "stride"))
    rows = torch.nn.functional.unfold(x, kernel, *settings).transpose(-1, -2).reshape(-1, _width(layer))
    return rows[:: len(rows) // _ROWS_PER_IMAGE | 1]


def _group_fittable(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Group the layers that can be fitted as one matrix, which has the rows of all their weights."""
    found: dict[object, list[Layer]] = {}
    for layer in layers:
        assert layer.rounded is not None
        found.setdefault((layer.rounded.grid, layer.bias is None) if layer.rounded.grid.group else layer, []).append(
            layer
        )
    return list(found.values())


def _fit(network: Network, tolerances: Mapping[Layer, Tolerance], seen: Moments, judged: Moments) -> list[Layer]:
    """Fit the layers, and return those that changed.

    A layer that does poorly on the probes is fitted again, this time also to the probes and without shifting its bias.
    """
    changed, refused = _fit_once(network, tolerances, seen, judged, shifts_bias=True)
    if refused:
        both = _with_probes(seen, refused[0], tolerances[refused[0]])
        more, refused = _fit_once(
            network, {layer: tolerances[layer] for layer in refused}, both, judged, shifts_bias=False
        )
        changed += more
    for layer in refused:
        network.editor.decline(layer.node, "plain rounding did far better on inputs unlike the samples")
    return changed


def _with_probes(seen: Moments, layer: Layer, tolerance: Tolerance) -> Moments:
    """Return the moments with the probes added. Each probe gets the same weight, however small its values are."""
    both = copy.deepcopy(seen)
    for pair in tolerance.inputs:
        given, exact = (_rows(layer, x) for x in pair)
        if size := max(energy(given), energy(exact)):
            factor = (_PROBES_SHARE * float(seen.xx.trace()) / size) ** 0.5
            both.add(given * factor, exact * factor)
    return both


def _fit_once(
    network: Network, tolerances: Mapping[Layer, Tolerance], seen: Moments, judged: Moments, shifts_bias: bool
) -> tuple[list[Layer], list[Layer]]:
    """Fit the layers once. Return those that changed, and those whose fit only the probes rejected."""
    layers = list(tolerances)
    weights, first = [layer.exact().flatten(1) for layer in layers], layers[0]
    assert first.rounded is not None
    has_bias = shifts_bias and first.bias is not None
    found = compensation.fit(torch.cat(weights), first.rounded.grid, seen, has_bias, first.rounding is None)
    if found is None:
        network.editor.decline(first.node, "its inputs are constant or not finite")
        return [], []
    (rounded, shifts), changed, refused = found, [], []
    parts = (tensor.split(list(map(len, weights))) for tensor in (rounded.codes, shifts))
    scales = rounded.scales.split(list(map(len, weights))) if rounded.grid.group else [rounded.scales]
    for layer, weight, codes, shift, steps in zip(layers, weights, *parts, scales, strict=True):
        assert layer.rounded is not None
        new = Rounded(rounded.grid, codes.reshape(layer.rounded.codes.shape), steps.clone()).packed()
        exact_bias = torch.zeros(len(weight)) if layer.origin.bias is None else layer.origin.bias
        old_shift = torch.zeros(len(weight)) if layer.bias is None else layer.bias - exact_bias
        before = judged.error(weight, layer.weight().flatten(1) - weight, old_shift).sum()
        values, bias = new.values(), None if layer.bias is None else exact_bias + shift
        if not judged.error(weight, values.flatten(1) - weight, shift).sum() < before:
            network.editor.decline(layer.node, "plain rounding did better on the samples that were set aside")
        elif tolerances[layer].admits(values, bias):
            layer.rounded, layer.bias = new, bias
            changed.append(layer)
        else:
            refused.append(layer)
    return changed, refused
