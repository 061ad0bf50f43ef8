"""The `data.*` settings."""

from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from dgl_dgcnhn.common.settings import Listed, NamedWeights, Proportion, Section, Seed, TableName

IN_MEMORY = "<a table in memory>"  # what the settings store for a DataFrame
TABLES = ("data.item_features", "data.user_features")  # the settings that name one


def _as_day(value: Any) -> date:
    try:
        return date.fromisoformat(str(value).strip().removesuffix(" 00:00:00"))
    except ValueError:
        raise ValueError("write a day, such as 2024-01-31") from None


def _as_type_name(value: Any) -> Any:
    """Some logs number their types."""
    return None if value == "none" else str(value) if type(value) is int else value


Day = Annotated[date, BeforeValidator(_as_day)]


class DataConfig(Section):
    validation: Proportion = 0.1
    """the share of the training pairs that is held out for validation; with 0, the last epoch is kept"""
    test: Proportion = 0.1
    """the share of the pairs that is held out for the test"""
    split: Literal["random", "time", "leave_last"] = "random"
    """`random`, `time` or `leave_last`"""
    seed: Seed = 0
    """the seed of the random split"""
    since: Day | None = None
    """the first [day to read](data.md#several-files-and-days), such as 2024-01-01"""
    until: Day | None = None
    """the last day to read"""
    format: Literal["auto", "table", "adjacency", "parquet", "jsonl"] = "auto"
    """`table`, `adjacency`, `parquet` or `jsonl`; `auto` recognizes it"""
    relation: str | None = None
    """in [a DGL graph](dgl.md#a-graph-as-data) with several relations, the one from users to items"""
    user_column: str | None = None
    """the user column's name, if it is not a usual one"""
    item_column: str | None = None
    """the item column's name"""
    time_column: str | None = None
    """the time column's name. For this and the columns below, `none` reads no such column"""
    step_column: str | None = None
    """a column of numbers that orders [events of one time](data.md#equal-times)"""
    history_column: str | None = None
    """a column that lists the user's [earlier items](data.md#nested-and-listed-ids)"""
    event_column: str | None = None
    """the column of the [event type](data.md#event-types-and-flags)"""
    target_event: Annotated[str | None, BeforeValidator(_as_type_name)] = None
    """the [event type that counts](target.md), such as `purchase`; the others are evidence. `fit` finds a purchase
    by its name, and with `none` does without"""
    flag_columns: Annotated[tuple[str, ...], Listed] | None = None
    """the [0/1 columns](data.md#event-types-and-flags) that say whether a row is a like; `[]` reads none"""
    rating_column: str | None = None
    """the column of the rating"""
    quantity_column: str | None = None
    """the column of the quantity, which is below 0 for [a return](data.md#dislikes-and-returns)"""
    basket_column: str | None = None
    """the column of the order or invoice, which makes [baskets](shop.md#bought-together)"""
    weight_column: str | None = None
    """a column of [strengths](signals.md#strength), such as play counts or quantities"""
    event_weights: Annotated[NamedWeights, Field(min_length=1)] | None = None
    """the weight of each event type, as in `view:1,cart:3,purchase:5`, which multiplies that strength. One below 0 is
    a dislike, and other types are dropped"""
    item_features: TableName | None = None
    """a table of [the items' categories, tags, text and numbers](signals.md#item-features); or a DataFrame"""
    item_id_column: str | None = None
    """that table's column of ids, or `index`; by default the one that has the log's items"""
    user_features: TableName | None = None
    """a table of [the users' attributes](signals.md#users-attributes), such as age or country; or a DataFrame"""
    user_id_column: str | None = None
    """the column of ids in `data.user_features`"""
    allow_unknown: bool = False
    """take those tables, or the log of `evaluate`, although [their ids mostly fail to
    join](data.md#ids-across-files)"""
    literal_ids: bool = False
    """take ids as they stand, although they look like lists or all have quote marks around them"""
    decimal: Literal[".", ","] | None = None
    """the decimal mark, for a column in which no number shows what `1,201` means"""
    columns: Annotated[tuple[str, ...], Listed] | None = None
    """names for the columns of a file without a header"""
    delimiter: str | None = None
    """characters, `tab` or `space`; recognized by default"""
    quoted: bool = True
    """whether `"` encloses CSV values"""
    escape: Literal["auto", "double", "backslash"] = "auto"
    """how a quote mark is written inside a quoted value: `double` or `backslash`. Stating it turns off the check for
    stray quote marks"""
    encoding: str = "utf-8"
    """a Python codec name"""
    time_format: str | None = None
    """as for `strptime`; recognized by default"""
    ties: Literal["auto", "file", "reversed", "none"] = "auto"
    """the order of a user's [events of one time](data.md#equal-times): `file`, `reversed` or `none`"""
    min_rating: float | None = None
    """a lower rating is a dislike; by default, one below the middle of its scale"""
    negative_feedback: bool = True
    """`false` ignores [dislikes and returns](data.md#dislikes-and-returns). Rows under `data.min_rating` or with a
    negative weight are then only dropped"""
    k_core: Annotated[int, Field(ge=0)] = 0
    """drop users and items until each has this many interactions"""
    forgotten: Annotated[tuple[str, ...], Listed] = ()
    """digests of the users whose rows are dropped; [`forget`](shop.md#forgetting-a-user) adds to them"""
    # No settings of their own: `Config` fills them in from the blend.
    repeats: bool = Field(default=False, exclude=True)
    wants_times: bool = Field(default=False, exclude=True)
    wants_order: bool = Field(default=False, exclude=True)
    finds_target: bool = Field(default=False, exclude=True)  # and `fit` this one, unless a target is stated
    # Nor this: what an earlier log showed of its ratings and dates, which a short one may not.
    conventions: dict[str, Any] = Field(default_factory=dict, exclude=True)
    is_later: bool = Field(default=False, exclude=True)  # than the log of a run, which has settled how to read it

    @property
    def uses_times(self) -> bool:
        return self.split != "random" or self.wants_times or self.target_event is not None

    @property
    def has_period(self) -> bool:
        return bool(self.since or self.until)

    @property
    def reads_times(self) -> bool:
        return self.uses_times or self.has_period

    @model_validator(mode="after")
    def _period_has_days(self) -> Self:
        if self.since and self.until and self.since > self.until:
            raise ValueError("data.since is after data.until. Swap them")
        return self

    @property
    def has_weights(self) -> bool:
        return self.weight_column is not None or self.event_weights is not None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError("use a Python codec name, such as utf-8, utf-16 or cp1252") from None
        return name
