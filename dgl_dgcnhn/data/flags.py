"""Reads 0/1 columns, such as `label`, `is_click` and `is_hate`, into the kinds of their rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.event_types import Kind, kind_of_flag, type_names
from dgl_dgcnhn.data.files.columns import FLAG, bare_name
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.errors import UserError

_NO_FLAG = 2
_SPELLINGS = {r"(?i)^(1(\.0*)?|t|true|y|yes)$": 1, r"(?i)^((0|-1)(\.0*)?|f|false|n|no)$": 0}


def as_flags(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns 0 or 1 for each cell that says so, and 2 for any other that is not empty."""
    text = type_names(column)
    flags = pc.if_else(pc.is_valid(text), pa.scalar(_NO_FLAG, pa.int8()), None)
    for pattern, flag in _SPELLINGS.items():
        flags = pc.if_else(pc.match_substring_regex(text, pattern), pa.scalar(flag, pa.int8()), flags)
    return flags


def _in_use(table: pa.Table, config: DataConfig, reading: Reading) -> dict[str, np.ndarray]:
    """Returns the columns that hold only 0 and 1, with -1 for an empty cell. A run's choice holds for later logs."""
    found = {key.removeprefix(FLAG): table[key].fill_null(-1).to_numpy() for key in table.column_names if FLAG in key}
    flags = {name: cells for name, cells in found.items() if 0 <= cells.max(initial=-1) < _NO_FLAG}
    if config.flag_columns and (others := [name for name, cells in found.items() if _NO_FLAG in cells]):
        raise UserError(f"The column {others[0]!r} holds other values than 0 and 1. Correct it or data.flag_columns.")
    if passed_over := [name for name, cells in found.items() if _NO_FLAG in cells]:
        reading.conventions["no_flags"] = passed_over
    flags = {name: cells for name, cells in flags.items() if name not in config.conventions.get("no_flags", ())}
    reading.chose("flag", list(flags))
    return flags


def flagged(table: pa.Table, kinds: np.ndarray, config: DataConfig, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows' kinds after their flags, and a mask of the orders that are flagged as returned."""
    flags = _in_use(table, config, reading)
    meanings = {name: kind_of_flag(bare_name(name)) or Kind.VIEW for name in flags}
    likes = {name: cells for name, cells in flags.items() if meanings[name] > 0}
    deciding = [cells for name, cells in likes.items() if meanings[name] == Kind.VIEW or config.flag_columns]
    says_more = kinds.any() or {"rating", "quantity", "weight"} & set(table.column_names)
    if not (deciding or says_more) and (doubtful := [name for name, cells in likes.items() if 0 in cells]):
        raise UserError(
            f"The rows in which {doubtful[0]!r} is 0 may be views, or items that were only shown. Take just its 1s "
            f"with --set data.flag_columns={doubtful[0]}, or every row with --set data.flag_columns=[]"
        )
    kinds = kinds.copy()
    if likes:
        is_set = np.any([cells == 1 for cells in likes.values()], 0)
        is_unset = np.any([cells == 0 for cells in deciding], 0)
        kinds[is_set & (kinds == Kind.IMPRESSION)] = Kind.VIEW
        kinds[is_unset & ~is_set & np.isin(kinds, (Kind.OTHER, Kind.VIEW))] = Kind.IMPRESSION
    void = np.zeros(len(kinds), bool)
    for name in sorted(flags, key=meanings.__getitem__, reverse=True):
        if meanings[name] == Kind.RETURN and "ed" in bare_name(name):  # `returned` marks the order, `is_return` not
            void |= flags[name] == 1
        elif meanings[name] < 0 and meanings[name] != Kind.IMPRESSION:
            kinds[flags[name] == 1] = meanings[name]
    return kinds, void
