"""Which column plays which role, such as the user, the item or the time."""

import re
import unicodedata
from collections.abc import Sequence

from dgl_dgcnhn.config import DataConfig
from dgl_dgcnhn.errors import BadEvents, UserError

_ID_STEMS = {
    "user": "user customer visitor member client account reviewer shopper buyer",
    "item": "item product movie article book song track business artist anime video content listing",
}
_EVENT_TYPES = "event eventtype eventname action actiontype behavior behaviortype behaviour interactiontype"
_NAMES = {
    "user": "uid username",
    "item": "iid sku asin parentasin isbn stockcode",
    "time": "timestamp time ts datetime date eventtime eventtimestamp eventdate createdat timems unixreviewtime "
    "invoicedate orderdate purchasedate tdat",
    "rating": "rating stars overall bookrating score",
    "quantity": "quantity qty",
    "weight": _EVENT_TYPES,
    "kind": _EVENT_TYPES,
    "basket": "orderid ordernumber orderno invoiceno invoiceid invoicenumber basketid basket invoice "
    "transactionid cartid receiptid",
    "status": "orderstatus linestatus itemstatus financialstatus status",
}
# These count only where no usual name does.
_RARER = {
    "user": "custid personid profileid playerid listenerid subscriberid studentid sessionid",
    "item": "prodid skuid gameid appid recipeid newsid venueid poiid placeid locationid albumid courseid postid",
    "time": "unixtime unixtimestamp timestampms epoch created createdon checkintime transactiondate reviewtime",
    "rating": "starrating userrating reviewscore reviewrating liked thumbs",
    "quantity": "itemquantity lineitemquantity productquantity orderquantity quantityordered qtyordered units",
    "weight": "type interaction",
    "kind": "transactiontype ordertype activity activitytype feedback feedbacktype type interaction",
    "basket": "order transaction receipt cart visitid sessionid",
    "status": "",
}
# Of columns that are not taken by their name, but may be filled where the usual one is not.
_STAND_INS = {
    "user": f"({_ID_STEMS['user'].replace(' ', '|')}|session|anon|device|cookie|distinct|guest).*id$|email$|username",
    "item": f"({_ID_STEMS['item'].replace(' ', '|')}|variant).*(id|code)$|sku",
    "time": "date|time",
}


def normalize(name: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` are one name."""
    name = unicodedata.normalize("NFC", re.sub(r":(token|float)(_seq)?$", "", name.strip()))
    return re.sub(r"[\W_]", "", name).casefold()


def roles_needed(config: DataConfig) -> list[str]:
    """Returns the roles that a log must have a column for."""
    further = {
        "time": config.split != "random",
        "rating": config.min_rating is not None or (config.negative_feedback and config.rating_column is not None),
        "quantity": config.negative_feedback and config.quantity_column is not None,
        "weight": config.has_weights,
    }
    return ["user", "item", *(role for role, needed in further.items() if needed)]


def candidates(names: Sequence[str], role: str, config: DataConfig) -> list[int]:
    """The positions of the columns that could play `role`."""
    plain = [normalize(name) for name in names]
    chosen = getattr(config, f"{role}_column", None)
    if chosen is not None:
        exact = [at for at, name in enumerate(names) if name == chosen]
        return exact or [at for at, name in enumerate(plain) if name == normalize(chosen)]
    stems = _ID_STEMS.get(role, "").split()
    known = {*_NAMES[role].split(), *stems, *(stem + "id" for stem in stems)}
    # Beside `product_id`, a column `product` or `product_name` is a label.
    usual = [at for at, name in enumerate(plain) if name in known and name.removesuffix("name") + "id" not in plain]
    return usual or [at for at, name in enumerate(plain) if name in _RARER[role].split()]


def stand_ins(names: Sequence[str], role: str) -> list[str]:
    return [name for name in names if role in _STAND_INS and re.search(_STAND_INS[role], normalize(name))]


def two_candidates(role: str, names: Sequence[str], source: str) -> UserError:
    return (UserError if role in _ID_STEMS else BadEvents)(
        f"In {source}, {' and '.join(map(repr, names))} could each be the {role} column. "
        f"Choose with --set data.{role}_column=NAME."
    )


def _feedback_columns(names: Sequence[str], config: DataConfig, found: dict[str, int]) -> dict[str, int]:
    """Returns the further columns that may show a row to be no like, and the time that puts such rows in order."""

    def likeliest(role: str) -> int | None:
        usual = _NAMES[role].split()
        free = [at for at in candidates(names, role, config) if at not in (found["user"], found["item"])]
        return min(free, key=lambda at: [*usual, normalize(names[at])].index(normalize(names[at])), default=None)

    roles = ("rating", "quantity", "status") if config.event_weights else ("rating", "quantity", "status", "kind")
    more = {role: at for role in roles if role not in found and (at := likeliest(role)) is not None}
    may_need_order = more or "rating" in found or "quantity" in found or "weight" in found
    if may_need_order and "time" not in found and (at := likeliest("time")) is not None:
        more["time"] = at
    return more


def find_columns(names: Sequence[str], config: DataConfig, source: str) -> dict[str, int]:
    """Returns each role's position. Further candidates, between which the values decide, are named like `user 2`."""
    found = {}
    roles = roles_needed(config)
    if config.wants_times and "time" not in roles and (config.time_column or candidates(names, "time", config)):
        roles.append("time")
    for role in roles:
        matches = candidates(names, role, config)
        way_out = f"--set data.{role}_column=NAME"
        error = UserError if role in _ID_STEMS else BadEvents
        if len(matches) > 1 and role not in _STAND_INS:
            raise two_candidates(role, [names[at] for at in matches], source)
        if not matches:
            chosen = getattr(config, f"{role}_column")
            wanted = f"column {chosen!r}" if chosen else f"{role} column with a usual name"
            why = (
                ""
                if chosen
                else {"time": f" for data.split={config.split}", "rating": " for data.min_rating"}.get(role, "")
            )
            shown = ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)
            raise error(f"{source} has no {wanted}{why}; its columns are {shown}. Name one with {way_out}.")
        found[role] = matches[0]
        found |= {f"{role} {number}": at for number, at in enumerate(matches[1:], 2)}
    if found["user"] == found["item"]:
        raise UserError(f"In {source}, one column is both user and item. Set data.user_column and data.item_column.")
    baskets = [at for at in candidates(names, "basket", config) if at not in found.values()]
    if baskets and not config.is_later:
        found["basket"] = baskets[0]
    elif config.basket_column and not config.is_later:
        raise UserError(f"{source} has no column {config.basket_column!r} beside its ids. Correct data.basket_column.")
    return found | _feedback_columns(names, config, found) if config.negative_feedback else found
