"""What a caller may ask. An option that is declared here exists in Python, on the command line and over HTTP."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar, get_type_hints

from typing_extensions import TypeAliasType

from dgl_dgcnhn.errors import UserError

T = TypeVar("T")

OPERATOR = re.compile("[!<>=~^≠≤≥]")

# Plain types look the same everywhere. Each of these has a form of its own in cli/options.py and http/requests.py.
Ids = TypeAliasType("Ids", Iterable[Any] | str | int)
Where = TypeAliasType("Where", Mapping[str, Any])  # by feature column, the values of which an item must have one
ByUser = TypeAliasType(
    "ByUser", Any
)  # anything that `train` takes as raw data, or a dict of each user's items or events


def _option(default: T, description: str) -> T:
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What every kind of list takes. They are applied before the top k."""

    k: int = _option(20, "the length of a list")
    items: Ids | None = _option(None, "an allow-list")
    exclude_items: Ids | None = _option(None, "a block-list")
    where: Where | None = _option(None, "a feature that an item must have, or one of several values of it")
    allow_unknown: bool = _option(False, "go on although most ids of a list or a log are unknown, or look misspelled")

    def __post_init__(self) -> None:
        if self.k < 1:
            raise UserError(f"k can't be {self.k}. Ask for at least 1 item.")


@dataclass(frozen=True, kw_only=True)
class Request(Rules):
    """For the lists of some users."""

    users: Ids | None = None  # all by default. Each way in has its own words for them
    fresh: ByUser | None = _option(None, "the users' events since training, oldest first")
    exclude: ByUser | None = _option(None, "pairs of a user and an item that its list must not hold")
    new_only: bool = _option(False, "under blend.repeats, only items that are new to the user")
    explain: bool = _option(False, "add each term's `shares` of a score, and `because`: the items that added most")


class RequestOption(NamedTuple):
    name: str
    kind: Any  # its type
    default: Any
    description: str


def options_of(request: type[Rules]) -> Iterator[RequestOption]:
    kinds = get_type_hints(request)
    for each in fields(request):
        if "description" in each.metadata:
            yield RequestOption(each.name, kinds[each.name], each.default, each.metadata["description"])


def no_operators(condition: str) -> UserError:
    return UserError(
        f"The filter {condition[:80]!r} compares or negates, and filters only match whole values. "
        "Write COLUMN=VALUE for each value that is wanted, or give an allow-list or a block-list."
    )


def parse_where(conditions: Iterable[str]) -> Where:
    where: dict[str, list[str]] = {}
    for column, equals, value in (condition.partition("=") for condition in conditions):
        if not equals:
            if OPERATOR.search(column):
                raise no_operators(column)
            raise UserError(f"The filter {column[:80]!r} has no value. Write COLUMN=VALUE, such as genres=Comedy")
        where.setdefault(column, []).append(value)
    return where
