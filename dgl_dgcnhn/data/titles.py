"""Reads the titles in a table of items."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data.columns import candidates, normalize
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.sources import column_names, read_events
from dgl_dgcnhn.errors import UserError

_TITLES = ("title", "name", "description", "label")  # the likeliest first; each may end a longer name


def read_titles(path: Path, items: Iterable[str], config: DataConfig, column: str | None) -> dict[str, str]:
    """Of those `items` that it has, by id as text. `config` is that of the log, whose item column it may share."""
    plain = DataConfig(encoding=config.encoding)
    names = column_names(path, plain.model_copy(update={"user_column": "id"}))
    found = candidates(names, "item", config) or candidates(names, "item", plain) or [0]
    others = [name for at, name in enumerate(names) if at != found[0]]
    usual = [name for ending in _TITLES for name in others if normalize(name).endswith(ending)]
    if column not in others and (column or not usual):
        wanted = f"column {column!r}" if column else "title column with a usual name"
        raise UserError(f"{path} has no {wanted}; its columns are {', '.join(map(repr, names))}. Use --title-column.")
    # The reader of logs does the rest, with the ids in place of users and the titles in place of items.
    as_log = plain.model_copy(update={"user_column": names[found[0]], "item_column": column or usual[0]})
    text = pa.large_string()
    table = read_events(path, as_log, Reading())["train"].cast(pa.schema({"user": text, "item": text}))
    table = table.filter(pc.is_in(table["user"], pa.array(items, text)))
    return dict(zip(reversed(table["user"].to_pylist()), reversed(table["item"].to_pylist()), strict=True))
