"""Fill the templates. Whatever comes from a model goes through a filter of ``names``."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import jinja2

from etx_plugin_deploy.bundle import names

TEMPLATES = Path(__file__).with_name("templates")


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "c_string": names.c_string,
        "kotlin_string": names.kotlin_string,
        "code": lambda value: names.markdown_code(value if isinstance(value, str) else json.dumps(value)),
        "type_name": names.type_name,
        "aligned": lambda size: -(-size // 16) * 16,
    }
    return environment.get_template(f"{template}.jinja").render(**values)
