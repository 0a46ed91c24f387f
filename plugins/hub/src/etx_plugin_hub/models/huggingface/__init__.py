"""``hf:ID[@REVISION]``, or ``hf:FOLDER``."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import pydantic
import torch
import transformers

import etx
from etx_plugin_hub.model import assemble
from etx_plugin_hub.models import camera, detectors, downloads, settings
from etx_plugin_hub.models.huggingface import processors, sentence_config, tasks, tokens, wrapper
from etx_plugin_hub.models.huggingface.repository import Repository
from etx_plugin_hub.readers.columns import Wanted


class Settings(etx.Options):
    task: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    prompt_name: str | None = None
    trust_remote_code: bool = False
    camera: bool = False
    context: int | None = pydantic.Field(None, ge=8)
    ignore_settings: str | None = None


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hide the bars of transformers and huggingface_hub, in every thread, since they download in their own."""
    logging, hub = transformers.utils.logging, huggingface_hub.utils
    had_bars, hub_had_bars = logging.is_progress_bar_enabled(), not hub.are_progress_bars_disabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            logging.enable_progress_bar()  # This switches those of huggingface_hub too.
        (hub.enable_progress_bars if hub_had_bars else hub.disable_progress_bars)()


def load(reference: str, options: Mapping[str, Any], context: etx.Context) -> etx.Model:
    chosen, label = settings.parse(Settings, options), f"hf:{reference}"
    if chosen.task is not None and chosen.task not in tasks.TASKS:
        raise etx.UsageError(
            f"There is no task {chosen.task}.", f"Choose from: {', '.join(tasks.TASKS)}.", code="bad-option"
        )
    columns = settings.columns(chosen.text_column)
    folder = Path(reference).expanduser()
    if (
        not folder.is_dir()
        and (reference.startswith((".", "/", "~")) or reference.count("/") > 1)
        and "@" not in reference
    ):
        raise etx.UsageError(f"The folder {reference} does not exist.", "Check the path.", code="missing-file")
    name, _, revision = (str(folder), "", "") if folder.is_dir() else reference.partition("@")
    repository = Repository(name, label, revision or "main", chosen.trust_remote_code, context)
    with downloads.explained(label), _without_progress_bars():
        config, commit = _config(repository, reference)
        task_name, saved = _task(repository, config, chosen)
        task = tasks.TASKS[task_name]
        described: dict[str, Any] = {
            "scheme": "hf",
            "id": folder.resolve().name if folder.is_dir() else name,
            "revision": None if folder.is_dir() else commit,
            "task": task_name,
        }
        if chosen.camera and task.modality != "images":
            raise etx.UsageError(
                f"camera applies to a model of images, and the task is {task_name}.", "Drop it.", code="bad-option"
            )
        if task.generates:
            from etx_plugin_hub.models.huggingface import generation

            length = generation.context_length(config, task_name, chosen.context, label)
            ignored = (chosen.ignore_settings or "").replace(",", " ").split()
            pretrained = _pretrained(repository, task_name)[0]
            model = generation.assemble(repository, pretrained, length, columns, described, ignored)
            return dataclasses.replace(model, label_column=chosen.label_column)
        if given := [name for name in ("context", "ignore_settings") if getattr(chosen, name) is not None]:
            raise etx.UsageError(
                f"{given[0]} applies to a task that generates, and the task is {task_name}.",
                "Add -M task=text-generation, or drop it.",
                code="bad-option",
            )
        module = _module(repository, task_name, is_pooled=saved.pooling is not None)
        if task.modality == "text":
            wanted = Wanted(columns, tasks.texts_taken(task_name, config))
            modality, sizes = tokens.for_text(repository, module, wanted, saved)
        elif task.modality == "images":
            modality, sizes = processors.for_images(repository, module, task_name == detectors.TASK)
            if chosen.camera:
                modality, sizes = camera.adapted(module, modality, sizes)
        else:
            modality, sizes = processors.for_audio(repository)
    if task_name == "causal-lm":
        context.note("Each call computes the whole sequence. To generate with a cache, use -M task=text-generation.")
    if task_name == "speech-encoder" and config.is_encoder_decoder:
        context.note("Only the encoder was exported. For the whole model, use -M task=speech-to-text.")
    described["labels"] = None
    if task_name.endswith(("classification", "detection")):
        described["labels"] = [config.id2label.get(index, "N/A") for index in range(max(config.id2label) + 1)]
    names = modality.encode(next(iter(modality.builtin())), sizes)
    padding = dict.fromkeys(task.by_position, "attention_mask")
    decode = processors.ctc_decoder(repository) if task_name == "speech-ctc" else None
    return assemble(
        module,
        modality,
        sizes,
        source=described,
        same_shape=tuple(names),
        padding=padding,
        decode=decode,
        label_column=chosen.label_column,
    )


def _config(repository: Repository, reference: str) -> tuple[Any, str]:
    """With the name of its folder, which in the Hub's cache is the commit."""
    label = repository.label
    if (file := repository.file("config.json")) is None:
        raise etx.UsageError(
            f"{label} has no config.json.",
            "Check the name, and give a model that transformers saved.",
            code="bad-model",
        )
    if "pretrained_cfg" in (repository.json("config.json") or {}):
        raise etx.UsageError(f"{label} is a timm model.", f"Name it timm:{reference}.", code="bad-model")
    repository.check_limits()
    return repository.load(transformers.AutoConfig), file.parent.name


def _task(repository: Repository, config: Any, chosen: Settings) -> tuple[str, sentence_config.SentenceConfig]:
    """A language model that was saved with a pooling step is an embedding model, unless the user says otherwise."""
    name, saved = chosen.task or tasks.infer(config, repository.label), sentence_config.SentenceConfig()
    if name == "embedding" or (name == "causal-lm" and not chosen.task):
        saved = sentence_config.read(repository, chosen.prompt_name)
    if chosen.prompt_name and not saved.pooling:
        raise etx.UsageError(
            "prompt_name applies only to a sentence-transformers embedding model.", "Drop it.", code="bad-option"
        )
    return "embedding" if saved.pooling else name, saved


def _pretrained(repository: Repository, task_name: str) -> tuple[Any, list[str]]:
    """With the weights that the checkpoint lacks, and the task does not need."""
    task, label = tasks.TASKS[task_name], repository.label
    model, report = repository.load(getattr(transformers, task.loader), dtype=torch.float32, output_loading_info=True)
    missing = sorted(report["missing_keys"])
    # transformers fills in what a checkpoint lacks with random numbers, which would verify perfectly well.
    is_headless = task.loader == "AutoModel"
    unused = ("masked_spec_embed", "pooler") if is_headless else ("masked_spec_embed",)  # The first is for training.
    if random := [key for key in missing if not any(part in key for part in unused)]:
        raise etx.UsageError(
            f"{label} has no weights for {random[0]}, so as {task_name} it would give random results.",
            "Choose a checkpoint that was trained for that task.",
            code="bad-model",
        )
    return model, missing


def _module(repository: Repository, task_name: str, is_pooled: bool) -> wrapper.Wrapper:
    task, label = tasks.TASKS[task_name], repository.label
    model, missing = _pretrained(repository, task_name)
    has_pooler = not is_pooled and not any("pooler" in key for key in missing)
    outputs = [output for output in task.outputs if output != "pooler_output" or has_pooler]
    model = model.get_encoder() if task.loader == "AutoModel" and model.config.is_encoder_decoder else model
    if model.main_input_name not in wrapper.BY_INPUT:
        raise etx.UsageError(
            f"{label} takes {model.main_input_name}, which is not supported.",
            "Use a factory function.",
            code="unsupported-model",
        )
    if task_name == detectors.TASK:
        return wrapper.Detector(model, outputs)
    return wrapper.BY_INPUT[model.main_input_name](model, outputs)
