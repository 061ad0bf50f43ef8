"""Which column plays which role, such as the user, the item or the time."""

import re
from collections.abc import Sequence

from dgl_dgcnhn.data.event_types import kind_of_flag
from dgl_dgcnhn.data.reading import a_few
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.values import normalize
from dgl_dgcnhn.errors import BadTimes, NoTimes, UserError

FLAG = "flag:"  # and its name, as the role of a 0/1 column
NO_COLUMN = "none"  # as a role's setting

_ID_STEMS = {
    "user": "user customer visitor member client account reviewer shopper buyer",
    "item": "item product movie article book song track business artist anime video content listing",
}
# By role: its usual names, and rarer ones that count only where no usual one does.
_NAMES = {
    "user": (
        "uid username",
        "custid personid profileid playerid listenerid subscriberid studentid distinctid userpseudoid sessionid",
    ),
    "item": (
        "iid sku asin parentasin isbn stockcode",
        "prodid skuid gameid appid recipeid newsid venueid poiid placeid locationid albumid courseid postid nextitem",
    ),
    "time": (
        "timestamp time ts datetime date eventtime eventtimestamp eventdate createdat timems unixreviewtime "
        "invoicedate orderdate purchasedate tdat",
        "unixtime unixtimestamp timestampms epoch created createdon checkintime transactiondate reviewtime",
    ),
    "step": ("timeframe timeoffset step seq sequence sequencenumber eventindex hitnumber addtocartorder", ""),
    "history": ("itemidlist history itemhistory clickhistory previtems previousitems histitemid itemsequence", ""),
    "basket": (
        "orderid ordernumber orderno invoiceno invoiceid invoicenumber basketid basket invoice transactionid cartid "
        "receiptid",
        "order transaction receipt cart visitid sessionid",
    ),
    "weight": ("", ""),
    "rating": ("rating stars overall bookrating score", "starrating userrating reviewscore reviewrating liked thumbs"),
    "quantity": (
        "quantity qty",
        "itemquantity lineitemquantity productquantity orderquantity quantityordered qtyordered units",
    ),
    "status": ("orderstatus linestatus itemstatus financialstatus status", ""),
    "event": (
        "event eventtype eventname action actiontype behavior behaviortype behaviour interactiontype transactiontype "
        "ordertype activity activitytype feedback feedbacktype type interaction",
        "",
    ),
}
_SETTLED_BY_VALUES = ("user", "item", "time", "event")
# The keys under which trackers nest an event's own fields. Others, such as `product.rating`, describe something else.
_ENVELOPES = r"(?i)^((event_?)?(properties|params|data)|payload|attributes|ecommerce|(line_?)?items|products|events)\."
# Of columns that are not taken by their name, but may be filled where the usual one is not.
_STAND_INS = {
    "user": f"({_ID_STEMS['user'].replace(' ', '|')}|session|anon|device|cookie|distinct|guest).*id$|email$|username",
    "item": f"({_ID_STEMS['item'].replace(' ', '|')}|variant).*(id|code)$|sku",
    "time": "date|time",
}


def bare_name(name: str) -> str:
    """Returns `productid` for `properties.product_id`."""
    inner = re.sub(_ENVELOPES, "", name)
    return normalize(name) if inner == name else bare_name(inner)


def roles_needed(config: DataConfig) -> list[str]:
    """Returns the roles that a log must have a column for."""
    further = {
        "time": config.split != "random",
        "rating": config.min_rating is not None,
        "event": config.event_weights is not None or not (config.target_event is None or config.is_later),
    }
    return [role for role in _roles_read(config) if further.get(role) or _is_stated(role, config) or role in _ID_STEMS]


def _is_stated(role: str, config: DataConfig) -> bool:
    return getattr(config, f"{role}_column", None) not in (None, NO_COLUMN)


def _roles_read(config: DataConfig) -> list[str]:
    is_read = dict.fromkeys(("rating", "quantity", "status", "event", "time"), config.negative_feedback)
    is_read["rating"] |= config.min_rating is not None
    is_read["event"] |= config.event_weights is not None or config.target_event is not None
    is_read["time"] |= config.reads_times
    is_read |= {"step": config.uses_times, "basket": not config.is_later}
    return [role for role in _NAMES if is_read.get(role, True)]


def candidates(names: Sequence[str], role: str, config: DataConfig) -> list[int]:
    """Returns the positions of the columns that could play `role`, the likeliest first."""
    plain = [bare_name(name) for name in names]
    if (chosen := getattr(config, f"{role}_column", None)) is not None:
        exact = [at for at, name in enumerate(names) if name == chosen]
        alike = [at for at, name in enumerate(names) if normalize(chosen) in (normalize(name), plain[at])]
        if exact or alike or not (config.is_later and role in _ID_STEMS):  # a later log may have the usual names
            return exact or alike
    usual, rarer = map(str.split, _NAMES[role])
    usual += [stem + ending for stem in _ID_STEMS.get(role, "").split() for ending in ("", "id")]
    # Beside `product_id`, a column `product` or `product_name` is a label.
    found = [at for at, name in enumerate(plain) if name in usual and name.removesuffix("name") + "id" not in plain]
    found = found or [at for at, name in enumerate(plain) if name in rarer]
    return sorted(found, key=lambda at: ([*usual, *rarer].index(plain[at]), names[at].count(".")))


def roles_of(names: Sequence[str], config: DataConfig) -> set[str]:
    return {role for role in _NAMES if candidates(names, role, config)}


def stand_ins(names: Sequence[str], role: str) -> list[str]:
    return [name for name in names if role in _STAND_INS and re.search(_STAND_INS[role], normalize(name))]


def two_candidates(role: str, names: Sequence[str], source: str) -> UserError:
    return (BadTimes if role == "time" else UserError)(
        f"In {source}, {' and '.join(map(repr, names))} could each be the {role} column. "
        f"Choose with --set data.{role}_column=NAME."
    )


def _missing(role: str, names: Sequence[str], config: DataConfig, source: str) -> UserError:
    reasons = {"time": f"data.split={config.split}", "rating": "data.min_rating", "event": "data.event_weights"}
    wanted = f"{role} column with a usual name" + (f" for {reasons[role]}" if role in reasons else "")
    if is_stated := _is_stated(role, config):
        wanted = f"column {getattr(config, f'{role}_column')!r}"
    return (NoTimes if role == "time" and not is_stated else UserError)(
        f"{source} has no {wanted}; its columns are {a_few(list(map(repr, names)), 12)}. "
        f"Name one with --set data.{role}_column=NAME."
    )


def _flags(names: Sequence[str], config: DataConfig, source: str) -> list[int]:
    stated = config.flag_columns
    if stated is None:
        return [at for at, name in enumerate(names) if kind_of_flag(bare_name(name)) is not None]
    if not config.is_later and (lacking := [name for name in stated if name not in names]):
        raise UserError(f"{source} has no column {lacking[0]!r}. Correct data.flag_columns.")
    return [names.index(name) for name in stated if name in names]


def find_columns(names: Sequence[str], config: DataConfig, source: str) -> dict[str, int]:
    """Returns each role's position. Further candidates, between which the values decide, are named like `user 2`."""
    found: dict[str, int] = {}
    needed = roles_needed(config)
    for role in _roles_read(config):
        matches = [at for at in candidates(names, role, config) if role in needed or at not in found.values()]
        if role == "event" and config.event_weights and "weight" in found and not _is_stated(role, config):
            matches = list(dict.fromkeys([found["weight"], *matches]))  # it may hold the types
        if role in needed and not matches:
            raise _missing(role, names, config, source)
        if role in needed and len(matches) > 1 and role not in _SETTLED_BY_VALUES:
            raise two_candidates(role, [names[at] for at in matches], source)
        for number, at in enumerate(matches if role in _SETTLED_BY_VALUES else matches[:1], 1):
            found[role if number == 1 else f"{role} {number}"] = at
    if found["user"] == found["item"]:
        raise UserError(f"In {source}, one column is both user and item. Set data.user_column and data.item_column.")
    if config.negative_feedback:
        taken = [at for role, at in found.items() if role != "basket"]
        found |= {FLAG + names[at]: at for at in _flags(names, config, source) if at not in taken}
    # Only rows that may be no likes need their order, unless the model does.
    has_feedback = any(role.startswith(("rating", "quantity", "status", "event", "weight", FLAG)) for role in found)
    return {role: at for role, at in found.items() if config.reads_times or has_feedback or not role.startswith("time")}
