"""Joins a table of items or of users to a log. Those that only the table has join the log's."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.catalogue import read_catalogue
from dgl_dgcnhn.data.features import learn_features
from dgl_dgcnhn.data.ids import is_forgotten, joined, number
from dgl_dgcnhn.data.item_table import table_of
from dgl_dgcnhn.data.joins import MOST, Join, check_join
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.stored_features import Features

ONLY_IN_FEATURES = "only in the features"


class Described(NamedTuple):
    ids: pa.Array
    renumbered: np.ndarray  # by a number of the log's, the one among `ids`. They keep their order
    features: Features
    counts: dict[str, int]  # how the table's ids meet the log's
    kinds: dict[str, str]  # what each column is taken for


def described(ntype: str, logged: pa.Array, read: pa.Array, config: DataConfig, reading: Reading) -> Described:
    """`read` are the log's ids before `data.k_core` left the `logged` ones. The others stay out."""
    table = read_catalogue(table_of(config, ntype), config, read, reading.columns.get(ntype, ()), ntype=ntype)
    distinct = table.ids.unique()
    duplicates = len(table.ids) - len(distinct)
    if ntype == "user" and config.forgotten:
        distinct = distinct.filter(pc.invert(is_forgotten(distinct, config.forgotten)))
    places = pc.index_in(distinct, read.cast(distinct.type)).fill_null(-1).to_numpy()
    only_there = distinct.filter(places < 0)
    if not config.allow_unknown or len(only_there) == len(distinct):
        column = f"the column {table.id_column or 'index'!r} of {getattr(config, f'{ntype}_features')}"
        check_join(Join(column, "the log", ntype, MOST), distinct, places, read)
    renumbered, ids = number(pa.chunked_array([joined(logged, only_there)]))
    numbers = pc.index_in(table.ids, ids.cast(distinct.type)).fill_null(-1).to_numpy()
    features = learn_features(table, numbers, len(ids))
    has_row = np.isin(np.arange(len(ids)), numbers)
    counts = {
        "in both": int(has_row.sum()) - len(only_there),
        "only in the log": int(np.sum(~has_row)),
        ONLY_IN_FEATURES: len(only_there),
        "duplicate rows": duplicates,
        "dropped rows": table.dropped.total(),
    }
    used = {column.name: column.kind for column in features.vocabulary.columns}
    kinds = {table.id_column or "index": f"{ntype} id"} | {name: used.get(name, "unused") for name in table.columns}
    return Described(ids, renumbered, features, counts, kinds)
