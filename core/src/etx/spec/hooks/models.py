"""The hooks that load models and their samples, and that offer metrics."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etx.spec.hooks.markers import hookspec

if TYPE_CHECKING:
    from etx.program.signature import Signature
    from etx.spec.context import Context
    from etx.spec.metrics import Kind, MetricSpec
    from etx.spec.records import Model


@hookspec
def get_model_schemes() -> Iterable[str]:
    """List the schemes of the MODEL strings that you load: ``return ["zoo"]`` for ``zoo:resnet``."""


@hookspec
def load_model(scheme: str, reference: str, options: Mapping[str, Any], context: Context) -> Model:
    """Load ``scheme:reference``: ``return etx.Model(zoo.load(reference), (torch.zeros(1, 3, 8, 8),))``.

    ``options`` are the user's model options. They are unchecked, and are text if they come from the command line.
    """


@hookspec
def get_reusable_model_options(scheme: str) -> Iterable[str]:
    """List the model options that a manifest may keep, and that ``etx verify`` may take from it: ``return ["task"]``.

    Anyone can write a manifest. Leave out each option that runs code, names a file or a host, or holds a secret.
    """


@hookspec
def load_samples(
    path: Path,
    model: Model,
    inputs: Sequence[Mapping[str, Any]],
    context: Context,
    scored_as: Kind | None,
    signature: Signature,
) -> Iterable[Any] | None:
    """Read samples that are not arrays, or return None if ``path`` is not yours. ``inputs`` are as in the manifest.

    ``return (encode(line) for line in lines(path)) if path.suffix == ".txt" else None``

    ``scored_as`` says what the user's metrics take, if there are any. Then give each sample as an ``etx.Labelled``,
    which needs no labels for ``vectors``, and leave a last batch short. ``signature`` describes the outputs too.
    """


@hookspec
def get_supported_metrics() -> Iterable[MetricSpec]:
    """List your metrics: ``return [etx.MetricSpec(name="recall", summary="Mean recall", takes="classes")]``."""


@hookspec
def compute_metric(name: str, predictions: Any, labels: Any) -> float:
    """Work out your metric ``name``: ``return recall_score(labels, predictions.argmax(1), average="macro")``.

    etx calls this for the float model and for the program, and then on resampled data to find a confidence interval.
    """
