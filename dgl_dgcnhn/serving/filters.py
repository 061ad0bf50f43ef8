"""Which items a list may hold."""

import logging
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.columns import normalize
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.serving.lookup import Ids, as_text, listed
from dgl_dgcnhn.serving.served import Served

log = logging.getLogger(__name__)

Where = Mapping[str, Ids]  # by feature column, the values of which an item must have one

_REMEMBERED_FILTERS = 64
_OPERATOR = re.compile("[!<>=~^≠≤≥]")


def _no_operators(condition: str) -> UserError:
    return UserError(
        f"The filter {condition[:80]!r} compares or negates, and filters only match whole values. "
        "Write COLUMN=VALUE for each value that is wanted, or give an allow-list or a block-list."
    )


def parse_where(conditions: Iterable[str]) -> Where:
    where: dict[str, list[str]] = {}
    for column, equals, value in (condition.partition("=") for condition in conditions):
        if not equals:
            if _OPERATOR.search(column):
                raise _no_operators(column)
            raise UserError(f"The filter {column[:80]!r} has no value. Write COLUMN=VALUE, such as genres=Comedy")
        where.setdefault(column, []).append(value)
    return where


def known_items(served: Served, ids: Ids, what: str) -> np.ndarray:
    """Their numbers, with a warning if some are -1."""
    text, numbers = served.lookup["item"].find(ids)
    if unknown := int(np.sum(numbers < 0)):
        example = text[int(np.argmin(numbers))].as_py()
        log.warning(
            "Warning: %d of %d ids in the %s are not in the run, such as %r.", unknown, len(text), what, example
        )
    return numbers


def _having(served: Served, column: str, values: frozenset[str]) -> np.ndarray:
    if served.run.model.vocabulary is None:
        raise UserError("The run has no features to filter by. Train with data.item_features, or give an allow-list.")
    table = served.feature_values
    names = table["column"].unique().cast(pa.string()).to_pylist()
    # Or `price<`, of price<=5, would pass for another spelling of `price`.
    if column not in names and _OPERATOR.search(column):
        raise _no_operators(f"{column}={min(values, default='')}")
    if not (
        meant := [name for name in names if name == column] or [n for n in names if normalize(n) == normalize(column)]
    ):
        raise UserError(f"The items have no feature {column[:80]!r}. Filter by one of {', '.join(map(repr, names))}.")
    wanted = pc.utf8_lower(pc.utf8_trim_whitespace(pa.array(values, pa.large_string())))
    rows = table.filter(pc.is_in(table["value"], wanted))
    rows = rows.filter(pc.equal(rows["column"], meant[0]))
    for absent in wanted.filter(pc.invert(pc.is_in(wanted, rows["value"]))).to_pylist():
        if _OPERATOR.match(absent):
            raise _no_operators(f"{column}={absent}")
        log.warning("Warning: no item has %s=%s. A filter matches a whole value or tag.", column[:80], absent[:80])
    return np.bincount(rows["item"], minlength=len(served.all_items)) > 0


class Filters:
    def __init__(self, served: Served) -> None:
        self._served, self._having = served, lru_cache(_REMEMBERED_FILTERS)(partial(_having, served))

    def _mask(self, ids: Ids, what: str) -> np.ndarray:
        numbers, mask = known_items(self._served, ids, what), np.zeros(len(self._served.all_items), bool)
        mask[numbers[numbers >= 0]] = True
        return mask

    def eligible(self, k: int, items: Ids | None, exclude_items: Ids | None, where: Where | None) -> np.ndarray:
        """Their numbers, ascending."""
        if k < 1:
            raise UserError(f"k can't be {k}. Ask for at least 1 item.")
        masks = [] if items is None else [self._mask(items, "allow-list")]
        masks += [] if exclude_items is None else [~self._mask(exclude_items, "block-list")]
        if masks and not np.all(masks, 0).any():
            log.warning("Warning: the allow-list and block-list leave no item of this run.")
        for column, values in (where or {}).items():
            masks.append(self._having(column, frozenset(as_text(listed(values)).to_pylist())))
        return np.flatnonzero(np.all(masks, 0)) if masks else self._served.all_items
