"""Fills the templates."""

import json
import re
from importlib.resources import files
from typing import Any

_JSON_WIDTH = 110


def fill(template: str, name: str, /, **parts: object) -> str:
    """Replaces each @word@ in a template. @name@ and @NAME@ are the export's name. An empty part takes its line."""
    text = (files("tilewright.export") / "templates" / template).read_text(encoding="utf-8")
    values = {"name": name, "NAME": name.upper()} | {word: str(part).removesuffix("\n") for word, part in parts.items()}
    text = re.sub(r"^ *@(\w+)@\n", lambda found: found[0] if values[found[1]] else "", text, flags=re.MULTILINE)
    return re.sub(r"@(\w+)@", lambda found: values[found[1]], text)


def as_json(content: Any, indent: str = "") -> str:
    """With whatever fits on one line left on one line."""
    flat, inner = json.dumps(content, allow_nan=False), indent + "  "
    if len(indent) + len(flat) <= _JSON_WIDTH or not isinstance(content, dict | list):
        return flat
    if isinstance(content, list):
        return "[\n" + ",\n".join(inner + as_json(each, inner) for each in content) + f"\n{indent}]"
    entries = (f"{inner}{json.dumps(key)}: {as_json(value, inner)}" for key, value in content.items())
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"
