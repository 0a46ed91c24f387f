"""Check that the installed ExecuTorch, torch and torchao work together, from metadata and without importing them.

ExecuTorch's native modules link against one torch ABI. With another, importing them fails on an undefined symbol, and
executorch 1.5.1 does not tell pip so.
"""

from __future__ import annotations

import re

import importlib_metadata

from etx.spec.records import Check

_COMPATIBLE: dict[str, dict[str, tuple[str, ...]]] = {
    "1.5": {"torch": ("2.13", "2.14"), "torchao": ("0.18",)},
    "1.6": {"torch": ("2.15",), "torchao": ("0.18",)},
}


def installed(distribution: str) -> str | None:
    try:
        return importlib_metadata.version(distribution)
    except importlib_metadata.PackageNotFoundError:
        return None


def checks() -> list[Check]:
    return compare({name: installed(name) for name in ("executorch", "torch", "torchao")})


def compare(found: dict[str, str | None]) -> list[Check]:
    executorch = found["executorch"]
    partners = _COMPATIBLE.get(_series(executorch))
    if partners is None:
        detail = f"{executorch} is not supported" if executorch else "not installed"
        return [Check("executorch", False, detail, 'Run: pip install "executorch>=1.5.1,<1.7"')]
    results = [Check("executorch", True, str(executorch))]
    for name, series in partners.items():
        if _series(found[name]) in series:
            results.append(Check(name, True, str(found[name])))
        else:
            detail = f"{found[name] or 'none'} is installed, but executorch {executorch} needs {' or '.join(series)}"
            results.append(Check(name, False, detail, f'Run: pip install "{name}=={series[-1]}.*"'))
    return results


def _series(version: str | None) -> str:
    match = re.match(r"\d+\.\d+", version or "")
    return match.group() if match else ""
