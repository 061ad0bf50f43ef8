"""What the names of event types and of 0/1 columns mean."""

import re
from collections.abc import Mapping
from enum import IntEnum

import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.values import canonical_ids, normalize


class Kind(IntEnum):
    """No kind below 0 is a like. One that takes an event back is the negative of that event's kind."""

    OTHER = 0
    ORDER = 1
    CART = 2
    SAVE = 3
    VIEW = 4
    CHECKOUT = 5
    RETURN = -1
    UNCART = -2
    UNSAVE = -3
    SKIP = -6
    DISLIKE = -7
    IMPRESSION = -8


_SHOWN_AS = {Kind.OTHER: "like", Kind.UNCART: "removal from a cart", Kind.UNSAVE: "removal from a list"}
_ENDINGS = "(s|d|ed|red|ned)?"
_OBJECTS = "product|prod|item|listing|playlist(?=view)|track|song|video|post(?!al)|e?commerce"
_ADD = "add(ed|s)?"
_REMOVE = "(remov(e|al)|delete)(d|s)?"
_CART = "(cart|basket|bag|trolley)"
_SAVE = "(like|fav|favou?rite|save|follow|subscribe|bookmark|wish|wishlist|watchlist|star|pin|collect)"
_CLICK = "(click|select|tap)"
_MANY = f"(list|{_CART}|promo|result|collection|category|recommendation|carousel)"  # what shows many items at once
# Each kind's plain words, and the phrases of trackers. They are matched against the whole name without its object, so
# that `returning` is no return. The first kind that fits counts.
_WORDS = {
    Kind.DISLIKE: ("dislike|hate|thumbs?down|downvote|notinterested", "hide|hidden|block"),
    Kind.SKIP: ("skip|skipped|dismiss", "un(hide|block|dislike)|.*(fail|error).*"),
    Kind.RETURN: (
        "refund|return|cancell?|chargeback|void",
        "(order|purchase|transaction)?(partial(ly)?|fully?)?(refund|return|cancell?|chargeback|void)(ation|ed|s)?"
        "(order|purchase|request|complete|create|issue|process)?",
    ),
    Kind.UNCART: ("uncart", f".*{_REMOVE}.*{_CART}.*|.*{_CART}.*{_REMOVE}.*|(sc|list)?{_REMOVE}"),
    Kind.UNSAVE: (f"un{_SAVE}", f".*{_REMOVE}.*"),
    Kind.IMPRESSION: (
        "impression|shown",
        f"(?!.*({_CLICK}|addto))(.*(impression|shown|expos(e|ure)|display|render|inview|present).*|(rec.*|ad)?served"
        f"|.*{_MANY}.*view.*|.*view.*{_MANY}.*|scview|search)",
    ),
    Kind.CART: (f"({_ADD})?(to|in)?{_CART}", f".*({_ADD}.*|to){_CART}.*|.*{_CART}.*{_ADD}|(sc|list)?{_ADD}"),
    Kind.ORDER: (
        "purchase|order|buy|bought|conversion|convert",
        "transaction|sale|paid|(order|purchase|checkout)(complete|place|confirm|success|create)"
        "|(place|complete)d?(order|purchase|payment)",
    ),
    Kind.CHECKOUT: ("begincheckout", f".+checkout.*|checkout.+|.*({_CART}|payment|shipping).*"),
    Kind.SAVE: (f"{_SAVE}|thumbs?up|upvote", f"{_ADD}(to.+|{_SAVE}|list)|.+{_ADD}"),
    Kind.VIEW: ("view|click|watch|play|listen", f".*((?<!re)view|{_CLICK}|visit|detail).*|pv"),
}


def kind_of(name: str) -> Kind:
    """`Order Refunded`, `refund_item` and `refunds` are all a return."""
    verb = re.sub(_OBJECTS, "", normalize(name))
    fitting = (kind for kind, names in _WORDS.items() if re.fullmatch(f"({'|'.join(names)}){_ENDINGS}", verb))
    return next(fitting, Kind.OTHER)


def kind_of_flag(name: str) -> Kind | None:
    """Returns what a 1 stands for in a column such as `is_click` or `label`, or None if it has no such name."""
    word = re.sub("^(is|has|was|did)|flag$", "", normalize(name))
    if word in ("label", "target", "interacted"):
        return Kind.VIEW
    return next((kind for kind, (words, _) in _WORDS.items() if re.fullmatch(f"({words}){_ENDINGS}", word)), None)


def type_names(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns the event types as text. A column of lists or objects has none."""
    if pa.types.is_nested(column.type):
        return pa.chunked_array([pa.nulls(len(column), pa.string())])
    return column.cast(pa.large_string())


def weight_of(name: str, weights: Mapping[str, float]) -> float | None:
    asked, *stated = pc.utf8_lower(canonical_ids(pa.array([name, *weights], pa.string()))).to_pylist()
    return dict(zip(stated, weights.values(), strict=True)).get(asked)


def read_types(column: pa.ChunkedArray, config: DataConfig, reading: Reading) -> dict[str, pa.ChunkedArray]:
    """Returns each row's `kind`, and under `data.event_weights` its `weight`.

    A type that has a weight is a like or a dislike by its sign, whatever its name.
    """
    column = type_names(column)
    names, rows = pc.value_counts(column.drop_null()).flatten()
    kinds = {name: kind_of(name) for name in names.to_pylist()}
    # Alone, it is the rival of `movie`.
    if any(kinds.values()) or config.conventions.get("kinds"):
        kinds |= {name: Kind.IMPRESSION for name in kinds if re.sub(_OBJECTS, "", normalize(name)) == "show"}
    weights = {name: weight_of(name, config.event_weights) if config.event_weights else 1 for name in kinds}
    for (name, weight), count in zip(weights.items(), rows.to_pylist(), strict=True):
        if config.event_weights and weight is not None:
            kinds[name] = Kind.DISLIKE if weight < 0 else max(kinds[name], Kind.OTHER)
        is_dropped = weight is None and kinds[name] >= 0
        taken_for = "nothing" if is_dropped else _SHOWN_AS.get(kinds[name], kinds[name].name.lower())
        reading.types.setdefault(name, {"rows": 0, "taken_for": taken_for})["rows"] += count
    places = pc.index_in(column, names)
    found = {"weight": pa.array(weights.values(), pa.float64()).take(places)} if config.event_weights else {}
    if config.negative_feedback:
        found["kind"] = pa.array(map(int, kinds.values()), pa.int8()).take(places).fill_null(Kind.OTHER.value)
    return found
