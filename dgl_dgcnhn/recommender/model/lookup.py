"""From raw ids, in any form that training accepts, to their numbers."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import TypeAliasType

from dgl_dgcnhn.data import values
from dgl_dgcnhn.data.ids import as_integers
from dgl_dgcnhn.data.values import canonical_ids
from dgl_dgcnhn.errors import UserError

Ids = TypeAliasType("Ids", Iterable[Any] | str | int)


_KNOWN_FOR_A_SEARCH = 1000  # a binary search takes about as long as hashing that many ids
_KNOWN_FOR_A_LOOKUP = 30  # and a lookup in a dict, which takes 100 bytes an id
_IN_A_DICT = 2**16


def listed(ids: Any) -> list[Any]:
    """Returns one id or several as a list."""
    ids = ids.to_numpy() if getattr(ids, "ndim", 0) == 2 and hasattr(ids, "iloc") else ids
    ids = ids.to_pylist() if hasattr(ids, "to_pylist") else values.as_python(ids)
    several = isinstance(ids, Iterable) and not isinstance(ids, str | bytes)
    return [one if type(one) in (str, int) else values.as_python(one) for one in (ids if several else [ids])]


def as_text(ids: Iterable[Any]) -> pa.Array:
    try:
        return pa.array([str(one if type(one) in (str, int) else values.as_text(one)) for one in ids], pa.string())
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise UserError(
            f"The id {error.object!r} is not UTF-8 text. Give it as in the data, in a UTF-8 locale."
        ) from None


def _in_stored_order(raw: Any) -> tuple[int, bytes]:
    return len(text := str(raw).encode()), text


class IdIndex:
    """Ids are matched as text, in any of their spellings. The number of an unknown one is -1."""

    def __init__(self, ids: pa.Array, in_order: bool) -> None:
        self._ids = ids
        self._in_order = in_order

    def _search(self, text: str) -> int:
        at = bisect_left(self._ids, _in_stored_order(text), key=lambda known: _in_stored_order(known.as_py()))
        return at if at < len(self._ids) and str(self._ids[at].as_py()) == text else -1

    @cached_property
    def _by_text(self) -> dict[str, int]:
        return {text: number for number, text in enumerate(self._ids.cast(pa.large_string()).to_pylist())}

    def _exactly(self, ids: pa.Array) -> np.ndarray:
        if len(self._ids) <= _IN_A_DICT and len(ids) <= len(self._ids) // _KNOWN_FOR_A_LOOKUP:
            return np.array([self._by_text.get(str(one), -1) for one in ids.to_pylist()], np.int64)
        if self._in_order and len(ids) <= 1 + len(self._ids) // _KNOWN_FOR_A_SEARCH:
            return np.array([self._search(str(one)) for one in ids.to_pylist()], np.int64)
        # The hash table is built from the few asked for, not from the many known.
        asked = ids.cast(pa.large_string()).dictionary_encode()
        which = pc.index_in(self._ids.cast(pa.large_string()), asked.dictionary).fill_null(-1).to_numpy()
        numbers = np.full(len(asked.dictionary), -1)
        numbers[which[which >= 0]] = np.flatnonzero(which >= 0)
        return numbers[asked.indices.to_numpy()]

    @cached_property
    def _stored_otherwise(self) -> dict[str, int]:
        """The numbers by canonical id, where a run has stored another spelling."""
        if pa.types.is_integer(self._ids.type):
            return {}
        canonical = canonical_ids(self._ids)
        numbers = np.flatnonzero(pc.not_equal(canonical, self._ids).to_numpy(False))
        return dict(zip(canonical.take(numbers).to_pylist(), numbers.tolist(), strict=True))

    def _in_other_spellings(self, ids: pa.Array, numbers: np.ndarray) -> np.ndarray:
        """Returns `numbers`, with those filled in that weren't found as they were spelled."""
        missed = np.flatnonzero(numbers < 0)
        if not len(missed):
            return numbers
        canonical = canonical_ids(ids.take(missed).cast(pa.large_string()))
        found = self._exactly(canonical)
        if self._stored_otherwise:
            found = np.maximum(found, [self._stored_otherwise.get(one, -1) for one in canonical.to_pylist()])
        numbers[missed] = found
        return numbers

    def numbers(self, ids: pa.Array) -> np.ndarray:
        return self._in_other_spellings(ids, self._exactly(ids))

    def find(self, ids: Ids) -> tuple[pa.Array, np.ndarray]:
        """Their text and their numbers. A known id's text is as stored, and another's is canonical."""
        numbers = self._exactly(text := as_text(listed(ids)))
        if numbers.min(initial=0) >= 0:
            return text, numbers
        numbers = self._in_other_spellings(text, numbers)
        stored = self._ids.take(numbers.clip(min=0)).cast(pa.string())
        return pc.if_else(numbers >= 0, stored, canonical_ids(text)), numbers

    def as_stored(self, text: pa.Array, numbers: np.ndarray) -> pa.Array:
        """In the type that the training data had, if they all fit it."""
        if not pa.types.is_integer(self._ids.type):
            return text
        return text.cast(self._ids.type) if numbers.min(initial=0) >= 0 else as_integers(text, self._ids.type)
