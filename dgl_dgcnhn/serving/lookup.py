"""From raw ids, in any form that training accepts, to their numbers."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.ids import WHOLE_NUMBER
from dgl_dgcnhn.data.values import FLOAT_ID
from dgl_dgcnhn.errors import UserError

Ids = Iterable[Any] | str | int

_KNOWN_FOR_A_SEARCH = 1000  # a binary search takes about as long as hashing that many ids


def listed(ids: Any) -> list[Any]:
    ids = ids.to_pylist() if hasattr(ids, "to_pylist") else ids.tolist() if hasattr(ids, "tolist") else ids
    several = isinstance(ids, Iterable) and not isinstance(ids, str | bytes)
    return [one.as_py() if isinstance(one, pa.Scalar) else one for one in (ids if several else [ids])]


def as_text(values: Iterable[Any]) -> pa.Array:
    try:
        return pa.array([one.decode() if isinstance(one, bytes) else str(one) for one in values], pa.string())
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise UserError(f"The id {error.object!r} is not UTF-8 text. Give it as in the data.") from None


def _in_stored_order(raw: Any) -> tuple[int, bytes]:
    return len(text := str(raw).encode()), text


class Lookup:
    """Ids are matched as text. The number of an unknown one is -1."""

    def __init__(self, ids: pa.Array, in_order: bool, joins_floats: bool) -> None:
        self._ids, self._in_order, self._joins = ids, in_order, joins_floats or pa.types.is_integer(ids.type)

    def _search(self, text: str) -> int:
        at = bisect_left(self._ids, _in_stored_order(text), key=lambda known: _in_stored_order(known.as_py()))
        return at if at < len(self._ids) and str(self._ids[at].as_py()) == text else -1

    def numbers(self, ids: pa.Array) -> np.ndarray:
        if self._in_order and len(ids) <= 1 + len(self._ids) // _KNOWN_FOR_A_SEARCH:
            return np.array([self._search(str(one)) for one in ids.to_pylist()], np.int64)
        # The hash table is built from the few asked for, not from the many known.
        asked = ids.cast(pa.large_string()).dictionary_encode()
        which = pc.index_in(self._ids.cast(pa.large_string()), asked.dictionary).fill_null(-1).to_numpy()
        numbers = np.full(len(asked.dictionary), -1)
        numbers[which[which >= 0]] = np.flatnonzero(which >= 0)
        return numbers[asked.indices.to_numpy()]

    def find(self, ids: Ids) -> tuple[pa.Array, np.ndarray]:
        """Their text and their numbers. 17850.0 is 17850 wherever training would have read it so."""
        values = listed(ids)
        numbers = self.numbers(text := as_text(values))
        whole: dict[int, Any] = {}
        for at in np.flatnonzero(numbers < 0).tolist():
            if isinstance(value := values[at], float | np.floating):
                whole |= {at: int(value)} if abs(float(value)) < 2**53 and value % 1 == 0 else {}
            elif self._joins and (match := re.match(FLOAT_ID, str(value))):
                whole[at] = match[1]
        if whole:
            numbers = self.numbers(text := as_text(whole.get(at, value) for at, value in enumerate(values)))
        return text, numbers

    def as_stored(self, text: pa.Array, numbers: np.ndarray) -> pa.Array:
        """In the type that the training data had, if they all fit it."""
        if not pa.types.is_integer(self._ids.type):
            return text
        fit = numbers.min(initial=0) >= 0 or all(
            pc.match_substring_regex(text, WHOLE_NUMBER).to_numpy(False) | (numbers >= 0)
        )
        return text.cast(self._ids.type) if fit else text
