"""The items' values in each column of a catalogue, and the conditions that rules put on them."""

import logging
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from dgl_dgcnhn.common.memory import remembered
from dgl_dgcnhn.data.catalogue import MOSTLY, named_like
from dgl_dgcnhn.data.values import canonical_ids, plain_numbers, read_numbers
from dgl_dgcnhn.errors import UserError

log = logging.getLogger(__name__)

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_SPELLINGS = {"==": "=", "<>": "!=", "≠": "!=", "≤": "<=", "≥": ">="}
_CONDITION = re.compile(r"(?s)(.*?)\s*(!=|==|<>|<=|>=|[=<>≠≤≥])\s*(.*)")
_SIGNS = "!<>=~^≠≤≥"
_DATE = r"\d{4}-\d\d"
_REMEMBERED = 64


class Condition(NamedTuple):
    column: str
    operator: str
    values: tuple[str, ...]  # alternatives, where the operator is =

    @staticmethod
    def of(text: str) -> "Condition":
        found = _CONDITION.fullmatch(text)
        if not found or not found[1] or found[1][-1] in _SIGNS:
            raise UserError(
                f"Can't read the condition {text[:80]!r}. Write a column, one of = != < <= > >=, and a value."
            )
        return Condition(found[1], _SPELLINGS.get(found[2], found[2]), (found[3],))


@dataclass(frozen=True)
class _Column:
    values: pa.Array  # distinct, in lower case
    having: csr_array  # values x items

    @staticmethod
    def of(rows: pa.Table, items: int) -> "_Column":
        text = canonical_ids(rows["value"].combine_chunks())
        numbers = plain_numbers(text)
        if numbers.null_count <= (1 - MOSTLY) * len(text):
            text = pc.coalesce(numbers.cast(text.type), text)
        encoded = text.dictionary_encode()
        pairs = encoded.indices.to_numpy(), rows["item"].to_numpy()
        return _Column(
            encoded.dictionary, csr_array((np.ones(len(text), bool), pairs), (len(encoded.dictionary), items))
        )

    @cached_property
    def numbers(self) -> np.ndarray:
        return plain_numbers(self.values).to_numpy(False)

    def equal(self, condition: Condition) -> np.ndarray:
        """Returns a mask of the values."""
        asked = pa.array(condition.values, pa.large_string())
        forms = pc.utf8_lower(canonical_ids(asked)), read_numbers(asked).values.cast(asked.type)
        places = pc.coalesce(*(pc.index_in(form, self.values) for form in forms))
        for absent in asked.filter(pc.is_null(places)).to_pylist():
            if absent[:1] and absent[0] in _SIGNS:
                raise UserError(
                    f"No item has the value {absent[:80]!r}. To compare, write a condition such as price<=5"
                )
            log.warning(
                "Warning: no item has %s=%s. A rule matches a whole value or tag.", condition.column[:80], absent[:80]
            )
        return np.bincount(places.drop_null().to_numpy(), minlength=len(self.values)) > 0

    def compared(self, condition: Condition) -> np.ndarray:
        """Returns a mask of the values."""
        compare = _COMPARISONS[condition.operator]
        (bound,) = condition.values
        if re.match(_DATE, bound):  # such dates are in order as text, and one without a time stands for all of its day
            days = pc.utf8_slice_codeunits(pc.replace_substring(self.values, "t", " "), 0, len(bound)).to_numpy(False)
            is_comparable = pc.match_substring_regex(self.values, f"^{_DATE}").to_numpy(False)
            found = compare(days, bound.replace("T", " "))
        else:
            (number,) = read_numbers(pa.array([bound])).values.to_pylist()
            is_comparable = ~np.isnan(self.numbers) & (number is not None)
            found = compare(self.numbers, number or 0)
        if not is_comparable.any():
            raise UserError(
                f"Can't compare {condition.column[:80]!r} with {bound[:80]!r}. Both must be numbers, or ISO dates."
            )
        return found & is_comparable


class ItemValues:
    """`tables` have `item`, `column` and `value`. A column of a later one takes the place of an earlier one's."""

    def __init__(self, tables: Iterable[pa.Table], items: int) -> None:
        self._items = items
        self._tables: dict[str, pa.Table] = {}
        for table in tables:
            names = table["column"].unique().cast(pa.string()).to_pylist()
            self._tables = {name: x for name, x in self._tables.items() if not named_like(name, names)}
            self._tables |= dict.fromkeys(names, table)
        self._column = remembered(self._read, None)
        self.satisfying = remembered(self._satisfying, _REMEMBERED)

    def _read(self, names: tuple[str, ...]) -> _Column:
        rows = [self._tables[name].filter(pc.equal(self._tables[name]["column"], name)) for name in names]
        return _Column.of(pa.concat_tables(each.select(["item", "value"]) for each in rows), self._items)

    def _named(self, column: str) -> _Column:
        """A nested column, such as labels.organic, is also meant by either of its parts."""
        if not self._tables:
            raise UserError("The run has no features for rules. Train with data.item_features, or give --catalogue.")
        if column not in self._tables and set(column) & set(_SIGNS):  # or `price<` would pass for `price`
            raise UserError(
                f"The items have no feature {column[:80]!r}. To compare, write a condition such as price<=5"
            )
        name = named_like(column, self._tables)
        names = [name] if name else [x for x in self._tables if "." in x and named_like(column, x.split("."))]
        if not names:
            raise UserError(
                f"The items have no feature {column[:80]!r}. Use one of {', '.join(map(repr, self._tables))}."
            )
        return self._column(tuple(names))

    def _satisfying(self, condition: Condition) -> np.ndarray:
        """Returns a mask of the items. One of an item's values is enough, but for != none may be equal."""
        column = self._named(condition.column)
        values = column.compared(condition) if condition.operator in _COMPARISONS else column.equal(condition)
        mask = np.zeros(self._items, bool)
        mask[column.having.indices[np.repeat(values, np.diff(column.having.indptr))]] = True
        return ~mask if condition.operator == "!=" else mask

    def by_value(self, column: str) -> csr_array:
        """Returns the column's values x items."""
        return self._named(column).having
