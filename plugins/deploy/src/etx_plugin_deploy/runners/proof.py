"""Check an emulator on programs with known answers. ``scripts/record_proof.py`` writes those programs."""

from __future__ import annotations

import contextlib
from pathlib import Path

import etx
from etx_plugin_deploy.runners import methods
from etx_plugin_deploy.runners.session import Launch

FOLDER = Path(__file__).parents[1] / "proof"
# Against the answers of an x86 processor, which may round an activation to the next step.
_FLOORS_DB = {"fp32": 100.0, "int8-static": 35.0, "int8-dynamic": 35.0, "int4-grouped": 35.0}


def files() -> list[Path]:
    return etx.files_in(FOLDER)


def fault(launch: Launch) -> str | None:
    import numpy as np
    import torch

    with np.load(FOLDER / "answers.npz") as stored:
        answers = {name: torch.from_numpy(array) for name, array in stored.items()}
    for name, floor in _FLOORS_DB.items():
        try:
            with contextlib.closing(methods.load(launch, (FOLDER / f"{name}.pte").read_bytes(), "forward")) as method:
                outputs = method([answers["image"], answers["rows"]])
        except etx.RunError as error:
            if error.code in ("timeout", "killed"):
                raise
            return f"It failed on a known program in {name}. {error.cause}"
        for index, got in enumerate(outputs):
            wanted = answers[f"{name}.{index}"]
            if (sqnr := etx.decibels(float(wanted.square().sum()), float((got - wanted).square().sum()))) < floor:
                return f"It computes {name} wrongly: a known answer came out at {sqnr:.1f} dB."
    return None
