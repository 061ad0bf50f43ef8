"""What a caller may ask. An option that is declared here exists in Python, on the command line and over HTTP."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar, get_type_hints

from typing_extensions import TypeAliasType

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.model.lookup import Ids

T = TypeVar("T")

# Plain types look the same everywhere. Each of these has a form of its own in cli/options.py and http/requests.py.
# Conditions such as price<=5; or by column, the values of which an item must have one.
Where = TypeAliasType("Where", Iterable[str] | str | Mapping[str, Any])
Amounts = TypeAliasType("Amounts", Iterable[str] | str | Mapping[str, float])  # texts that end in a number, or a dict
ByUser = TypeAliasType(
    "ByUser", Any
)  # anything that `train` takes as raw data, or a dict of each user's items or events
ItemTable = TypeAliasType("ItemTable", Any)  # as `data.item_features` is
UserTable = TypeAliasType("UserTable", Any)  # as `data.user_features` is, or a list with a dict for each row


def _option(default: T, description: str) -> T:
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True, kw_only=True)
class Paging:
    """What every kind of list takes."""

    k: int = _option(20, "the length of a list")
    offset: int = _option(0, "the places to pass first, for a later page")

    def __post_init__(self) -> None:
        if self.k < 1:
            raise UserError(f"k can't be {self.k}. Ask for at least 1 item.")
        if self.offset < 0:
            raise UserError(f"The offset can't be {self.offset}. The first page has 0.")


@dataclass(frozen=True, kw_only=True)
class Rules(Paging):
    """What every list of items takes. They are applied before the top k."""

    items: Ids | None = _option(None, "an allow-list")
    exclude_items: Ids | None = _option(None, "a block-list")
    where: Where | None = _option(None, "conditions on an item's features, such as category=bag or price<=5")
    at_most: Amounts | None = _option(None, "the most items for each value of a column, as in category=2")
    boost: Amounts | None = _option(None, "lifts items, as in category=bag:1; 1 is the way from place 100 to place 10")
    catalogue: ItemTable | None = _option(None, "today's table of the items on offer, whose columns the rules read")
    allow_unknown: bool = _option(False, "go on although most ids of a list or a log are unknown, or look misspelled")


@dataclass(frozen=True, kw_only=True)
class Request(Rules):
    """For the lists of some users."""

    users: Ids | None = None  # by default all, or those of `attributes`. Each way in has its own words for them
    fresh: ByUser | None = _option(None, "the users' events since training, oldest first")
    exclude: ByUser | None = _option(None, "pairs of a user and an item that its list must not hold")
    attributes: UserTable | None = _option(None, "rows like those of data.user_features, for new users or changed ones")
    new_only: bool = _option(False, "only items that the user has had no event with")
    exact: bool = _option(False, "rank all items, although the model has an approximate index")
    explain: bool = _option(False, "add each term's `shares` of a score, and `because`: the items that added most")


@dataclass(frozen=True, kw_only=True)
class ForUsers(Paging):
    """For an item's audience."""

    new_only: bool = _option(False, "only users who have had no event with the item")


class RequestOption(NamedTuple):
    name: str
    kind: Any  # its type
    default: Any
    description: str


def options_of(request: type[Paging]) -> Iterator[RequestOption]:
    kinds = get_type_hints(request)
    for each in fields(request):
        if "description" in each.metadata:
            yield RequestOption(each.name, kinds[each.name], each.default, each.metadata["description"])


def rules_among(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a request's options that mean something without a user."""
    return {each.name: options[each.name] for each in fields(Rules) if each.name in options}
