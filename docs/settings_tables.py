"""Writes the tables of docs/configuration.md from the descriptions in config.py: `make docs`."""

import ast
import re
from itertools import pairwise
from pathlib import Path

from dgl_dgcnhn import config

PAGE = Path(__file__).with_name("configuration.md")
_HEAD = "| key | default | meaning |\n| --- | --- | --- |\n"


def _descriptions(section: type) -> dict[str, str]:
    classes = (node for node in ast.parse(Path(config.__file__).read_bytes()).body if isinstance(node, ast.ClassDef))
    body = next(node for node in classes if node.name == section.__name__).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _as_typed(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return "null" if value is None else f"{value:g}" if isinstance(value, float) else str(value).lower()


def with_current_tables(page: str) -> str:
    """Fails for a setting without a description, and for a section without a table."""
    for name, section in config.Config():
        meaning = _descriptions(type(section))
        defaults = section.model_dump().items()
        rows = "".join(f"| `{name}.{key}` | {_as_typed(value)} | {meaning[key]} |\n" for key, value in defaults)
        (table,) = re.findall(rf"{re.escape(_HEAD)}(?:\| `{name}\..*\n)+", page)
        page = page.replace(table, _HEAD + rows)
    return page


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
