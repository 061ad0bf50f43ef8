"""A request's rules, resolved against one model: which items a list may hold, and how it is shaped."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.sparse import vstack

from dgl_dgcnhn.common.memory import remembered
from dgl_dgcnhn.data.catalogue import read_catalogue
from dgl_dgcnhn.data.features import values_to_filter_by
from dgl_dgcnhn.data.joins import FEW_IDS, MOST, SOME, Join, check_join
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.lists.attributes import Condition, ItemValues
from dgl_dgcnhn.recommender.lists.request import Rules, Where
from dgl_dgcnhn.recommender.lists.shaping import Caps, Shape
from dgl_dgcnhn.recommender.model.lookup import Ids, as_text, listed
from dgl_dgcnhn.recommender.model.stored import StoredModel

log = logging.getLogger(__name__)

_REMEMBERED = 64
_LARGEST_BOOST = 1e6


def check_known(what: str, ntype: str, least: float, text: pa.Array, numbers: np.ndarray, known: pa.Array) -> None:
    """Refuses ids that mostly fail to join. A few unknown ones are usual in a request, which doesn't wait for this."""
    if np.sum(numbers < 0) > max(1, len(numbers) / 3):
        share = least if len(text.unique()) >= FEW_IDS else None
        join = Join(f"the {what}", "the run", ntype, share, "pass --allow-unknown, or allow_unknown=True")
        check_join(join, text, numbers, known)


def known_items(model: StoredModel, ids: Ids, what: str, allow_unknown: bool) -> np.ndarray:
    """Returns their numbers, with a warning if some are -1."""
    text, numbers = model.lookup["item"].find(ids)
    if not allow_unknown:
        check_known(what, "item", SOME, text, numbers, model.ids["item"])
    if unknown := int(np.sum(numbers < 0)):
        example = text[int(np.argmin(numbers))].as_py()
        log.warning(
            "Warning: %d of %d ids in the %s are not in the run, such as %r.", unknown, len(text), what, example
        )
    return numbers


def _conditions(where: Where | None) -> tuple[Condition, ...]:
    """Returns conditions that must all hold. The values that one column is to equal are alternatives."""
    if isinstance(where, Mapping):
        return tuple(Condition(str(name), "=", tuple(as_text(listed(x)).to_pylist())) for name, x in where.items())
    conditions = [Condition.of(str(text)) for text in listed(where or ())]
    wanted = defaultdict(list)
    for each in conditions:
        if each.operator == "=":
            wanted[each.column.casefold()].append(each)
    alternatives = (some[0]._replace(values=tuple(x.values[0] for x in some)) for some in wanted.values())
    return *alternatives, *(each for each in conditions if each.operator != "=")


def _amounts(given: Any, mark: str, example: str) -> Iterator[tuple[str, float]]:
    """Yields what each amount is for, and the amount: from a dict, or from texts that end in `mark` and a number."""
    entries = (
        given.items() if isinstance(given, Mapping) else (str(x).rpartition(mark)[::2] for x in listed(given or ()))
    )
    for name, amount in entries:
        try:
            if not (name and abs(float(amount)) <= _LARGEST_BOOST):
                raise ValueError
        except (TypeError, ValueError):
            written = f"{name}{mark if name else ''}{amount}"[:80]
            raise UserError(f"Can't read the rule {written!r}. End it in a number, as in {example}") from None
        yield str(name), float(amount)


class Offer(NamedTuple):
    """What today's catalogue holds."""

    items: int  # of the model's
    columns: list[str]


class Rulebook:
    """With today's `catalogue`, only its items are listed, and its columns take the place of the stored ones."""

    def __init__(self, model: StoredModel, catalogue: Any = None) -> None:
        self._model = model
        self.offer: Offer | None = None
        self._offered: np.ndarray | None = None
        self._todays_values: list[pa.Table] = []
        if catalogue is not None:
            self._read(catalogue)
        self._filtered = remembered(self._filter, _REMEMBERED)
        self._caps = remembered(self._make_caps, _REMEMBERED)
        self._boosts = remembered(self._make_boosts, _REMEMBERED)

    def _read(self, source: Any) -> None:
        model = self._model
        data = model.config.data
        vocabulary = model.run.model.vocabulary
        names = [name for name in (data.item_id_column, vocabulary and vocabulary.id_column) if name]
        catalogue = read_catalogue(source, data.model_copy(update={"item_id_column": None}), model.ids["item"], names)
        ids = catalogue.ids.combine_chunks()
        numbers = model.lookup["item"].numbers(ids)
        if not data.allow_unknown:
            join = Join("the catalogue", "the run", "item", MOST, "train with data.allow_unknown=true")
            check_join(join, ids, numbers, model.ids["item"])
        self._offered = self._mask(numbers)
        self.offer = Offer(int(self._offered.sum()), list(catalogue.columns))
        self._todays_values = [values_to_filter_by(catalogue, numbers, vocabulary.columns if vocabulary else ())]

    @cached_property
    def attributes(self) -> ItemValues:
        stored = [self._model.feature_values] if self._model.run.model.vocabulary else []
        return ItemValues([*stored, *self._todays_values], len(self._model.all_items))

    def _mask(self, numbers: np.ndarray) -> np.ndarray:
        mask = np.zeros(len(self._model.all_items), bool)
        mask[numbers[numbers >= 0]] = True
        return mask

    def _filter(self, conditions: tuple[Condition, ...]) -> np.ndarray:
        masks = [self.attributes.satisfying(condition) for condition in conditions]
        masks += [] if self._offered is None else [self._offered]
        return np.flatnonzero(np.all(masks, 0)) if masks else self._model.all_items

    def _eligible(self, rules: Rules) -> np.ndarray:
        eligible = self._filtered(_conditions(rules.where))
        if rules.items is None and rules.exclude_items is None:
            return eligible
        allowed = np.ones(len(self._model.all_items), bool)
        if rules.items is not None:
            allowed = self._mask(known_items(self._model, rules.items, "allow-list", rules.allow_unknown))
        if rules.exclude_items is not None:
            allowed &= ~self._mask(known_items(self._model, rules.exclude_items, "block-list", rules.allow_unknown))
        if not allowed.any():
            log.warning("Warning: the allow-list and block-list leave no item of this run.")
        return eligible[allowed[eligible]]

    def _make_caps(self, limits: tuple[tuple[str, float], ...]) -> Caps:
        for column, most in limits:
            if most < 1 or most != math.floor(most):
                raise UserError(
                    f"A list can't have at most {most:g} for each {column[:80]}. Give a whole number from 1 on."
                )
        columns = [self.attributes.by_value(column) for column, _ in limits]
        by_value = np.repeat([int(most) for _, most in limits], [column.shape[0] for column in columns])
        return Caps(vstack(columns, format="csr"), by_value)

    def _make_boosts(self, boosts: tuple[tuple[str, float], ...]) -> np.ndarray:
        return np.array([x * self.attributes.satisfying(Condition.of(text)) for text, x in boosts], np.float32).sum(0)

    def shape(self, rules: Rules) -> Shape:
        limits = tuple(_amounts(rules.at_most, "=", "category=2"))
        boosts = tuple(_amounts(rules.boost, ":", "category=bag:1"))
        return Shape(
            rules.k,
            rules.offset,
            self._eligible(rules),
            self._boosts(boosts) if boosts else None,
            self._caps(limits) if limits else None,
        )
