"""Read a file or a folder of arrays as samples, and hand any other files to the plugin that can read them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

from etx.data import folders, labels
from etx.data.samples import Sample, bind_each, fill_batch, from_plugin
from etx.errors import UsageError
from etx.program.signature import Signature
from etx.spec.context import Context
from etx.spec.metrics import Kind
from etx.spec.records import Model
from etx_builtins.arrays import file_labels, files, layout


def read(path: Path, signature: Signature, model: Model, context: Context, scored_as: Kind | None) -> Iterator[Sample]:
    """Yield the samples at ``path``. With ``scored_as``, they carry the labels that the files or folders provide."""
    paths = [path] if not path.is_dir() else folders.files_in(path)
    readable = [file for file in paths if file.suffix.lower() in files.SUFFIXES]
    # A stray array among many photographs does not make a folder of arrays.
    if len(readable) * 2 < len(paths):
        if (claimed := from_plugin(path, model, signature, context, scored_as)) is not None:
            yield from bind_each(str(path), claimed, signature)
            return
    if paths and not readable:
        raise UsageError(
            f"Nothing that is installed can read samples from {path} for this model.",
            f"Give a {', '.join(files.SUFFIXES)} file, or a folder of them. Images, text and audio need "
            "etx-plugin-hub, from the folder plugins/hub of etx's source. A model of your own must then be an "
            "etx.Model(..., preprocess=function).",
            code="bad-samples",
        )
    if others := [file for file in paths if file.suffix.lower() not in files.SUFFIXES]:
        context.warn(
            f"{len(others)} files among the samples are not arrays and were left out."
            if others[1:]
            else "1 file among the samples is not an array and was left out.",
            code="samples-ignored",
            private=f"{'One' if others[1:] else 'It'} is {others[0]}.",
        )

    def warn(names: str) -> None:
        context.warn("Not every array of the samples was used.", code="samples-ignored", private=names)

    has_classes = scored_as in ("classes", "outputs") and any(file_labels.class_of(file, path) for file in readable)
    labelled = [(file, file_labels.class_of(file, path) if has_classes else None) for file in readable]
    for file, folder in labels.spread_classes(labelled):
        numbers = itertools.count()
        for group in files.open_arrays(file):
            stored = file_labels.pop_labels(group, signature) if scored_as else None
            planned = layout.plan(file, group, signature.inputs, warn, batch=1)
            targets = (
                iter(file_labels.labels_per_row(file, stored, planned, signature))
                if stored
                else itertools.repeat(folder)
            )
            for tensors in planned.samples():
                own = list(itertools.islice(targets, labels.rows_in(tensors, signature)))
                yield fill_batch(Sample(f"sample {next(numbers)} of {file}", tensors), signature, own)
