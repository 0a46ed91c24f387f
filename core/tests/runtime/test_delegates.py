"""A plugin from outside supplies a C++ delegate to the host's runtime, through ``get_delegate``."""

import importlib.metadata
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

import etx

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")

DELEGATE = """
#include <executorch/runtime/backend/interface.h>
using namespace executorch::runtime;
struct Negate final : BackendInterface {
  bool is_available() const override { return true; }
  Result<DelegateHandle*> init(BackendInitContext&, FreeableBuffer*, ArrayRef<CompileSpec>) const override {
    return nullptr;
  }
  Error execute(BackendExecutionContext&, DelegateHandle*, Span<EValue*> arguments) const override {
    const auto &x = arguments[0]->toTensor(), &y = arguments[1]->toTensor();
    for (int i = 0; i < x.numel(); ++i) y.mutable_data_ptr<float>()[i] = -x.const_data_ptr<float>()[i];
    return Error::Ok;
  }
} negate;
const Error registration = register_backend({"NegateBackend", &negate});
"""

RECIPE = """
@hook
def get_supported_recipes():
    return [etx.RecipeSpec("fp32", "Negates")]

@hook
def create_recipe():
    from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
    from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult

    class NegateBackend(BackendDetails):
        @staticmethod
        def preprocess(edge_program, compile_specs):
            return PreprocessResult(b"negate")

    class Everything(Partitioner):
        backend = NegateBackend

        def partition(self, program):
            for node in program.graph.nodes:
                node.meta |= {"delegation_tag": "all"} if node.op == "call_function" else {}
            return PartitionResult(program, {"all": DelegationSpec("NegateBackend", [])})

    return etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(partitioners=[Everything()]))
"""


def supplying(library, backend="NegateBackend"):
    return f"""
@hook
def get_delegate(backend):
    return etx.Delegate(library={str(library)!r}) if backend == {backend!r} else None
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("g++") and not os.environ.get("CI"):
        pytest.skip("needs g++")
    root = importlib.metadata.distribution("executorch").locate_file("executorch")
    path = tmp_path_factory.mktemp("delegate") / "libnegate.so"
    includes = [f"-I{root}/include", f"-I{root}/include/executorch/runtime/core/portable_type/c10"]
    flags = ["-std=c++17", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS", *includes, f"-L{root}/lib"]
    subprocess.run(["g++", *flags, "-xc++", "-", "-lexecutorch", "-o", path], input=DELEGATE.encode(), check=True)
    return path


@pytest.fixture
def export(module_of):
    return lambda function=torch.neg: etx.export(module_of(lambda self, x: function(x)), (torch.randn(4),), "acme/fp32")


def test_verification_and_saved_programs_run_the_delegate(install, library, export, cli, tmp_path):
    install("acme", RECIPE + supplying(library))
    with pytest.raises(etx.VerificationError):
        export(torch.abs)
    result = export()
    assert [result.manifest["verification"][key] for key in ("status", "runner")] == ["passed", "executorch"]
    result.save("a.pte")
    assert cli("bench", "a.pte", "--seconds", 0, "--json").json["breakdown"][0]["kind"] == "partition"
    (tmp_path / "a.pte.json").unlink()
    np.savez("in.npz", np.float32([1, 2, 3, -4]))
    assert cli("run", "a.pte", "--inputs", "in.npz", "-o", "out.npz").code == 0
    assert np.load("out.npz")["output"].tolist() == [-1, -2, -3, 4]


def test_an_export_asks_only_the_owner_of_its_recipe(install, library, export):
    install("acme", RECIPE)
    install("other", supplying(library))
    assert export().manifest["verification"]["status"] == "unverified"
    assert etx.find_delegate("NegateBackend").library == str(library)
    assert etx.find_delegate("AnotherBackend") is None


@pytest.mark.parametrize(("path", "words"), [("/absent.so", "could not be loaded"), ("libm.so.6", "does not register")])
def test_a_bad_library_fails_the_export(install, export, path, words):
    install("acme", RECIPE + supplying(path))
    with pytest.raises(etx.VerificationError, match=words) as caught:
        export()
    assert caught.value.code == "plugin-failed"


def test_two_suppliers_and_a_wrong_answer_are_errors(install):
    install("one", supplying("a.so"))
    install("two", supplying("b.so"))
    install("three", supplying("", "EmptyBackend"))
    with pytest.raises(etx.UsageError, match="etx-plugin-one and etx-plugin-two each supply NegateBackend"):
        etx.find_delegate("NegateBackend")
    with pytest.raises(etx.RunError, match="with a library or a source folder"):
        etx.find_delegate("EmptyBackend")
