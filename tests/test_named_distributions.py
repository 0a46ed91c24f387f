"""No text in the sources builds a plugin's name, names one that does not exist, or asks an index for one of ours."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PLUGINS = {path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml")}
# These name the distribution that `etx new-plugin` itself writes.
SCAFFOLD = ("etx_plugin_devkit/scaffold.py", "etx_plugin_devkit/commands.py", "etx_plugin_devkit/template/")


def faults(source):
    """Yield the faulty texts. A text ends where an f-string's field begins, so a name that is built is empty."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = set(re.findall(r"(?:etx-plugin-|\./plugins/)(\w*)", node.value))
            if names - PLUGINS or re.search(r"""\binstall (-\S+ )*["']?etx\b""", node.value, re.IGNORECASE):
                yield node.value


def test_the_sources_name_only_plugins_that_exist():
    paths = [path for pattern in ("core/src/**/*.py", "plugins/*/src/**/*.py") for path in ROOT.glob(pattern)]
    checked = [path for path in paths if not any(part in path.as_posix() for part in SCAFFOLD)]
    assert checked
    assert [(path.name, text) for path in checked for text in faults(path.read_text())] == []


def test_each_kind_of_fault_is_seen():
    for source in ('f"etx-plugin-{prefix}"', '"See etx-plugin-qnn."', '"pip install -U etx-core"', '"./plugins/" + x'):
        assert list(faults(source)), source
    assert not list(faults('"pip install ./plugins/arm"'))
