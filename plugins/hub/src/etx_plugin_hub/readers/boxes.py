"""The right boxes of images, from a file of annotations in COCO's form."""

from __future__ import annotations

import collections
import json
import math
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import etx
from etx_plugin_hub import limits
from etx_plugin_hub.readers import files

_FORM = 'It needs "images" with id and file_name, "categories" with id and name, and "annotations" with image_id, '
_FORM += "category_id and bbox."


def of_files(root: Path, found: Sequence[Path]) -> dict[Path, dict[str, list[Any]] | None]:
    """None for each where the folder has no annotations. Boxes are corners, in the image's own pixels."""
    others = sorted(set(files.visible(root)).difference(found)) if root.is_dir() else []
    sources = [file for file in others if file.suffix.lower() == ".json"]
    if len(sources) > 1 or (not sources and any(file.suffix.lower() in (".jsonl", ".csv", ".tsv") for file in others)):
        raise etx.UsageError(
            f"{root} has {len(sources)} .json files, and boxes are read from one.",
            f"Keep one, in COCO's form. {_FORM}",
            code="bad-labels",
        )
    if not sources:
        return dict.fromkeys(found)
    images = _read(sources[0])
    by_name = collections.defaultdict(list)
    for name, boxes in images.items():
        by_name[name.rpartition("/")[2]].append(boxes)
    labels: dict[Path, Any] = {}
    for file in found:
        endings = (_key("/".join(file.parts[start:])) for start in range(len(root.parts), len(file.parts)))
        alike = by_name[_key(file.name)]
        labels[file] = next((images[name] for name in endings if name in images), alike[0] if len(alike) == 1 else None)
        if labels[file] is None:
            raise etx.UsageError(
                f"{file} is not among the images of {sources[0].name}.",
                "Add it, or remove the file.",
                code="bad-labels",
            )
    return labels


def _read(path: Path) -> dict[str, dict[str, list[Any]]]:
    try:
        document = json.loads(limits.json_text(path))
        names = {str(item["id"]): item["name"] for item in document["categories"]}
        images: dict[str, Any] = {
            str(item["id"]): {"boxes": [], "labels": [], "iscrowd": []} for item in document["images"]
        }
        for item in document["annotations"]:
            left, top, width, height = map(float, item["bbox"])
            if not math.isfinite(left + top + width + height) or min(width, height) < 0:
                raise ValueError(f"the box {item['bbox']} is not a left, a top, a width and a height")
            own = images[str(item["image_id"])]
            own["boxes"].append([left, top, left + width, top + height])
            own["labels"].append(names[str(item["category_id"])])
            own["iscrowd"].append(bool(int(item.get("iscrowd") or 0)))
        return {_key(item["file_name"]): images[str(item["id"])] for item in document["images"]}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise etx.UsageError(f"{path} is not in COCO's form: {cause}.", _FORM, code="bad-labels") from None


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()
