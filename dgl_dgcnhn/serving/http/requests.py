"""What a request may ask, and its limits. The descriptions appear in /openapi.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Self

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from dgl_dgcnhn.serving.filters import parse_where

MOST_BODY_BYTES = 2**20
MOST_K = 1000
MOST_USERS = 1000
MOST_IDS = 10_000  # in a list, and in all users' lists together
MOST_LISTED, MOST_EXPLAINED = 100_000, 2000  # items in one answer
MOST_FILTERS = 20
# The most that a light request has.
LIGHT_USERS = 4
LIGHT_LISTED = 1000
LIGHT_EXPLAINED = 50
LIGHT_IDS = 1000
LIGHT_HISTORY = 1000  # the stored items of each user
_LIGHT_SCORES = 2**20  # users times items

Id = str | StrictInt
Ids = Annotated[list[Id], Field(max_length=MOST_IDS)]
ByUser = Annotated[dict[str, Ids], Field(max_length=MOST_USERS)]
K = Annotated[int, Field(ge=1, le=MOST_K, description="the length of a list")]


def _at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} are past the limit of {limit:,}. Split the request")


@dataclass(frozen=True)
class Size:
    """What a request's time follows."""

    users: Sequence[Id]
    answers: int  # items, in all lists together
    ids: int  # of items, that come with the request
    explain: bool

    def is_light(self, heavy_users: frozenset[str], items: int) -> bool:
        """Returns whether it takes about as long as a few plain lists of that many items."""
        return (
            len(self.users) <= max(1, min(LIGHT_USERS, _LIGHT_SCORES // items))
            and self.answers <= (LIGHT_EXPLAINED if self.explain else LIGHT_LISTED)
            and self.ids <= LIGHT_IDS
            and heavy_users.isdisjoint(str(user).strip().removesuffix(".0") for user in self.users)
        )


def _count(*lists: ByUser | None) -> int:
    return sum(len(ids) for by_user in lists for ids in (by_user or {}).values())


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class _Query(_Request):
    """Read here, since FastAPI's way inspects each field's type anew for every request, at a fifth of its cost."""

    k: K = 20
    exclude_item: tuple[str, ...] = ()
    """an item to leave out; may be repeated"""
    where: Annotated[tuple[str, ...], Field(max_length=MOST_FILTERS)] = ()
    """`COLUMN=VALUE`, a feature that an item must have; may be repeated"""

    @classmethod
    @cache
    def _repeatable(cls) -> set[str]:
        return {name for name, field in cls.model_fields.items() if isinstance(field.default, tuple)}

    @classmethod
    def of(cls, query: list[tuple[str, str]]) -> Self:
        values: dict[str, Any] = {}
        for name, value in query:
            if name in cls._repeatable():
                values.setdefault(name, []).append(value)
            elif values.setdefault(name, value) != value:
                raise RequestValidationError(
                    [{"loc": ("query", name), "msg": "it takes one value. Ask for each in turn"}]
                )
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise RequestValidationError([x | {"loc": ("query", *x["loc"])} for x in error.errors()]) from None

    @classmethod
    def described(cls) -> dict[str, Any]:
        """For /openapi.json."""
        schema = cls.model_json_schema()
        return {
            "parameters": [
                {"name": name, "in": "query", "required": name in schema["required"], "schema": field}
                | {"description": field.get("description", "")}
                for name, field in schema["properties"].items()
            ]
        }

    def options(self) -> dict[str, Any]:
        return {"exclude_items": self.exclude_item or None, "where": parse_where(self.where)}


class SimilarQuery(_Query):
    item: Annotated[str, Field(min_length=1)]

    def size(self) -> Size:
        return Size((), self.k, len(self.exclude_item), explain=False)


class RecommendQuery(_Query):
    user: Annotated[str, Field(min_length=1)]
    history: tuple[str, ...] = ()
    """an item of the user's since training; may be repeated"""
    new_only: bool = False
    explain: bool = False

    def options(self) -> dict[str, Any]:
        return super().options() | {"new_only": self.new_only, "explain": self.explain}

    def size(self) -> Size:
        return Size([self.user], self.k, len(self.history) + len(self.exclude_item), self.explain)


class _Body(_Request):
    histories: ByUser | None = None
    """by user: its items since training, with one entry for each event"""
    explain: bool = False
    """add each scorer's `shares` of a score, and `because`: the user's items that added most"""

    def _check_sizes(self, answers: int, *more: ByUser | None) -> None:
        _at_most(
            MOST_EXPLAINED if self.explain else MOST_LISTED, answers, "explained items" if self.explain else "items"
        )
        for lists in (self.histories, *more):
            _at_most(MOST_IDS, _count(lists), "ids of the users' items")


class RecommendBody(_Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"users": ["alice"], "histories": {"alice": ["a1"]}}]})

    users: Annotated[list[Id], Field(min_length=1, max_length=MOST_USERS)]
    """known or not: a new user's list follows its history, or without one is of popular items"""
    k: K = 20
    items: Ids | None = None
    """an allow-list"""
    exclude_items: Ids | None = None
    """a block-list"""
    exclude: ByUser | None = None
    """by user: a block-list of its own"""
    where: Annotated[dict[str, Id | Ids], Field(max_length=MOST_FILTERS)] | None = None
    """by feature column: a value that an item must have, or several of which it must have one"""
    new_only: bool = False
    """under blend.repeats, leave out what the user has"""

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        self._check_sizes(len(self.users) * self.k, self.exclude)
        return self

    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"users", "k", "histories"}) | {"fresh": self.histories}

    def size(self) -> Size:
        lists = (
            self.items or (),
            self.exclude_items or (),
            *(x for x in (self.where or {}).values() if isinstance(x, list)),
        )
        ids = _count(self.histories, self.exclude) + sum(map(len, lists))
        return Size(self.users, len(self.users) * self.k, ids, self.explain)


class ScoreBody(_Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"users": ["alice"], "items": ["a1", "b2"]}]})

    users: Ids
    """one for all the items, or one for each"""
    items: Ids

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        _at_most(MOST_USERS, len(set(self.users)), "different users")
        self._check_sizes(len(self.items))
        return self

    def size(self) -> Size:
        return Size(list(set(self.users)), len(self.items), _count(self.histories), self.explain)
