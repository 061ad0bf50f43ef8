"""Reads a table of items: their titles, or their features."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data import values
from dgl_dgcnhn.data.files.columns import candidates, normalize
from dgl_dgcnhn.data.files.folders import refuse_table_formats
from dgl_dgcnhn.data.files.layout import recognize
from dgl_dgcnhn.data.files.records import read_json
from dgl_dgcnhn.data.files.text import read_text
from dgl_dgcnhn.data.sources import check_readable, explaining, is_parquet
from dgl_dgcnhn.errors import UserError, first_line

_TEXT = pa.large_string()
_TITLES = ("title", "name", "description", "label")  # the likeliest first; each may end a longer name


@dataclass(frozen=True)
class Catalogue:
    """A row for each row of the file, so an item may have several."""

    ids: pa.ChunkedArray  # as text
    id_column: str
    columns: dict[str, pa.ChunkedArray]  # as text, with | between the values of a list
    dropped: Counter[str]


def _as_text(value: Any) -> str | None:
    if isinstance(value, list | tuple | dict):
        return "|".join(filter(None, map(_as_text, value.values() if isinstance(value, dict) else value)))
    return None if value is None else str(value)


def _every(names: Sequence[str]) -> dict[str, int]:
    """A column without a name is a data frame's index, or follows a closing delimiter."""
    return {name: at for at, name in enumerate(names) if name}


def _read_file(path: Path, config: DataConfig, known: pa.Array, dropped: Counter[str]) -> list[pa.Table]:
    check_readable(path)
    refuse_table_formats(path)
    if path.is_dir() or is_parquet(path, config):
        return [pq.read_table(path)]
    if (layout := recognize(path, config, of_items=True)) is None:
        return []
    if layout.kind == "jsonl":
        return list(read_json(path, config, _every, _as_text))
    if layout.guessed and (layout.names[0].isdigit() or pc.index(known, layout.names[0]).as_py() >= 0):
        names = tuple(f"column {number}" for number in range(1, len(layout.names) + 1))
        layout = replace(layout, names=names, skip=layout.skip - 1)
    return list(read_text(path, layout, config, _every, dropped))


def _as_table(source: Any, config: DataConfig, known: pa.Array, dropped: Counter[str]) -> pa.Table:
    if not isinstance(source, str | Path):
        try:
            return pa.table(source)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"Can't read the items ({first_line(error)}). Pass a path, a table or a DataFrame."
            ) from None
    if not Path(source).exists():
        raise UserError(f"{source} does not exist. Give a table with the items' ids, and a column for each feature.")
    with explaining(Path(source), config):
        tables = _read_file(Path(source), config, known, dropped)
    return pa.concat_tables(tables) if tables else pa.table({})


def _text_column(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    column = values.plain(column)
    if not pa.types.is_nested(column.type):
        return values.without_placeholders(column.cast(_TEXT))
    if pa.types.is_floating(getattr(column.type, "value_type", pa.null())):
        raise UserError(f"The items' column {name!r} holds vectors, which are not read. Give their source, or drop it.")
    return pa.chunked_array([list(map(_as_text, column.to_pylist()))], _TEXT)


def read_catalogue(source: Any, of_log: DataConfig, known: pa.Array) -> Catalogue:
    """It may share its item column and encoding with the log, whose item ids are `known`."""
    plain = DataConfig(encoding=of_log.encoding, user_column="id")
    config = plain.model_copy(update={"item_column": of_log.item_column})
    dropped = Counter[str]()
    table = _as_table(source, config, known.cast(_TEXT), dropped)
    names = table.column_names
    what = source if isinstance(source, str | Path) else "The table of items"
    if len(names) < 2 or not len(table):
        raise UserError(
            f"{what} says nothing of any item. Give rows of an item's id and its features, as in 7,red|wool"
        )
    found = candidates(names, "item", config) or candidates(names, "item", plain) or candidates(names, "user", plain)
    at = found[0] if found else 0
    try:
        ids = values.as_ids(values.plain(table[at]), "item", str(what)).cast(_TEXT)
        others = [name for name in names if name != names[at] and not name.startswith("__index_level_")]
        columns = {name: _text_column(name, table[name]) for name in others}
    except (pa.ArrowException, KeyError) as error:
        raise UserError(f"Can't read {what}: {first_line(error)}. Export text, numbers or lists.") from None
    del table
    named = pc.invert(values.is_blank(ids))
    if nameless := len(ids) - pc.sum(named).as_py():
        dropped["missing item"] += nameless
        ids = ids.filter(named)
        columns = {name: column.filter(named) for name, column in columns.items()}
    pa.default_memory_pool().release_unused()
    return Catalogue(ids, names[at], columns, +dropped)


def read_titles(path: Path, items: Iterable[str], config: DataConfig, column: str | None) -> dict[str, str]:
    """Of those `items` that it has, by id as text."""
    asked = pa.array(items, _TEXT)
    catalogue = read_catalogue(path, config, wanted := values.canonical_ids(asked))
    usual = [name for ending in _TITLES for name in catalogue.columns if normalize(name).endswith(ending)]
    if column not in catalogue.columns and (column or not usual):
        missing = f"column {column!r}" if column else "title column with a usual name"
        names = ", ".join(map(repr, [catalogue.id_column, *catalogue.columns]))
        raise UserError(f"{path} has no {missing}; its columns are {names}. Use --title-column.")
    table = pa.table({"id": catalogue.ids, "title": catalogue.columns[column or usual[0]]}).drop_null()
    titles = table["title"].take(pc.index_in(wanted, table["id"].combine_chunks()))
    return {item: title for item, title in zip(asked.to_pylist(), titles.to_pylist(), strict=True) if title is not None}
