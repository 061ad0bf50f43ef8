"""Reads the files behind a DATA argument, or an in-memory table, into tables of events."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import scipy.sparse

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.data import feedback, values
from dgl_dgcnhn.data.baskets import BASKET, as_codes
from dgl_dgcnhn.data.demo import demo_events
from dgl_dgcnhn.data.event_types import as_kinds
from dgl_dgcnhn.data.files.columns import find_columns, normalize, roles_needed
from dgl_dgcnhn.data.files.folders import ALL, find_files, path_keys
from dgl_dgcnhn.data.files.layout import COMPRESSED, UNREADABLE, FileLayout, plain_suffix, recognize
from dgl_dgcnhn.data.files.reading import Reading
from dgl_dgcnhn.data.files.records import Choose
from dgl_dgcnhn.data.files.text import read_text
from dgl_dgcnhn.data.ids import is_forgotten
from dgl_dgcnhn.data.ratings import as_ratings
from dgl_dgcnhn.data.rivals import check_losses, settled
from dgl_dgcnhn.errors import NoEvents, UserError, first_line
from dgl_dgcnhn.store.dataset import SPLITS
from dgl_dgcnhn.store.files import local_path

MAX_ROWS = 2**31 - 1


def _check_size(rows: int, source: object) -> None:
    if rows > MAX_ROWS:
        raise UserError(f"{source} holds at least {rows:,} rows, past the limit of {MAX_ROWS:,}. Use a shorter period.")


@contextmanager
def explaining(path: Path, config: DataConfig) -> Iterator[None]:
    try:
        yield
    except (MemoryError, UnicodeEncodeError):  # the second is about the file's name
        raise
    except (UnicodeError, OSError, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise UserError(
                f"{path} is not {config.encoding} text. If it is damaged, export it again; "
                "otherwise name its encoding, as in --set data.encoding=cp1252"
            ) from None
        raise UserError(f"Can't read {path}: {first_line(error)}. Check the file, or export it again.") from None


def check_readable(path: Path) -> None:
    if plain_suffix(path) in UNREADABLE:
        raise UserError(
            f"{path} is a {plain_suffix(path)} file, which is not read. Unpack it or export it as CSV or Parquet; "
            f"text may be compressed as {', '.join(COMPRESSED)}."
        )


def is_parquet(path: Path, config: DataConfig) -> bool:
    if config.format != "auto":
        return config.format == "parquet"
    with open(path, "rb") as file:
        return plain_suffix(path) in (".parquet", ".pq") or file.read(5) == b"PAR1\x15"


def _stated_rows(path: Path, config: DataConfig) -> int:
    """Only Parquet tells before it is read."""
    with explaining(path, config):
        return pq.read_metadata(path).num_rows if is_parquet(path, config) else 0


def _parquet(path: Path, choose: Choose) -> pa.Table:
    file = pq.ParquetFile(path, page_checksum_verification=True)
    names = {role: file.schema_arrow.names[at] for role, at in choose(file.schema_arrow.names).items()}
    return file.read(list(set(names.values()))).select(list(names.values())).rename_columns(list(names))


def _drop(table: pa.Table, mask: pa.ChunkedArray, reason: str, dropped: Counter[str]) -> pa.Table:
    count = pc.sum(mask).as_py() or 0
    dropped[reason] += count
    return table.filter(pc.invert(mask)) if count else table


def _unquoted(table: pa.Table, config: DataConfig) -> pa.Table:
    return (
        table if config.literal_ids else pa.table([values.unquoted(values.plain(x)) for x in table], table.column_names)
    )


def _typed(table: pa.Table, config: DataConfig, source: str, reading: Reading) -> pa.Table:
    """Returns each role's column as ids, numbers or kinds of events."""
    columns = {}
    for role in table.column_names:
        column = values.plain(table[role])
        is_id = role in ("user", "item")
        columns[role] = values.as_ids(column, role, source) if is_id else values.without_placeholders(column)
    if "rating" in columns:
        is_certain = "rating" in roles_needed(config) or "rating_scale" in config.conventions
        columns["rating"] = as_ratings(columns["rating"], source, is_certain)
    decimal = config.decimal or (config.conventions | reading.conventions).get("decimal")
    if "quantity" in columns:
        columns["quantity"] = values.as_quantities(columns["quantity"], decimal)
    if BASKET in columns:
        columns[BASKET] = as_codes(columns[BASKET])
    for role in {"kind", "status"} & set(columns):
        columns[role] = as_kinds(columns[role])
    if config.event_weights and config.negative_feedback:
        columns["kind"] = as_kinds(columns["weight"], config.event_weights)
    if config.event_weights:
        columns["weight"] = values.weights_of_types(columns["weight"], config.event_weights)
    elif "weight" in columns:
        weights = values.as_weights(columns["weight"], decimal, source)
        columns["weight"] = weights.values
        reading.conventions |= {"decimal": weights.decimal} if weights.decimal else {}
    return pa.table(columns)


def _clean(table: pa.Table, config: DataConfig, source: str, reading: Reading) -> pa.Table:
    """Returns the rows that have the values which they need, typed."""
    dropped = reading.dropped
    table = _typed(table, config, source, reading)
    no_ids = pc.and_(values.is_blank(table["user"]), values.is_blank(table["item"]))
    table = _drop(table, no_ids, "empty row", dropped)
    for role in ("user", "item") if config.min_rating is None else ("user", "item", "rating"):
        missing = values.is_blank(table[role])
        if role == "rating" and "kind" in table.column_names:
            missing = pc.and_(missing, pc.greater_equal(table["kind"], 0))  # a refund needs no rating to count
        table = _drop(table, missing, f"missing {role}", dropped)
    if config.has_weights:
        unusable = pc.is_null(table["weight"])
        if "kind" in table.column_names:
            unusable = pc.and_(unusable, pc.greater_equal(table["kind"], 0))  # nor a weight
        reason = "type not in data.event_weights" if config.event_weights else "missing weight"
        table = _drop(table, unusable, reason, dropped)
        if not config.negative_feedback:
            table = _drop(table, pc.less(table["weight"], 0), "weight below 0", dropped)
    if config.min_rating is not None and not config.negative_feedback:
        table = _drop(table, pc.less(table["rating"], config.min_rating), "rating under data.min_rating", dropped)
    return table


def _concatenate(tables: Iterable[pa.Table]) -> pa.Table:
    """Where files disagree on a column's type, text holds them all. A column that a file lacks is missing there."""
    tables = list(tables)
    tables = [table for table in tables if len(table)] or tables
    kinds: dict[str, set[pa.DataType]] = {}
    for field in (field for table in tables for field in table.schema):
        kinds.setdefault(field.name, set()).add(field.type)
    common = {role: found.pop() if len(found) == 1 else pa.large_string() for role, found in kinds.items()}
    alike = (table.cast(pa.schema({role: common[role] for role in table.column_names})) for table in tables)
    return pa.concat_tables(alike, promote_options="default")


def no_events(what: object, reading: Reading) -> NoEvents:
    reasons = ", ".join(f"{count} with {reason}" for reason, count in (+reading.dropped).items())
    detail = f" (rows dropped: {reasons})" if reasons else ""
    return NoEvents(f"{what} is empty: it holds no interactions{detail}. Check the export and the settings.")


class _Reader:
    def __init__(self, source: Path, config: DataConfig, reading: Reading) -> None:
        self.source = source
        self.config = config
        self.reading = reading
        self.rows = 0
        self.lists: dict[str, str] = {}  # by suffix, the delimiter of the adjacency lists so far
        self.headers: dict[frozenset[str], Path] = {}

    def _layout(self, path: Path, split: bool) -> FileLayout | None:
        config = self.config
        suffix = plain_suffix(path)
        # A test file with the same number of items on each line is ambiguous alone, but not beside its train file.
        if split and suffix in self.lists:
            config = config.model_copy(update={"format": "adjacency", "delimiter": self.lists[suffix]})
        if (layout := recognize(path, config, split)) is None:
            return None
        if layout.kind == "adjacency":
            self.lists[suffix] = layout.delimiter
            self.reading.took(["the first field", "the other fields"], {"user": 0, "item": 1})
        if layout.guessed:
            self.reading.warnings.append(
                f"a file has no header, and is read as {','.join(layout.names)}. If not, set data.columns."
            )
        self.headers.setdefault(frozenset(map(normalize, layout.names)), path)
        if len(self.headers) > 1:
            first, second = self.headers.values()
            raise UserError(
                f"{first} and {second} have different columns, so they are not one table. Name the file to read."
            )
        return layout

    def _tables(self, path: Path, split: bool) -> Iterator[pa.Table]:
        check_readable(path)
        keys = path_keys(path)
        constants = {}
        chosen = {}

        def choose(stored: Sequence[str]) -> dict[str, int]:
            names = [*stored, *(key for key in keys if key not in stored)]
            try:
                found = find_columns(stored, self.config, str(path))
            except UserError:
                found = find_columns(names, self.config, str(path))
            self.reading.took(names, found)
            chosen.update({role: names[at] for role, at in found.items()})
            constants.update({role: keys[names[at]] for role, at in found.items() if at >= len(stored)})
            return {role: at for role, at in found.items() if at < len(stored)}

        tables: Iterable[pa.Table] = ()
        if is_parquet(path, self.config):
            tables = [_parquet(path, choose)]
        elif layout := self._layout(path, split):
            tables = read_text(path, layout, self.config, choose, self.reading.dropped)
        for table in tables:
            self.rows += len(table)
            _check_size(self.rows, self.source)
            table = table if keys else _unquoted(table, self.config)  # a partition may hold one id, as it is
            for role, value in constants.items():
                table = table.append_column(role, pa.repeat(pa.scalar(value, pa.large_string()), len(table)))
            table = settled(table, chosen, self.config, self.reading, str(path))
            yield _clean(table, self.config, str(path), self.reading)

    def read(self, files: list[Path], split: bool) -> pa.Table:
        tables: list[pa.Table] = []
        self.headers.clear()
        for file in files:
            with explaining(file, self.config):
                tables += self._tables(file, split)
        if not any(len(table) for table in tables):
            check_losses(0, self.config, self.reading, self.source)
            raise no_events(self.source if files[1:] else files[0], self.reading)
        return _concatenate(tables)


def _from_matrix(matrix: Any, config: DataConfig, dropped: Counter[str]) -> pa.Table:
    """Its values are ratings if there is a `data.min_rating`. Otherwise one below 0 is a dislike, as in other tools."""
    numbers = matrix.data.astype(np.float64)
    columns = {"user": matrix.row, "item": matrix.col}
    kept = numbers > 0
    if config.min_rating is not None:
        kept = numbers != 0
    elif config.negative_feedback:
        kept |= numbers < 0
    if "rating" in roles_needed(config) or config.has_weights:
        columns["rating"] = numbers
    if config.min_rating is None and np.any(numbers < 0):
        columns["event"] = pa.array(["", "dislike"]).take((numbers < 0).astype(np.int8))
    dropped["value not above 0"] += int(np.sum(~kept))
    return pa.table(columns).filter(kept)


def _of_series(series: Any) -> pa.Array:
    import pandas as pd

    if series.dtype == object:
        is_plain = not pd.api.types.infer_dtype(series).startswith(("mixed", "unknown"))
        series = (series if is_plain else series.map(values.as_text, na_action="ignore")).astype("string")
    return pa.array(series, from_pandas=True)


def _from_memory(data: Any, config: DataConfig, reading: Reading) -> pa.Table:
    kind = "the matrix" if scipy.sparse.issparse(data) else "the table"
    if isinstance(data, Mapping):
        import pandas as pd

        data = pd.DataFrame({name: pd.Series(values.as_python(column)) for name, column in data.items()})
    is_frame = hasattr(data, "iloc")
    try:
        if not is_frame:
            data = _from_matrix(data.tocoo(), config, reading.dropped) if kind == "the matrix" else pa.table(data)
        elif any(name not in (None, *data.columns) for name in data.index.names):
            data = data.reset_index(allow_duplicates=True)
        _check_size(len(data), kind.capitalize())
        names = list(map(str, data.columns)) if is_frame else data.column_names
        reading.took(names, found := find_columns(names, config, "the DataFrame" if is_frame else kind))
        # The other columns need not be convertible.
        table = pa.table({role: _of_series(data.iloc[:, at]) if is_frame else data[at] for role, at in found.items()})
        return settled(_unquoted(table, config), {role: names[at] for role, at in found.items()}, config, reading, kind)
    except UserError:
        raise
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"Can't read a {type(data).__name__} ({first_line(error)}). "
            "Pass a path, an Arrow table, a DataFrame or a SciPy sparse matrix."
        ) from None


def _read_splits(data: Any, config: DataConfig, reading: Reading) -> dict[str, pa.Table]:
    """Returns a table for "train", and for each other split that DATA fixes."""
    if not isinstance(data, str | Path) or data == "demo":
        table = _from_memory(demo_events() if isinstance(data, str) else data, config, reading)
        table = _clean(table, config, "the table", reading)
        if not len(table):
            check_losses(0, config, reading, "the table")
            raise NoEvents(f"The table is empty: no row has a usable {' and '.join(roles_needed(config))}. Check it.")
        return {"train": table}
    found = find_files(local_path(data), reading)
    reader = _Reader(Path(data), config, reading)
    _check_size(sum(_stated_rows(file, config) for files in found.values() for file in files), data)
    return {"train" if split == ALL else split: reader.read(files, split != ALL) for split, files in found.items()}


def read_events(data: Any, config: DataConfig, reading: Reading) -> pa.Table:
    """Returns the columns user, item, split and `feedback.CHANGE`, and time and weight if the settings use them.

    A row's split is the place in SPLITS of its file's. Only a row that is no like may lack its time.
    """
    table = _concatenate(
        rows.append_column("split", pa.repeat(pa.scalar(SPLITS.index(name), pa.int8()), len(rows)))
        for name, rows in _read_splits(data, config, reading).items()
    )
    if config.forgotten:
        table = _drop(table, is_forgotten(table["user"], config.forgotten), "forgotten user", reading.dropped)
    for role in ("rating", "quantity"):
        if role in table.column_names and table[role].null_count == len(table):
            reading.pass_over(role)
            table = table.drop_columns(role)
    table = feedback.judged(table, config, reading)
    if "time" in table.column_names and config.uses_times:
        timeless = pc.and_(pc.is_null(table["time"]), pc.equal(table[feedback.CHANGE], feedback.LIKE))
        table = _drop(table, timeless, "missing time", reading.dropped)
    elif "time" in table.column_names:
        table = table.drop_columns("time")
    likes = np.sum(table[feedback.CHANGE].to_numpy() == feedback.LIKE)  # the other rows count as dropped
    check_losses(int(likes), config, reading, data if isinstance(data, str | Path) else "the table")
    return table
