"""``hf:ID[@REVISION]``, or ``hf:FOLDER``."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

import etx
from etx_plugin_hub.model import assemble
from etx_plugin_hub.models import downloads, processors, settings, tasks, wrapper


class Settings(etx.Options):
    task: str | None = None
    text_column: str | None = None
    trust_remote_code: bool = False


def load(reference: str, options: Mapping[str, Any], context: etx.Context) -> etx.Model:
    chosen, label = settings.parse(Settings, options), f"hf:{reference}"
    if chosen.task is not None and chosen.task not in tasks.TASKS:
        raise etx.UsageError(
            f"There is no task {chosen.task}.", f"Choose from: {', '.join(tasks.TASKS)}.", code="bad-option"
        )
    folder = Path(reference).expanduser()
    if (
        not folder.is_dir()
        and (reference.startswith((".", "/", "~")) or reference.count("/") > 1)
        and "@" not in reference
    ):
        raise etx.UsageError(f"The folder {reference} does not exist.", "Check the path.", code="missing-file")
    name, _, revision = (str(folder), "", "") if folder.is_dir() else reference.partition("@")
    # Never None, on which transformers would ask at the terminal whether to run the repository's code.
    source = {"revision": revision or "main", "trust_remote_code": chosen.trust_remote_code}
    transformers.utils.logging.disable_progress_bar()
    with downloads.explained(label):
        if _file(name, "config.json", source) is None:
            raise etx.UsageError(
                f"{label} has no config.json.", "Give a model that transformers saved.", code="bad-model"
            )
        if "pretrained_cfg" in (_json(name, "config.json", source) or {}):
            raise etx.UsageError(f"{label} is a timm model.", f"Name it timm:{reference}.", code="bad-model")
        config = transformers.AutoConfig.from_pretrained(name, **source)
        task_name = chosen.task or tasks.infer(config, label)
        task = tasks.TASKS[task_name]
        module = _module(name, source, task_name, label)
        if task.modality == "text":
            columns = [column.strip() for column in (chosen.text_column or "").split(",") if column.strip()]
            processing = processors.for_text(name, source, module, columns, task_name == "question-answering")
        else:
            processing = (processors.for_images if task.modality == "images" else processors.for_audio)(
                name, source, module
            )
        commit = None if folder.is_dir() else Path(str(_file(name, "config.json", source))).parent.name
    if task_name == "causal-lm":
        context.note("There is no key-value cache yet: each call computes the logits of the whole sequence.")
    if task_name == "speech-encoder" and config.is_encoder_decoder:
        context.note("Only the encoder was exported.")
    has_labels = task_name.endswith("classification")
    described = {
        "scheme": "hf",
        "id": folder.resolve().name if folder.is_dir() else name,
        "revision": commit,
        "task": task_name,
        "preprocessing": processing.preprocessing,
        "labels": [config.id2label[index] for index in sorted(config.id2label)] if has_labels else None,
    }
    names = processing.modality.encode(next(iter(processing.modality.builtin())), processing.sizes)
    padding = dict.fromkeys(task.by_position, "attention_mask")
    return assemble(
        module, processing.modality, processing.sizes, source=described, same_shape=tuple(names), padding=padding
    )


def _module(name: str, source: dict[str, Any], task_name: str, label: str) -> wrapper.Wrapper:
    task = tasks.TASKS[task_name]
    model, report = getattr(transformers, task.loader).from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, **source
    )
    missing = sorted(report["missing_keys"])
    pooling, normalized = _sentence_pooling(name, source, label) if task_name == "embedding" else (None, False)
    # transformers fills in what a checkpoint lacks with random numbers, which would verify perfectly well.
    is_headless = task.loader == "AutoModel"
    unused = ("masked_spec_embed", "pooler") if is_headless else ("masked_spec_embed",)  # The first is for training.
    if random := [key for key in missing if not any(part in key for part in unused)]:
        raise etx.UsageError(
            f"{label} has no weights for {random[0]}, so as {task_name} it would give random results.",
            "Choose a checkpoint that was trained for that task.",
            code="bad-model",
        )
    has_pooler = not pooling and not any("pooler" in key for key in missing)
    outputs = [output for output in task.outputs if output != "pooler_output" or has_pooler]
    model = model.get_encoder() if is_headless and model.config.is_encoder_decoder else model
    if model.main_input_name not in wrapper.BY_INPUT:
        raise etx.UsageError(
            f"{label} takes {model.main_input_name}, which is not supported.",
            "Use a factory function.",
            code="unsupported-model",
        )
    return wrapper.BY_INPUT[model.main_input_name](model, outputs, pooling, normalized)


def _sentence_pooling(name: str, source: dict[str, Any], label: str) -> tuple[str | None, bool]:
    """How a sentence-transformers model makes one vector of a text's, and whether it scales that to length 1."""
    steps = {step["type"].rpartition(".")[2]: step["path"] for step in _json(name, "modules.json", source) or ()}
    if "Pooling" not in steps:
        return None, False
    modes = _json(name, f"{steps['Pooling']}/config.json", source) or {}
    used = [key.removeprefix("pooling_mode_") for key, value in modes.items() if "pooling_mode_" in key and value]
    used = [mode.removesuffix("_tokens").removesuffix("_token") for mode in used or [modes.get("pooling_mode", "")]]
    if others := [
        *(set(steps) - {"Transformer", "Pooling", "Normalize"}),
        *(set(used) - set(wrapper.POOLINGS)),
        *used[1:],
    ]:
        raise etx.UsageError(
            f"The sentence embedding of {label} has a step that is not supported: {others[0] or 'unknown pooling'}.",
            "Export it from a factory function.",
            code="unsupported-model",
        )
    return used[0], "Normalize" in steps


def _file(name: str, file: str, source: dict[str, Any]) -> str | None:
    if Path(name).is_dir():
        return str(Path(name, file)) if Path(name, file).is_file() else None
    try:
        return huggingface_hub.hf_hub_download(name, file, revision=source["revision"])
    except EntryNotFoundError as error:
        # Offline, a file that was never fetched cannot be told from one that does not exist.
        known = huggingface_hub.try_to_load_from_cache(name, file, revision=source["revision"])
        if isinstance(error, LocalEntryNotFoundError) and known is None:
            raise
        return None


def _json(name: str, file: str, source: dict[str, Any]) -> Any:
    path = _file(name, file, source)
    return json.loads(Path(path).read_bytes()) if path else None
