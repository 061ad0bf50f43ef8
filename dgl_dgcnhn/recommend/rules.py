"""Which items a list may hold."""

import logging
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.catalogue import MOSTLY, named_like
from dgl_dgcnhn.data.joins import FEW_IDS, SOME, Join, check_join
from dgl_dgcnhn.data.numbers import plain_numbers, read_numbers
from dgl_dgcnhn.data.values import canonical_ids
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommend.lookup import as_text, listed
from dgl_dgcnhn.recommend.model import Model
from dgl_dgcnhn.recommend.request import OPERATOR, Ids, Rules, no_operators

log = logging.getLogger(__name__)

_REMEMBERED_FILTERS = 64


def check_known(what: str, ntype: str, least: float, text: pa.Array, numbers: np.ndarray, known: pa.Array) -> None:
    """Refuses ids that mostly fail to join. A few unknown ones are usual in a request, which doesn't wait for this."""
    if np.sum(numbers < 0) > max(1, len(numbers) / 3):
        share = least if len(text.unique()) >= FEW_IDS else None
        join = Join(f"the {what}", "the run", ntype, share, "pass --allow-unknown, or allow_unknown=True")
        check_join(join, text, numbers, known)


def known_items(model: Model, ids: Ids, what: str, allow_unknown: bool) -> np.ndarray:
    """Returns their numbers, with a warning if some are -1."""
    text, numbers = model.index["item"].find(ids)
    if not allow_unknown:
        check_known(what, "item", SOME, text, numbers, model.ids["item"])
    if unknown := int(np.sum(numbers < 0)):
        example = text[int(np.argmin(numbers))].as_py()
        log.warning(
            "Warning: %d of %d ids in the %s are not in the run, such as %r.", unknown, len(text), what, example
        )
    return numbers


def _columns_meant(column: str, names: list[str]) -> list[str]:
    """A nested column, such as labels.organic, is also meant by either of its parts."""
    name = named_like(column, names)
    return [name] if name else [name for name in names if "." in name and named_like(column, name.split("."))]


def _having(model: Model, column: str, values: frozenset[str]) -> np.ndarray:
    if model.run.model.vocabulary is None:
        raise UserError("The run has no features to filter by. Train with data.item_features, or give an allow-list.")
    table = model.feature_values
    names = table["column"].unique().cast(pa.string()).to_pylist()
    # Or `price<`, of price<=5, would pass for another spelling of `price`.
    if column not in names and OPERATOR.search(column):
        raise no_operators(f"{column}={min(values, default='')}")
    meant = _columns_meant(column, names)
    if not meant:
        raise UserError(f"The items have no feature {column[:80]!r}. Filter by one of {', '.join(map(repr, names))}.")
    rows = table.filter(pc.is_in(table["column"], pa.array(meant)))
    had = canonical_ids(rows["value"])
    asked = pa.array(sorted(values), pa.large_string())
    wanted = pc.utf8_lower(canonical_ids(asked))
    if (numbers := plain_numbers(had)).null_count <= (1 - MOSTLY) * len(had):
        had = pc.coalesce(numbers.cast(had.type), had)
        wanted = pc.coalesce(read_numbers(asked).values.cast(had.type), wanted)
    for absent in wanted.filter(pc.invert(pc.is_in(wanted, had))).to_pylist():
        if OPERATOR.match(absent):
            raise no_operators(f"{column}={absent}")
        log.warning("Warning: no item has %s=%s. A filter matches a whole value or tag.", column[:80], absent[:80])
    return np.bincount(rows["item"].filter(pc.is_in(had, wanted)), minlength=len(model.all_items)) > 0


class EligibleItems:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._having = lru_cache(_REMEMBERED_FILTERS)(partial(_having, model))

    def _mask(self, ids: Ids, what: str, rules: Rules) -> np.ndarray:
        numbers = known_items(self._model, ids, what, rules.allow_unknown)
        mask = np.zeros(len(self._model.all_items), bool)
        mask[numbers[numbers >= 0]] = True
        return mask

    def __call__(self, rules: Rules) -> np.ndarray:
        """Returns the numbers of the items that the rules allow, ascending."""
        masks = []
        if rules.items is not None:
            masks.append(self._mask(rules.items, "allow-list", rules))
        if rules.exclude_items is not None:
            masks.append(~self._mask(rules.exclude_items, "block-list", rules))
        if masks and not np.all(masks, 0).any():
            log.warning("Warning: the allow-list and block-list leave no item of this run.")
        for column, values in (rules.where or {}).items():
            masks.append(self._having(column, frozenset(as_text(listed(values)).to_pylist())))
        return np.flatnonzero(np.all(masks, 0)) if masks else self._model.all_items
