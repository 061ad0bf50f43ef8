"""Reads the files behind a DATA argument, or an in-memory table, into tables of events."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import scipy.sparse

from dgl_dgcnhn.data import feedback, values
from dgl_dgcnhn.data.baskets import BASKET, as_codes
from dgl_dgcnhn.data.demo import demo_events
from dgl_dgcnhn.data.event_types import Kind, kind_of, read_types, type_names
from dgl_dgcnhn.data.feedback import as_ratings
from dgl_dgcnhn.data.files.columns import FLAG, find_columns, roles_needed, roles_of
from dgl_dgcnhn.data.files.folders import ALL, find_files, name_of, path_keys, paths_in
from dgl_dgcnhn.data.files.layout import COMPRESSED, UNREADABLE, FileLayout, plain_suffix, recognize
from dgl_dgcnhn.data.files.records import Choose, read_records
from dgl_dgcnhn.data.files.text import read_text
from dgl_dgcnhn.data.flags import as_flags
from dgl_dgcnhn.data.graphs import edges_of, is_graph, is_graph_file, load_graph
from dgl_dgcnhn.data.histories import with_histories
from dgl_dgcnhn.data.ids import is_forgotten
from dgl_dgcnhn.data.pairs import SECONDS, TYPE
from dgl_dgcnhn.data.period import OUTSIDE, Days, days_of_files
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.rivals import check_losses, settled
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.summary import NODE_TYPES, SPLITS
from dgl_dgcnhn.data.target import types_of, with_settled_target
from dgl_dgcnhn.data.times import Times, read_times
from dgl_dgcnhn.errors import NoEvents, NoTimes, UserError, first_line
from dgl_dgcnhn.storage.locations import Location, local_copy

log = logging.getLogger(__name__)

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
    if config.format != "auto" and not config.is_later:
        return config.format == "parquet"
    with open(path, "rb") as file:
        return plain_suffix(path) in (".parquet", ".pq") or file.read(5) == b"PAR1\x15"


def _stated_rows(path: Location, config: DataConfig) -> int:
    """Only Parquet on a disk tells before it is read."""
    if not isinstance(path, Path):
        return 0
    with explaining(path, config):
        return pq.read_metadata(path).num_rows if is_parquet(path, config) else 0


def _nested_names(field: pa.Field) -> list[str]:
    """Returns its name, or those of the values in it, such as `properties.product_id`."""
    kind = field.type.value_type if hasattr(field.type, "value_type") else field.type
    if not pa.types.is_struct(kind):
        return [field.name]
    return [f"{field.name}.{name}" for inner in kind for name in _nested_names(inner)]


def _of_arrow(schema: pa.Schema, read: Callable[[list[str]], pa.Table], choose: Choose) -> Iterator[pa.Table]:
    """Yields the roles' columns. `read` returns the columns of those names."""
    tops, names = zip(*((field.name, name) for field in schema for name in _nested_names(field)), strict=True)
    found = choose(names)
    table = read(list({tops[at] for at in found.values()}))
    if all(names[at] == tops[at] for at in found.values()):
        yield pa.table({role: table[names[at]] for role, at in found.items()})
    else:
        records = (record for batch in table.to_batches(10_000) for record in batch.to_pylist())
        paths = {role: (tops[at], *names[at].removeprefix(tops[at]).split(".")[1:]) for role, at in found.items()}
        yield from read_records(records, choose, paths)


def _drop(table: pa.Table, mask: pa.ChunkedArray, reason: str, dropped: Counter[str]) -> pa.Table:
    count = pc.sum(mask).as_py() or 0
    dropped[reason] += count
    return table.filter(pc.invert(mask)) if count else table


def _typed(table: pa.Table, config: DataConfig, source: str, reading: Reading) -> pa.Table:
    """Returns one column for each role but the time, as ids, numbers or kinds of events.

    A weight is the `amount` in `data.weight_column`, times that of the event's type.
    """
    for role in ("user", "item", "event"):
        table = settled(table, role, config, reading, source)
    if "weight" in table.column_names and reading.names["weight"] in reading.columns.get("event", ()):
        table = table.drop_columns("weight")
        reading.pass_over("weight")
    decimal = config.decimal or (config.conventions | reading.conventions).get("decimal")
    columns = {}
    for role in table.column_names:
        column = values.plain(table[role])
        column = values.as_ids(column, role, source) if role in NODE_TYPES else values.without_placeholders(column)
        if role == "rating":
            column = as_ratings(column, source, role in roles_needed(config) or "rating_scale" in config.conventions)
        elif role in ("quantity", "step"):
            column = values.as_quantities(column, decimal)
        elif role == BASKET:
            column = as_codes(column)
        elif role == "status":
            names = type_names(column)
            void = [name for name in names.unique().drop_null().to_pylist() if kind_of(name) == Kind.RETURN]
            column = pc.is_in(names, pa.array(void, names.type))
        elif role.startswith(FLAG):
            column = as_flags(column)
        columns[role] = column
    if "weight" in columns:
        weights = values.as_weights(columns["weight"], decimal, source)
        columns["amount"] = columns["weight"] = weights.values
        reading.conventions |= {"decimal": weights.decimal} if weights.decimal else {}
    if "event" in columns:
        if config.target_event or config.finds_target:
            columns[TYPE] = types_of(columns["event"], config)
        columns |= read_types(columns.pop("event"), config, reading)
    if config.event_weights and "amount" in columns:
        product = pc.multiply(columns["weight"], columns["amount"].fill_null(1))
        columns["weight"] = pc.if_else(pc.less(columns["weight"], 0), columns["weight"], product)
    return pa.table(columns)


def _clean(table: pa.Table, config: DataConfig, source: str, reading: Reading, unquote: bool = True) -> pa.Table:
    """Returns the rows that have the values which they need, typed."""
    dropped = reading.dropped
    if unquote and not config.literal_ids:
        table = pa.table([values.unquoted(values.plain(column)) for column in table], table.column_names)
    table = _typed(table, config, source, reading)
    no_ids = pc.and_(values.is_blank(table["user"]), values.is_blank(table["item"]))
    table = _drop(table, no_ids, "empty row", dropped)
    reasons = {"user": "missing user", "item": "missing item"}
    reasons |= {} if config.min_rating is None else {"rating": "missing rating"}
    if config.has_weights:
        reasons["weight"] = "type not in data.event_weights" if config.event_weights else "missing weight"
    for role, reason in reasons.items():
        missing = values.is_blank(table[role])
        if role not in NODE_TYPES and "kind" in table.column_names:  # a refund needs no rating or weight to count
            missing = pc.and_(missing, pc.greater_equal(table["kind"], 0))
        table = _drop(table, missing, reason, dropped)
    if config.has_weights and not config.negative_feedback:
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
    def __init__(self, source: str, config: DataConfig, reading: Reading) -> None:
        self.source = source
        self.config = config
        self.reading = reading
        self.rows = 0
        self.lists: dict[str, str] = {}  # by suffix, the delimiter of the adjacency lists so far
        self.headers: dict[frozenset[str], Location] = {}

    def _layout(self, path: Path, original: Location, split: bool) -> FileLayout | None:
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
        self.headers.setdefault(frozenset(map(values.normalize, layout.names)), original)
        if len(self.headers) > 1:
            first, second = self.headers.values()
            raise UserError(
                f"{first} and {second} have different columns, so they are not one table. Name the file to read."
            )
        return layout

    def _tables(self, path: Path, original: Location, split: bool) -> Iterator[pa.Table]:
        """`path` is a local copy of the `original`."""
        check_readable(path)
        keys = path_keys(original)
        constants = {}

        def choose(stored: Sequence[str]) -> dict[str, int]:
            filled = roles_of(stored, self.config)
            names = [*stored, *(key for key in keys if key not in stored and not roles_of([key], self.config) & filled)]
            found = find_columns(names, self.config, str(path))
            self.reading.took(names, found)
            constants.update({role: keys[names[at]] for role, at in found.items() if at >= len(stored)})
            return {role: at for role, at in found.items() if at < len(stored)}

        tables: Iterable[pa.Table] = ()
        if is_graph_file(path):
            edges = edges_of(load_graph(path), self.config, self.reading)
            tables = _of_arrow(edges.schema, edges.select, choose)
        elif is_parquet(path, self.config):
            file = pq.ParquetFile(path, page_checksum_verification=True)
            tables = _of_arrow(file.schema_arrow, file.read, choose)
        elif layout := self._layout(path, original, split):
            tables = read_text(path, layout, self.config, choose, self.reading.dropped)
        for table in tables:
            self.rows += len(table)
            _check_size(self.rows, self.source)
            for role, value in constants.items():
                table = table.append_column(role, pa.repeat(pa.scalar(value, pa.large_string()), len(table)))
            # A partition may hold one id, as it is.
            yield _clean(table, self.config, str(path), self.reading, unquote=not keys)

    def read(self, files: list[Location], split: bool) -> pa.Table:
        tables: list[pa.Table] = []
        self.headers.clear()
        for file in files:
            with local_copy(file) as copy, explaining(copy, self.config):
                tables += self._tables(copy, file, split)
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


def _of_series(series: Any, role: str) -> pa.Array:
    import pandas as pd

    if series.dtype == object:
        is_plain = not pd.api.types.infer_dtype(series).startswith(("mixed", "unknown"))
        series = series if is_plain else series.map(lambda cell: values.as_cell(cell, role), na_action="ignore")
        series = series.astype("string")
    return pa.array(series, from_pandas=True)


def _of_frame(frame: Any, choose: Choose) -> Iterator[pa.Table]:
    if any(name not in (None, *frame.columns) for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    if any(isinstance(cell, dict) for row in frame[:10].to_numpy() for cell in row):
        yield from read_records(frame.astype(object).where(frame.notna(), None).to_dict("records"), choose)
    else:  # the other columns need not be convertible
        found = choose(list(map(str, frame.columns)))
        yield pa.table({role: _of_series(frame.iloc[:, at], role) for role, at in found.items()})


def _from_memory(data: Any, config: DataConfig, reading: Reading) -> pa.Table:
    if is_graph(data):
        data = edges_of(data, config, reading)
    if isinstance(data, Mapping):
        import pandas as pd

        data = pd.DataFrame({name: pd.Series(values.as_python(column)) for name, column in data.items()})
    is_matrix = scipy.sparse.issparse(data)
    is_frame = hasattr(data, "iloc")
    source = "the matrix" if is_matrix else "the DataFrame" if is_frame else "the table"

    def choose(names: Sequence[str]) -> dict[str, int]:
        _check_size(len(data), source.capitalize())
        reading.took(names, found := find_columns(names, config, source))
        return found

    try:
        if not is_frame:
            data = _from_matrix(data.tocoo(), config, reading.dropped) if is_matrix else pa.table(data)
        tables = list(_of_frame(data, choose) if is_frame else _of_arrow(data.schema, data.select, choose))
    except UserError:
        raise
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise UserError(
            f"Can't read a {type(data).__name__} ({first_line(error)}). "
            "Pass a path, an Arrow table, a DataFrame, a DGL graph or a SciPy sparse matrix."
        ) from None
    return _concatenate(_clean(table, config, source, reading) for table in tables)


def _in_the_period(files: list[Location], config: DataConfig, reading: Reading, source: str) -> list[Location]:
    period = Days.of(config)
    days = {file: its for file, its in zip(files, days_of_files(files), strict=True) if period.meet(its)}
    if not days:
        raise NoEvents(f"No file of {source} is of a day from data.since to data.until. Change those.")
    if len(days) < len(files):
        log.info(f"Passing over {len(files) - len(days):,} of {len(files):,} files, which are of other days.")
    reading.may_have_other_days |= not all(map(period.cover, days.values()))
    return list(days)


def _read_splits(data: Any, config: DataConfig, reading: Reading) -> dict[str, pa.Table]:
    """Returns a table for "train", and for each other split that DATA fixes."""
    if not (paths := paths_in(data)):
        table = _from_memory(demo_events() if name_of(data) else data, config, reading)
        if not len(table):
            check_losses(0, config, reading, "the table")
            raise NoEvents(f"The table is empty: no row has a usable {' and '.join(roles_needed(config))}. Check it.")
        reading.may_have_other_days = True
        return {"train": table}
    source = name_of(data)
    found = find_files(paths, reading)
    if config.has_period:
        found = {split: _in_the_period(files, config, reading, source) for split, files in found.items()}
    root = f"{paths[0]}/" if len(paths) == 1 else ""
    reading.files = {split: [str(file).removeprefix(root) for file in files] for split, files in found.items()}
    reader = _Reader(source, config, reading)
    _check_size(sum(_stated_rows(file, config) for files in found.values() for file in files), source)
    return {"train" if split == ALL else split: reader.read(files, split != ALL) for split, files in found.items()}


def _of_other_days(times: Times | None, config: DataConfig, reading: Reading, source: str) -> np.ndarray | None:
    """Returns a mask of the rows, unless only the files' paths tell their days."""
    if times and times.are_dates:
        return Days.of(config).exclude(times.seconds) | (np.isnan(times.seconds) & reading.may_have_other_days)
    if reading.may_have_other_days:
        raise UserError(
            f"{source} has no dates for data.since and data.until. Name their column with data.time_column, "
            "or keep each day in a folder such as date=2024-01-31."
        )
    return None


def read_events(data: Any, config: DataConfig, reading: Reading) -> pa.Table:
    """Returns the columns user, item, split and CHANGE, and where needed time, SECONDS, step, weight and TYPE.

    A row's split is the place in SPLITS of its file's. Only a row that is no like may lack its SECONDS.
    """
    source = name_of(data) or "the table"
    table = _concatenate(
        rows.append_column("split", pa.repeat(pa.scalar(SPLITS.index(name), pa.int8()), len(rows)))
        for name, rows in _read_splits(data, config, reading).items()
    )
    if config.forgotten:
        table = _drop(table, is_forgotten(table["user"], config.forgotten), "forgotten user", reading.dropped)
    for role in ("rating", "quantity", "step", "history"):
        if role in table.column_names and table[role].null_count == len(table):
            reading.pass_over(role)
            table = table.drop_columns(role)
    if "history" in table.column_names:
        table = with_histories(table, reading)

    @cache
    def all_times(rows: pa.Table = table) -> Times:
        return read_times(settled(rows, "time", config, reading, source)["time"], config, reading)

    def times() -> Times:
        return all_times() if outside is None else all_times().where(~outside)

    has_times = "time" in table.column_names
    outside = _of_other_days(all_times() if has_times else None, config, reading, source) if config.has_period else None
    if outside is not None:
        table = _drop(table, pa.array(outside), OUTSIDE, reading.dropped)
        if not len(table):
            raise no_events(source, reading)
    is_timed = has_times and config.uses_times and not np.isnan(times().seconds).all()
    if config.split != "random" and not is_timed:
        raise NoTimes(f"No row of {source} has a time. Check data.time_column, or use data.split=random")
    kept = table.select(
        [name for name in ("user", "item", "split", "step", "weight", BASKET, TYPE) if name in table.column_names]
    )
    if is_timed:
        kept = kept.append_column("time", [times().order]).append_column(SECONDS, [times().seconds])
    kept = feedback.judged(table, kept, times if has_times else None, config, reading)
    is_like = pc.equal(kept[feedback.CHANGE], feedback.LIKE)
    likes = pc.sum(is_like).as_py() or 0
    if is_timed:
        kept = _drop(kept, pc.and_(pc.is_nan(kept[SECONDS]), is_like), "missing time", reading.dropped)
    check_losses(likes - reading.dropped["missing time"], config, reading, source)  # the other rows count as dropped
    return with_settled_target(kept, config, reading, source)
