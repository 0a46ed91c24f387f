"""A model's files: in a folder, on the Hub, or in the Hub's cache alone."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

import etx
from etx_plugin_hub import limits

# The settings that transformers reads by itself.
_SETTINGS = (
    "added_tokens.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


@dataclass(frozen=True)
class Repository:
    """``name`` is a folder or an ID, and ``label`` is what messages call it."""

    name: str
    label: str
    revision: str
    trust_remote_code: bool
    context: etx.Context

    def load(self, loader: Any, **arguments: Any) -> Any:
        """``trust_remote_code`` is never None, on which transformers would ask at the terminal."""
        return loader.from_pretrained(
            self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, **arguments
        )

    def file(self, name: str) -> Path | None:
        """None if the model has no such file. Raises ``LocalEntryNotFoundError`` if that cannot be told."""
        if Path(self.name).is_dir():
            return Path(self.name, name) if Path(self.name, name).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
        except LocalEntryNotFoundError as error:
            # A mirror answers with a plain 404, which huggingface_hub takes for a failed connection.
            is_absent = isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404
            if is_absent or huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.revision):
                return None
            raise
        except EntryNotFoundError:
            return None

    def json(self, name: str) -> Any:
        path = self.file(name)
        try:
            return json.loads(limits.json_text(path)) if path else None
        except ValueError as error:
            raise etx.UsageError(
                f"The {name} of {self.label} is not JSON: {error}.", "Correct it, or fetch it again.", code="bad-model"
            ) from None

    def optional_json(self, name: str, gives: str, is_needed: bool) -> Any:
        """Offline, a file that was never fetched cannot be told from one that does not exist.

        It ``is_needed`` if the program would be wrong without it.
        """
        try:
            return self.json(name)
        except LocalEntryNotFoundError:
            cause = f"{name} is not in the cache and the Hub was not reached"
            if is_needed:
                folder = Path(self.file("config.json") or "").parent
                raise etx.UsageError(
                    f"{cause}, so the {gives} of {self.label} cannot be told.",
                    f"Export it once online. If the model has no such file, name its folder: hf:{folder}",
                    code="bad-model",
                ) from None
            self.context.note(f"{cause}. If the model has one, export it once online to get its {gives}.")
            return None

    def check_limits(self) -> None:
        """Of the settings in a folder, before any weights are read."""
        for name in _SETTINGS:
            if Path(self.name, name).is_file():
                limits.json_text(Path(self.name, name))
