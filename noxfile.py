"""The project's checks. Plain ``nox`` runs what CI runs; ``nox -l`` lists the rest."""

from __future__ import annotations

import platform
import shutil
from pathlib import Path

import nox

nox.needs_version = ">=2025.5.1"
nox.options.default_venv_backend = "uv"

PLUGINS = sorted(path.parent.name for path in Path("plugins").glob("*/pyproject.toml"))
FOLDERS = ["core", *(f"plugins/{name}" for name in PLUGINS)]
BACKENDS = {"xnnpack": "XNNPACK", "arm": "Arm", "samsung": "Samsung's preview"}
PYTHONS = ["3.11", "3.12", "3.13"]
# ExecuTorch releases, each with the torch and torchvision that go with it.
LANES = {"1.5.1": ("2.14.1", "0.29.1"), "1.6.0": ("2.15.0", "0.29.2")}
BASE = "1.5.1"
TEST_TOOLS = ["pytest", "pytest-xdist", "hypothesis", "psutil"]
PHOTOS = ["scikit-image", "scikit-learn"]
BENCHMARKS = ["speed", "rewrites", "shared_passes", "export_time", "workbench", "arm", "startup"]
PEERS = ["onnxruntime", "onnx", "onnxscript", "ai-edge-litert", "matplotlib"]
LITERT_TOOLS = ["litert-torch", "ai-edge-quantizer", "timm", "transformers"]


def install(session: nox.Session, folders: list[str], *more: str, lane: str = BASE) -> None:
    # Without cached bytecode, each of the many processes that import torch takes three times as long.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    pins = [f"executorch=={lane}", f"torch=={LANES[lane][0]}"]
    pins += [f"torchvision=={LANES[lane][1]}"] if "plugins/hub" in folders else []
    session.install(*pins, *more, *(f"./{folder}" for folder in folders))


def pytest(session: nox.Session, *arguments: str) -> None:
    session.run("pytest", "-n", "auto", "--maxprocesses", "4", "--dist", "worksteal", *arguments, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, on all code."""
    session.install("ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """mypy, on the source."""
    install(session, FOLDERS, "mypy")
    session.run("mypy")


@nox.session
def imports(session: nox.Session) -> None:
    """The core imports no plugin, and plugins import only the public API."""
    session.install("import-linter")
    session.install("--no-deps", *(f"./{folder}" for folder in FOLDERS))
    session.run("lint-imports", "--no-cache")


@nox.session
def build(session: nox.Session) -> None:
    """Every wheel, into dist/."""
    shutil.rmtree("dist", ignore_errors=True)
    for folder in FOLDERS:
        session.run("uv", "build", "--quiet", "--wheel", "--out-dir", "dist", folder)


def test_alone(session: nox.Session, name: str, lane: str) -> None:
    folder = "core" if name == "core" else f"plugins/{name}"
    more = ["distributed", "playwright"] if name == "workbench" else []
    install(session, list(dict.fromkeys(["core", folder])), *TEST_TOOLS, *more, lane=lane)
    pytest(session, f"{folder}/tests")


@nox.session
@nox.parametrize("name", ["core", *PLUGINS], ids=["core", *PLUGINS])
def test(session: nox.Session, name: str) -> None:
    """One distribution's tests, installed with the core alone."""
    test_alone(session, name, BASE)


@nox.session(python=PYTHONS, default=False)
@nox.parametrize("lane", list(LANES), ids=list(LANES))
@nox.parametrize("name", ["core", *PLUGINS], ids=["core", *PLUGINS])
def matrix(session: nox.Session, name: str, lane: str) -> None:
    """The same on each ExecuTorch release and Python. For example: nox -k "matrix and 3.13 and 1.6.0"."""
    test_alone(session, name, lane)


@nox.session(requires=["build"])
def together(session: nox.Session) -> None:
    """The tests that cross distributions."""
    install(session, FOLDERS, *TEST_TOOLS, *PHOTOS)
    pytest(session, "tests")


@nox.session(requires=["build"], default=False)
def slow(session: nox.Session) -> None:
    """Full installs by each route, and the larger models."""
    install(session, FOLDERS, *TEST_TOOLS, *PHOTOS, "distributed", "playwright")
    pytest(session, "-m", "slow", "tests", *(f"{folder}/tests" for folder in FOLDERS))


@nox.session(default=False)
def record_release(session: nox.Session) -> None:
    """Record HEAD, or the commit named after --, as a release that every later commit is tested against."""
    found = session.run("git", "rev-parse", "--short=7", *session.posargs or ["HEAD"], external=True, silent=True)
    commit, source = str(found).strip(), Path(session.create_tmp()).resolve() / "source"
    shutil.rmtree(source, ignore_errors=True)
    session.run("git", "archive", f"--output={source}.tar", commit, external=True)
    shutil.unpack_archive(f"{source}.tar", source)
    with session.chdir(source):
        build(session)
        install(session, FOLDERS)
    session.run("python", "tests/release/record.py", f"tests/release/{commit}", str(source / "dist"))


@nox.session(default=False)
def models(session: nox.Session) -> None:
    """Export seven pretrained models from the command line, and print the table of docs/hub.md."""
    install(session, FOLDERS)
    session.run("python", "benchmarks/models.py", *session.posargs)


@nox.session(default=False)
def support(session: nox.Session) -> None:
    """Full conformance of the backends, or of those named after --, into docs/support/."""
    install(session, FOLDERS)
    for name in session.posargs or BACKENDS:
        title = f"# {BACKENDS[name]}: support matrix\n\nWritten by `nox -s support`, on ExecuTorch {BASE}.\n\n"
        path = Path("docs/support") / f"{name}.md"
        path.parent.mkdir(exist_ok=True)
        with path.open("w") as page:
            print(title, end="", file=page, flush=True)
            session.run("etx", "conformance", name, "--markdown", stdout=page, stderr=None)


@nox.session(default=False)
def executorch_suite(session: nox.Session) -> None:
    """ExecuTorch's operator suite on xnnpack/fp32, against its own XNNPACK flow."""
    install(session, ["core", "plugins/xnnpack", "plugins/devkit"])
    session.run("etx", "conformance", "xnnpack", "--suite", "executorch", "--recipe", "fp32", "--against", "xnnpack")


@nox.session(default=False)
def vgf(session: nox.Session) -> None:
    """Export VGF with Arm's converter. On a glibc older than 2.38 it needs micromamba."""
    install(session, ["core", "plugins/arm[vgf]"], *TEST_TOOLS)
    if tuple(map(int, platform.libc_ver()[1].split("."))) < (2, 38):
        script = "plugins/arm/scripts/wrap_converter.sh"
        printed = session.run("bash", script, f"{session.bin}/../sysroot", external=True, silent=True)
        session.env["MODEL_CONVERTER_PATH"] = str(printed).splitlines()[-1]
    session.run("pytest", "-m", "vgf", "plugins/arm/tests")


@nox.session(default=False)
def samsung_hardware(session: nox.Session) -> None:
    """Export and verify on Samsung's real SDK and a phone; see docs/samsung.md. After --, the ExecuTorch release."""
    install(session, ["core", "plugins/samsung"], *TEST_TOOLS, lane=session.posargs[0] if session.posargs else BASE)
    session.run("pytest", "-m", "hardware", "plugins/samsung/tests")


@nox.session(default=False)
def benchmark(session: nox.Session) -> None:
    """Each benchmark, or after -- one of them with its arguments. Run nothing else meanwhile."""
    install(session, FOLDERS, *PHOTOS, *PEERS)
    for name, *arguments in [session.posargs] if session.posargs else [[name] for name in BENCHMARKS]:
        if name == "speed":
            # LiteRT's converter needs another torch.
            folder = f"{session.bin}/../litert"
            session.run("uv", "venv", "--quiet", "--clear", "--python", f"{session.bin}/python", folder)
            session.run("uv", "pip", "install", "--quiet", "--python", folder, *LITERT_TOOLS)
            session.run("python", "benchmarks/speed", "--litert-python", f"{folder}/bin/python", *arguments)
        else:
            session.run("python", f"benchmarks/{name}.py", *arguments)
