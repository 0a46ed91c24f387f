"""examples/etx-plugin-eigen adds a kind of model, with its capture rewrite and its comparison, on the public API."""

import ast
import runpy
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import etx

FOLDER = Path(__file__).parents[3] / "examples" / "etx-plugin-eigen"
MODEL = f"{FOLDER / 'normals.py'}:model"


@pytest.fixture
def eigen(install, monkeypatch):
    """Install the example's package under the entry point that its pyproject.toml declares."""
    project = tomllib.loads((FOLDER / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["etx"] == {"eigen": "etx_plugin_eigen"}
    (install("eigen", "") / "etx_plugin_eigen.py").unlink()
    monkeypatch.syspath_prepend(FOLDER)
    yield
    for name in [name for name in sys.modules if name.startswith("etx_plugin_eigen")]:
        del sys.modules[name]


def test_the_plugin_exports_and_verifies_the_new_kind(eigen, acme, cli):
    acme()
    command = ["export", MODEL, "-r", "acme/fp32", "-o", "a.pte"]
    cli(*command).assert_error(3, "no kernel for aten::_linalg_eigh")
    assert cli(*command, "--plugin", "eigen", "--json").json["verification"]["sqnr_db"] > 90
    model, (example,) = runpy.run_path(str(FOLDER / "normals.py"))["model"]()
    unseen = torch.randn_like(example) * torch.tensor([0.5, 40.0, 9.0]) + 100
    got, wanted = etx.load("a.pte")(unseen), model(unseen)
    products = (got["normal"] * wanted["normal"]).sum(1)
    torch.testing.assert_close(products.abs(), torch.ones(16))
    torch.testing.assert_close(got["curvature"], wanted["curvature"], atol=1e-5, rtol=1e-3)
    # Some signs differ on the example, so the usual comparison would have failed.
    assert (etx.load("a.pte")(example)["normal"] * model(example)["normal"]).sum(1).min() < 0


def test_a_result_that_depends_on_the_sign_is_not_excused(eigen, portable, module_of):
    model = module_of(lambda _, x: torch.linalg.eigh(x).eigenvectors + 1)
    with pytest.raises(etx.VerificationError, match="The captured graph differs from the model"):
        portable(model, (torch.randn(16, 2, 2),), plugins=["eigen"])
    with pytest.raises(etx.ExportError, match="fixed size up to 4"):
        portable(model, (torch.randn(5, 5),), plugins=["eigen"])


@pytest.mark.parametrize("triangle", ["L", "U"])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_the_rotations_give_what_pytorch_does(eigen, size, triangle):
    from etx_plugin_eigen.jacobi import eigh

    matrices = torch.randn(5000, size, size) * 10.0 ** torch.randint(-6, 7, (5000, 1, 1))
    values, vectors = eigh(matrices, triangle)
    wanted = torch.linalg.eigh(matrices.double(), triangle)
    scale = wanted.eigenvalues.abs().amax(1, keepdim=True)
    assert ((values - wanted.eigenvalues) / scale).abs().max() < 1e-5
    rebuilt = [v.double() @ d.double().diag_embed() @ v.double().mT for d, v in ((values, vectors), wanted)]
    assert ((rebuilt[0] - rebuilt[1]) / scale[..., None]).abs().max() < 1e-5


def test_the_plugin_imports_only_the_public_api():
    nodes = [node for path in FOLDER.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    ours = {name for name in modules if name.partition(".")[0] in ("etx", "etx_builtins")}
    assert ours == {"etx", "etx.graph"}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "etx"}
    assert used <= set(etx.__all__)
