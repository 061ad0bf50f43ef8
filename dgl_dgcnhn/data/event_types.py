"""What the usual names of event types mean."""

import re
from collections.abc import Mapping
from enum import IntEnum

import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.files.columns import normalize
from dgl_dgcnhn.data.values import is_text


class Kind(IntEnum):
    """No kind below 0 is a like. One that takes an event back is the negative of that event's kind."""

    OTHER = 0
    ORDER = 1
    CART = 2
    SAVE = 3
    VIEW = 4
    RETURN = -1
    UNCART = -2
    UNSAVE = -3
    SKIP = -5
    DISLIKE = -6


_REMOVE = "(remove|removed|delete|deleted)"
_CART = "(cart|basket|bag)"
_SAVE = "(like|fav|favou?rite|save|follow|subscribe|bookmark|wish|wishlist|watchlist|list)"
# Of whole names, so that `returning` is no return. The first that fits counts.
_NAMES = {
    Kind.DISLIKE: "dislike|thumbs?down|downvote|notinterested|hide|hidden|block",
    Kind.SKIP: "skip|skipped|dismiss",
    Kind.RETURN: "(partial|partially|full|fully)?(refund|return|cancell?|chargeback|void)(ation|requested)?",
    Kind.UNCART: f"{_REMOVE}(from)?{_CART}|{_CART}{_REMOVE}|{_REMOVE}",
    Kind.UNSAVE: f"{_REMOVE}(from)?{_SAVE}s?|{_SAVE}{_REMOVE}|un{_SAVE}",
    Kind.CART: f".*{_CART}.*",
    Kind.SAVE: f"((add|added)(to)?)?{_SAVE}s?|thumbs?up|upvote",
    Kind.VIEW: ".*(view|click|visit|impression|search|detail).*|pv",
    Kind.ORDER: "|purchase|buy|bought|transaction|sale|paid|checkout",
}
_OBJECTS = "product|item|order|track|song|video|post"


def _kind_of(name: str) -> Kind:
    """`Order Refunded`, `refund_item` and `refunds` are all a return."""
    verb = re.sub(_OBJECTS, "", normalize(name))
    if not verb and "order" not in normalize(name):
        return Kind.OTHER
    return next((kind for kind, names in _NAMES.items() if re.fullmatch(f"({names})(s|d|ed)?", verb)), Kind.OTHER)


def as_kinds(column: pa.ChunkedArray, weights: Mapping[str, float] | None = None) -> pa.ChunkedArray:
    """Returns each row's `Kind`. A type that has a weight is a like or a dislike by its sign, whatever its name."""
    if not is_text(column.type):
        if not (weights and pa.types.is_integer(column.type)):
            return pa.repeat(pa.scalar(Kind.OTHER.value, pa.int8()), len(column))
        column = column.cast(pa.string())
    stated = {name.lower(): weight for name, weight in (weights or {}).items()}

    def kind(name: str) -> Kind:
        if name.lower() not in stated:
            return _kind_of(name)
        return Kind.DISLIKE if stated[name.lower()] < 0 else max(_kind_of(name), Kind.OTHER)

    names = column.unique().drop_null()
    kinds = pa.array([kind(name).value for name in names.to_pylist()], pa.int8())
    return kinds.take(pc.index_in(column, names)).fill_null(Kind.OTHER.value)
