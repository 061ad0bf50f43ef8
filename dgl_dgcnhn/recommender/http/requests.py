"""The forms of a request over HTTP, and their limits. The descriptions appear in /openapi.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from types import NoneType
from typing import Annotated, Any, NotRequired, Self, get_args

from fastapi.exceptions import RequestValidationError
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    StrictInt,
    ValidationError,
    create_model,
    model_validator,
    with_config,
)
from typing_extensions import TypedDict

from dgl_dgcnhn.recommender.lists import request
from dgl_dgcnhn.recommender.model.lookup import Ids

MOST_BODY_BYTES = 2**20
MOST_K = 1000
MOST_OFFSET = 10_000
MOST_USERS = 1000
MOST_IDS = 10_000  # in a list, and in all users' lists together
MOST_LISTED = 100_000  # items in one answer
MOST_EXPLAINED = 2000
MOST_FILTERS = 20
MOST_ATTRIBUTES = 100
# The most that a light request has.
LIGHT_USERS = 4
LIGHT_LISTED = 1000
LIGHT_EXPLAINED = 50
LIGHT_IDS = 1000
LIGHT_HISTORY = 1000  # the stored items of each user
_LIGHT_SCORES = 2**20  # users times items

Id = str | StrictInt
IdsField = Annotated[list[Id], Field(max_length=MOST_IDS)]


@with_config(ConfigDict(extra="forbid"))
class Event(TypedDict):
    item: Id
    type: NotRequired[str]
    time: NotRequired[str | StrictInt | FiniteFloat]


EventsField = Annotated[list[Id | Event], Field(max_length=MOST_IDS)]
ByUserField = Annotated[dict[str, EventsField], Field(max_length=MOST_USERS)]
Value = str | StrictInt | FiniteFloat | bool | None
Row = Annotated[dict[str, Value | list[Value]], Field(max_length=MOST_ATTRIBUTES)]
Rows = Annotated[list[Row], Field(min_length=1, max_length=MOST_USERS)]
K = Annotated[int, Field(ge=1, le=MOST_K)]


def _at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} are past the limit of {limit:,}. Split the request")


@dataclass(frozen=True)
class RequestSize:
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


# The type of each kind of option that is no plain value. A query has no form for lists by user.
_IN_A_BODY = {
    Ids | None: IdsField | None,
    request.Where | None: Annotated[dict[str, Id | IdsField] | list[str], Field(max_length=MOST_FILTERS)] | None,
    request.Amounts | None: Annotated[dict[str, FiniteFloat] | list[str], Field(max_length=MOST_FILTERS)] | None,
    request.ByUser | None: ByUserField | None,
    request.UserTable | None: Rows | None,
}
_IN_A_QUERY = {
    Ids | None: list[str] | None,
    request.Where | None: Annotated[list[str], Field(max_length=MOST_FILTERS)] | None,
    request.Amounts | None: Annotated[list[str], Field(max_length=MOST_FILTERS)] | None,
}
_BOUNDED = {"k": K, "offset": Annotated[int, Field(ge=0, le=MOST_OFFSET)]}
_PLAIN = (bool, int, float, str)
_DEFAULTS = {"allow_unknown": True}  # live traffic brings new users and items, and must get its lists
_NAMES_IN_A_BODY = {"fresh": "histories"}
_NAMES_IN_A_QUERY = {"exclude_items": "exclude_item"}


class _Form(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


def _form_of(kind: type[request.Paging], in_a_query: bool) -> Any:
    """Returns a model with the request's options. None of them can name a file of the server's."""
    types = _IN_A_QUERY if in_a_query else _IN_A_BODY
    fields: dict[str, Any] = {}
    for option in request.options_of(kind):
        is_plain = set(get_args(option.kind) or [option.kind]) - {NoneType} <= set(_PLAIN)
        if is_plain or option.kind in types:
            alias = (_NAMES_IN_A_QUERY if in_a_query else _NAMES_IN_A_BODY).get(option.name)
            field = Field(_DEFAULTS.get(option.name, option.default), description=option.description, alias=alias)
            fields[option.name] = _BOUNDED.get(option.name) or types.get(option.kind, option.kind), field
    return create_model(kind.__name__, __base__=_Form, **fields)


def _ids_in(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_ids_in, value.values()))
    return len(value) if isinstance(value, list) else 0


def _check_sizes(form: Any, answers: int) -> None:
    _at_most(MOST_EXPLAINED if form.explain else MOST_LISTED, answers, "explained items" if form.explain else "items")
    for value in vars(form).values():
        if isinstance(value, dict):
            _at_most(MOST_IDS, _ids_in(value), "ids of the users' items")
    _at_most(MOST_ATTRIBUTES, len({name for row in form.attributes or () for name in row}), "columns of attributes")


class _Query(_Form):
    """Read here, since FastAPI's way inspects each field's type anew for every request, at a fifth of its cost."""

    @classmethod
    @cache
    def parameters(cls) -> list[dict[str, Any]]:
        """Returns them as /openapi.json lists them."""
        schema = cls.model_json_schema()
        return [
            {"name": name, "in": "query", "required": name in schema.get("required", ()), "schema": field}
            | {"description": field.get("description", "")}
            for name, field in schema["properties"].items()
        ]

    @classmethod
    @cache
    def _repeatable(cls) -> set[str]:
        return {
            each["name"] for each in cls.parameters() if "items" in each["schema"].get("anyOf", [each["schema"]])[0]
        }

    @classmethod
    def of(cls, query: list[tuple[str, str]]) -> Self:
        values: dict[str, Any] = {}
        for name, value in query:
            if name in cls._repeatable():
                values.setdefault(name, []).append(value)
            elif values.setdefault(name, value) != value:
                fault = {"loc": ("query", name), "msg": "it takes one value. Ask for each in turn"}
                raise RequestValidationError([fault])
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise RequestValidationError([x | {"loc": ("query", *x["loc"])} for x in error.errors()]) from None

    def options(self, *others: str) -> dict[str, Any]:
        """Returns what it was given as Python takes it, without those other fields."""
        given = {name: getattr(self, name) for name in self.model_fields_set.difference(others)}
        return {name: value for name, value in _DEFAULTS.items() if name in vars(self)} | given


_RulesInAQuery: Any = _form_of(request.Rules, in_a_query=True)
_ForUsersInAQuery: Any = _form_of(request.ForUsers, in_a_query=True)
_RequestInAQuery: Any = _form_of(request.Request, in_a_query=True)
_RequestInABody: Any = _form_of(request.Request, in_a_query=False)


class SimilarQuery(_Query, _RulesInAQuery):
    item: Annotated[str, Field(min_length=1)]

    def size(self) -> RequestSize:
        return RequestSize((), self.offset + self.k, _ids_in(vars(self)), explain=False)


class TogetherQuery(_Query, _RulesInAQuery):
    item: list[str]
    """each item of the basket"""

    size = SimilarQuery.size


class AudienceQuery(_Query, _ForUsersInAQuery):
    item: Annotated[str, Field(min_length=1)]


class RecommendQuery(_Query, _RequestInAQuery):
    user: Annotated[str, Field(min_length=1)] | None = None
    """without one, the list is for the session in `history`, or else of what is trending"""
    history: list[str] | None = None
    """the user's items since training, oldest first"""

    def size(self) -> RequestSize:
        return RequestSize([self.user or ""], self.offset + self.k, _ids_in(vars(self)), self.explain)


class RecommendBody(_RequestInABody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"users": ["alice"], "histories": {"alice": ["a1"]}}]})

    users: Annotated[list[Id], Field(min_length=1, max_length=MOST_USERS)]
    """known or not: a new user's list follows its history and attributes, or without them is of popular items"""

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        _check_sizes(self, len(self.users) * self.k)
        _at_most(MOST_LISTED, len(self.users) * (self.offset + self.k), "places")
        return self

    def size(self) -> RequestSize:
        return RequestSize(
            self.users, len(self.users) * (self.offset + self.k), _ids_in(vars(self)) - len(self.users), self.explain
        )


class ScoreBody(_Form):
    model_config = ConfigDict(json_schema_extra={"examples": [{"users": ["alice"], "items": ["a1", "b2"]}]})

    users: IdsField
    """one for all the items, or one for each"""
    items: IdsField
    histories: ByUserField | None = None
    """by user: its items since training, oldest first, with one entry for each event"""
    attributes: Rows | None = None
    """rows like those of data.user_features"""
    explain: bool = False

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        _at_most(MOST_USERS, len(set(self.users)), "different users")
        _check_sizes(self, len(self.items))
        return self

    def size(self) -> RequestSize:
        return RequestSize(list(set(self.users)), len(self.items), _ids_in(self.histories), self.explain)
