"""Each public name of a ``_compat`` must be used by a test in ``core/tests/compat`` or a ``test_*_compat.py``."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
MODULES = sorted(
    (source, path)
    for source in (ROOT / "core/src", *ROOT.glob("plugins/*/src"))
    for path in source.rglob("*.py")
    if "_compat" in path.with_suffix("").parts and path.stem != "__init__"
)
# These are words of programs that run only with a phone, so no test here can check them against the real thing.
NEED_A_PHONE = {"ADB_NO_PERMISSIONS", "ADB_NO_SERIAL", "EXTRA_INFERENCE"}


def defined_names(path):
    names = set()
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names.update(node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return {name for name in names if not name.startswith("_")}


def used_names(module, path):
    """Return the attributes that a test file reads from ``module``, under whichever name it imports that."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imports = [(node.module, item) for node in nodes if isinstance(node, ast.ImportFrom) for item in node.names]
    aliases = {item.asname or item.name for package, item in imports if f"{package}.{item.name}" == module}
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in aliases}


@pytest.mark.parametrize(("source", "path"), MODULES, ids=[str(path.relative_to(source)) for source, path in MODULES])
def test_each_name_has_a_test(source, path):
    module = ".".join(path.relative_to(source).with_suffix("").parts)
    files = [*ROOT.glob("core/tests/compat/test_*.py"), *ROOT.glob("plugins/*/tests/test_*_compat.py")]
    assert defined_names(path).difference(NEED_A_PHONE, *(used_names(module, file) for file in files)) == set()
