"""Joins a table of items or of users to a log, and checks that their ids meet."""

import logging
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.catalogue import read_catalogue
from dgl_dgcnhn.data.features import learn_features
from dgl_dgcnhn.data.ids import is_forgotten, joined, number
from dgl_dgcnhn.data.item_table import table_of
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.stored_features import Features
from dgl_dgcnhn.errors import UserError

log = logging.getLogger(__name__)

MOST = 0.5
SOME = 0.25  # where unknown ids are usual, as users' are
FEW_IDS = 5  # fewer may well all be new
_RESPELLED_SHARE = 0.1  # of the smaller side


ONLY_IN_FEATURES = "only in the features"


class Join(NamedTuple):
    given: str  # what the two sides are called
    known: str
    ntype: str
    least: float | None  # the share of either side that must be found. With 0 one id will do, and with None none
    way_out: str = "use --set data.allow_unknown=true"


def _loosely(ids: pa.Array) -> pa.Array:
    """Returns the ids without what exports change: letter case, punctuation and leading zeros."""
    return pc.utf8_ltrim(pc.replace_substring_regex(pc.utf8_lower(ids), r"[^\pL\pM\pN]", ""), "0")


def check_join(join: Join, given: pa.Array, numbers: np.ndarray, known: pa.Array) -> None:
    """Refuses ids that are the `known` ones in another spelling, or too few of them. An unknown id's number is -1."""
    missed = given.filter(numbers < 0).cast(pa.large_string()).unique()
    if not len(missed):
        return
    known = known.cast(pa.large_string())
    is_met = np.bincount(numbers[numbers >= 0], minlength=len(known)) > 0
    found = int(is_met.sum())
    some = f"only {found:,} of its {found + len(missed):,} {join.ntype}s" if found else f"no {join.ntype}"
    fault = f"{join.given[0].upper()}{join.given[1:]} shares {some} with {join.known}"
    twins = pc.index_in(_loosely(missed), _loosely(known)).fill_null(-1).to_numpy()
    if len(respelled := np.flatnonzero(twins >= 0)):
        here = missed[respelled[0]].as_py()[:80]
        there = known[twins[respelled[0]]].as_py()[:80]
        change = "leading zeros" if here.lstrip("0") == there.lstrip("0") else "case or punctuation"
        difference = f"{len(respelled):,} ids differ just in {change}, as {here!r} from {there!r}"
        if len(respelled) > max(1, min(len(missed) / 2, _RESPELLED_SHARE * min(found + len(missed), len(known)))):
            raise UserError(
                f"{fault}, and {difference}. Export both alike, as text; if they do differ, {join.way_out}."
            )
        log.warning("Warning: between %s and %s, %s.", join.given, join.known, difference)
    is_little = len(missed) >= FEW_IDS and max(float(np.mean(numbers >= 0)), found / len(known)) < (join.least or 0)
    if join.least is not None and (is_little or not found):
        raise UserError(
            f"{fault}: the one has ids like {missed[0].as_py()[:80]!r}, and the other like "
            f"{known[int(is_met.argmin())].as_py()[:80]!r}. Check which ids it holds; if they are just new, "
            f"{join.way_out}."
        )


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
