"""Which events count as a success, and which are only evidence of one to come."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.event_types import Kind, kind_of, type_names, weight_of
from dgl_dgcnhn.data.feedback import CHANGE, LIKE
from dgl_dgcnhn.data.pairs import CART, OTHER, SAVE, TARGET, TYPE, VIEW
from dgl_dgcnhn.data.reading import Reading, a_few
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.errors import UserError

_FEWEST_ORDERS = 100  # for `fit` to take them as its target, since fewer can't choose a model
_EVIDENCE = {Kind.CART: CART, Kind.CHECKOUT: CART, Kind.SAVE: SAVE, Kind.VIEW: VIEW}


def type_of(name: str, target: str | None) -> int:
    """Returns its place in TYPES. All usual names of an order are one type, which is the target by default."""
    kind = kind_of(name)
    is_the_order = kind == Kind.ORDER and (target is None or kind_of(target) == Kind.ORDER)
    return TARGET if is_the_order or (target and weight_of(name, {target: 1})) else _EVIDENCE.get(kind, OTHER)


def types_of(column: pa.ChunkedArray, config: DataConfig) -> pa.ChunkedArray:
    column = type_names(column)
    names = column.unique().drop_null()
    types = pa.array([type_of(name, config.target_event) for name in names.to_pylist()], pa.int8())
    return types.take(pc.index_in(column, names))


def _found_target(counts: np.ndarray, reading: Reading) -> str | None:
    """Returns the commonest name of an order, if the log has enough of those, and other likes too."""
    if counts[TARGET] in (0, counts.sum()):
        return None
    name = max(reading.types, key=lambda name: (kind_of(name) == Kind.ORDER, reading.types[name]["rows"]))
    if counts[TARGET] >= _FEWEST_ORDERS:
        return name
    reading.warnings.append(
        f"only {counts[TARGET]} events are {name[:40]!r}, too few to choose a model by, so every type counts alike. "
        "data.target_event makes them the target all the same."
    )
    return None


def with_settled_target(events: pa.Table, config: DataConfig, reading: Reading, source: str) -> pa.Table:
    """Returns the events with their TYPE if the log has a target, and else without it."""
    reading.target = config.target_event
    if TYPE not in events.column_names:  # then a later log or a request holds target events
        return events.append_column(TYPE, [np.full(len(events), TARGET, np.int8)]) if reading.target else events
    types = events[TYPE].fill_null(OTHER)
    counts = np.bincount(types.filter(pc.equal(events[CHANGE], LIKE)).to_numpy(), minlength=TARGET + 1)
    if reading.target and not (counts[TARGET] or config.is_later):
        names = [repr(name[:40]) for name in reading.types]
        raise UserError(
            f"No like in {source} is of data.target_event={reading.target[:80]}. "
            f"Name one of its types: {a_few(names, 12) or 'it has none'}."
        )
    reading.target = reading.target or _found_target(counts, reading)
    events = events.drop_columns(TYPE)
    return events.append_column(TYPE, types) if reading.target else events
