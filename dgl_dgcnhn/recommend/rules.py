"""Which items a list may hold."""

import logging
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.files.columns import normalize
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommend.lookup import as_text, listed
from dgl_dgcnhn.recommend.model import Model
from dgl_dgcnhn.recommend.request import OPERATOR, Ids, Rules, no_operators

log = logging.getLogger(__name__)

_REMEMBERED_FILTERS = 64


def known_items(model: Model, ids: Ids, what: str) -> np.ndarray:
    """Their numbers, with a warning if some are -1."""
    text, numbers = model.index["item"].find(ids)
    if unknown := int(np.sum(numbers < 0)):
        example = text[int(np.argmin(numbers))].as_py()
        log.warning(
            "Warning: %d of %d ids in the %s are not in the run, such as %r.", unknown, len(text), what, example
        )
    return numbers


def _having(model: Model, column: str, values: frozenset[str]) -> np.ndarray:
    if model.run.model.vocabulary is None:
        raise UserError("The run has no features to filter by. Train with data.item_features, or give an allow-list.")
    table = model.feature_values
    names = table["column"].unique().cast(pa.string()).to_pylist()
    # Or `price<`, of price<=5, would pass for another spelling of `price`.
    if column not in names and OPERATOR.search(column):
        raise no_operators(f"{column}={min(values, default='')}")
    meant = [column] if column in names else [name for name in names if normalize(name) == normalize(column)]
    if not meant:
        raise UserError(f"The items have no feature {column[:80]!r}. Filter by one of {', '.join(map(repr, names))}.")
    wanted = pc.utf8_lower(pc.utf8_trim_whitespace(pa.array(values, pa.large_string())))
    rows = table.filter(pc.is_in(table["value"], wanted))
    rows = rows.filter(pc.equal(rows["column"], meant[0]))
    for absent in wanted.filter(pc.invert(pc.is_in(wanted, rows["value"]))).to_pylist():
        if OPERATOR.match(absent):
            raise no_operators(f"{column}={absent}")
        log.warning("Warning: no item has %s=%s. A filter matches a whole value or tag.", column[:80], absent[:80])
    return np.bincount(rows["item"], minlength=len(model.all_items)) > 0


class EligibleItems:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._having = lru_cache(_REMEMBERED_FILTERS)(partial(_having, model))

    def _mask(self, ids: Ids, what: str) -> np.ndarray:
        numbers = known_items(self._model, ids, what)
        mask = np.zeros(len(self._model.all_items), bool)
        mask[numbers[numbers >= 0]] = True
        return mask

    def __call__(self, rules: Rules) -> np.ndarray:
        """Returns the numbers of the items that the rules allow, ascending."""
        masks = []
        if rules.items is not None:
            masks.append(self._mask(rules.items, "allow-list"))
        if rules.exclude_items is not None:
            masks.append(~self._mask(rules.exclude_items, "block-list"))
        if masks and not np.all(masks, 0).any():
            log.warning("Warning: the allow-list and block-list leave no item of this run.")
        for column, values in (rules.where or {}).items():
            masks.append(self._having(column, frozenset(as_text(listed(values)).to_pylist())))
        return np.flatnonzero(np.all(masks, 0)) if masks else self._model.all_items
