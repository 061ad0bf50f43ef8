"""Writes the tables of docs/configuration.md from the settings' descriptions: `make docs`."""

import ast
import inspect
import re
from itertools import pairwise
from pathlib import Path

from dgl_dgcnhn.recommender.settings import Config
from dgl_dgcnhn.recommender.terms.blend import TERMS

PAGE = Path(__file__).with_name("configuration.md")
_HEAD = "| key | default | meaning |\n| --- | --- | --- |\n"


def _descriptions(section: type) -> dict[str, str]:
    """Returns the text below each field of the class, and of its bases."""
    own = (base for base in section.__mro__ if base.__module__.startswith("dgl_dgcnhn"))
    bodies = (ast.parse(inspect.getsource(base)).body[0] for base in own)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for body in bodies
        if isinstance(body, ast.ClassDef)
        for field, text in pairwise(body.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _as_typed(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return "null" if value is None else f"{value:g}" if isinstance(value, float) else str(value).lower()


def with_current_tables(page: str) -> str:
    """Fails for a setting without a description, and for a section without a table."""
    config = Config()
    for name, section in config:
        classes = [term.Settings for term in TERMS] if name == "blend" else [type(section)]
        meaning = {key: text for each in classes for key, text in _descriptions(each).items()}
        defaults = config.model_dump()[name].items()
        rows = "".join(f"| `{name}.{key}` | {_as_typed(value)} | {meaning[key]} |\n" for key, value in defaults)
        (table,) = re.findall(rf"{re.escape(_HEAD)}(?:\| `{name}\..*\n)+", page)
        page = page.replace(table, _HEAD + rows)
    return page


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
