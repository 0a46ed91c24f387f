"""This module asks the Hub for nothing but a model's files, and explains in one line why a download failed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from huggingface_hub import constants

import etx
from etx_plugin_hub import _compat, limits

_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


@contextlib.contextmanager
def _only_downloading() -> Iterator[None]:
    """Turn off two requests that are not downloads, and turn them on again afterwards.

    For ``.bin`` weights, transformers asks a service to open a pull request on the model, and sends it the token.
    huggingface_hub fetches a list for its telemetry. No argument stops either. The switches are for the whole process,
    which they must be, because the libraries download in threads of their own.
    """
    conversion, telemetry = os.environ.get(_NO_CONVERSION), constants.HF_HUB_DISABLE_TELEMETRY
    os.environ[_NO_CONVERSION], constants.HF_HUB_DISABLE_TELEMETRY = "true", True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = telemetry
        os.environ.pop(_NO_CONVERSION, None)
        os.environ.update({} if conversion is None else {_NO_CONVERSION: conversion})


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a failure to load the model into a short error. The cause may lie anywhere in the chain of errors."""
    try:
        with _only_downloading():
            yield
    except RecursionError as error:  # In a file that only the libraries read.
        raise limits.too_deep(f"A JSON file of {name}") from error
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        links: list[BaseException] = [error]
        while (link := links[-1].__cause__ or links[-1].__context__) is not None and link not in links:
            links.append(link)
        kinds = " ".join(kind.__name__ for link in links for kind in type(link).__mro__)
        statuses = {getattr(getattr(link, "response", None), "status_code", None) for link in links}
        if _compat.needs_remote_code(error):
            cause, remedy = "it needs code from its repository", "If you trust that, add -M trust_remote_code=true."
        elif "GatedRepo" in kinds:
            cause, remedy = "it is gated", "Accept its terms on its page, and log in with `hf auth login`."
        elif "RevisionNotFound" in kinds:
            cause, remedy = "it has no such revision", "Give a branch, a tag or a commit."
        elif "RepositoryNotFound" in kinds or "HFValidation" in kinds or statuses & {401, 403}:
            cause, remedy = "it is unknown, or not open to you", "Check the name. If it is private, log in."
        elif any(kind in kinds for kind in ("Connect", "Timeout", "URLError", "OfflineMode", "LocalEntryNotFound")):
            cause, remedy = "its server is unreachable, and it is not in the cache", "Check the connection."
        else:
            cause, remedy = " ".join(str(error).split())[:250].rstrip("."), "Check the name and its files."
        raise etx.UsageError(f"{name} could not be loaded: {cause}.", remedy, code="bad-model") from error
