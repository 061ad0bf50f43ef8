"""Lets the values choose between columns that could play one role, and points out a column that loses many rows."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data import values
from dgl_dgcnhn.data.event_types import kind_of, type_names, weight_of
from dgl_dgcnhn.data.files.columns import bare_name, stand_ins, two_candidates
from dgl_dgcnhn.data.reading import Reading, a_few
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.times import read_times
from dgl_dgcnhn.errors import NoTimes, UserError

# Shares of the rows: from which a loss is pointed out, is refused if another column may do better, and is refused.
_NOTABLE = 0.1
_MANY = 0.2
_MOST = 0.5
_FEW_ROWS = 10
_MOST_TYPES = 200  # that are looked at
_TIME_OF_DAY = r"^\d\d?:\d\d[\d:.,]*( ?[AaPp][Mm])?$"


def _finest_time(columns: dict[str, pa.ChunkedArray], config: DataConfig) -> str | None:
    """Returns the name of the column with the most distinct times, if no other puts the rows in another order."""
    read = {name: read_times(column, config, Reading()) for name, column in columns.items()}
    known = np.all([~np.isnan(each.seconds) for each in read.values()], 0)
    times = {name: each.order[known] for name, each in read.items()}
    finest = max(times, key=lambda name: len(np.unique(times[name])))
    agree = (np.diff(other[np.lexsort((other, times[finest]))]).min(initial=0) >= 0 for other in times.values())
    return finest if all(agree) else None


def _merit_as_types(column: pa.ChunkedArray, config: DataConfig) -> tuple[bool, bool, int]:
    """Returns a key that is greatest for the column whose values say the most. A constant one says little."""
    names = type_names(column).unique().drop_null()[:_MOST_TYPES]
    if config.event_weights:
        stated = sum(weight_of(name, config.event_weights) is not None for name in names.to_pylist())
        return stated > 0, values.as_numbers(names).null_count > 0, stated
    kinds = {kind_of(name) for name in names.to_pylist()} - {0}
    return bool(kinds), len(names) > 1, len(kinds)


def _chosen(role: str, rivals: dict[str, pa.ChunkedArray], config: DataConfig, source: str) -> str:
    cleaned = {name: values.without_placeholders(values.plain(column)) for name, column in rivals.items()}
    if role == "event":
        # Of two columns of numbers, `data.weight_column` holds the amounts, even if those are codes of types too.
        merits = {name: _merit_as_types(column, config) for name, column in cleaned.items()}
        return max(merits, key=lambda name: (*merits[name][:2], name != config.weight_column, merits[name][2]))
    most = max(len(column) - column.null_count for column in cleaned.values())
    filled = {name: x for name, x in cleaned.items() if len(x) - x.null_count >= (1 - _MANY) * most}
    first, *others = filled
    if all(filled[name].equals(filled[first]) for name in others):
        return first
    if role == "time" and (finest := _finest_time(filled, config)):
        return finest
    raise two_candidates(role, list(filled), source)


def _day_and_clock(rivals: dict[str, pa.ChunkedArray]) -> pa.ChunkedArray | None:
    """Returns the times that two columns give together, of which one has only the time of day."""
    if len(rivals) != 2 or any(pa.types.is_nested(x.type) or pa.types.is_timestamp(x.type) for x in rivals.values()):
        return None
    texts = [values.without_placeholders(values.plain(column).cast(pa.string())) for column in rivals.values()]
    is_clock = [bool(pc.all(pc.match_substring_regex(text, _TIME_OF_DAY)).as_py()) for text in texts]
    if sum(is_clock) != 1:
        return None
    return pc.binary_join_element_wise(texts[is_clock.index(False)], texts[is_clock.index(True)].fill_null(""), " ")


def settled(table: pa.Table, role: str, config: DataConfig, reading: Reading, source: str) -> pa.Table:
    """Returns the table with one column for the role. The first choice holds for all further files and later logs."""
    keys = [key for key in table.column_names if re.fullmatch(rf"{role}( \d+)?", key)]
    if len(keys) < 2:
        return table
    names = [reading.names.get(key, key) for key in keys]
    rivals = dict(zip(names, table.select(keys).columns, strict=True))
    if len(rivals) < len(keys):
        raise two_candidates(role, names, source)
    column = _day_and_clock(rivals) if role == "time" else None
    if len({name.count(".") for name in names}) == len(names) and len(set(map(bare_name, names))) == 1:
        column = pc.coalesce(*rivals.values())  # one field, which some events have at another depth
    if column is None:
        earlier = (config.conventions | reading.conventions).get(f"{role}_column")
        names = [earlier if earlier in rivals else _chosen(role, rivals, config, source)]
        reading.conventions[f"{role}_column"] = names[0]
        column = rivals[names[0]]
    reading.chose(role, names)
    return table.drop_columns(keys).append_column(role, column)


def check_losses(kept: int, config: DataConfig, reading: Reading, source: object) -> None:
    """A column that the user has named, or that a run was trained on, is only pointed out."""
    rows = kept + reading.dropped.total() - reading.dropped["repeated header"]
    for role in ("user", "item", "time", "rating", "weight"):
        lost = reading.dropped[f"missing {role}"]
        if lost <= _NOTABLE * rows or role not in reading.columns:
            continue
        name = reading.columns[role][0]
        fault = f"{lost:,} of the {rows:,} rows of {source} have no {role} in {name!r}"
        others = stand_ins(reading.ignored, role) if lost > _MANY * rows else []
        is_chosen = getattr(config, f"{role}_column") or config.is_later or role in ("rating", "weight")
        if not is_chosen and (others or lost >= max(_MOST * rows, _FEW_ROWS)):
            other = f"another column, such as {a_few(list(map(repr, others)))}," if others else "another column"
            raise (NoTimes if role == "time" else UserError)(
                f"{fault}. Name {other} with --set data.{role}_column=NAME, or {name!r} to drop those rows."
            )
        if lost >= _FEW_ROWS:
            reading.warnings.append(f"{fault}, and are dropped.")
