"""Typed, validated settings under dotted keys. `make docs` copies the text below each into docs/configuration.md."""

import difflib
import hashlib
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from dgl_dgcnhn.errors import UserError

Settings = dict[str, Any]  # by dotted key, such as "train.lr"


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [word.strip(" '\"") for word in value.strip("[]").split(",") if word.strip()]
    return [value] if isinstance(value, int) else value


def _as_mapping(value: Any) -> Any:
    if not isinstance(value, str):
        return {str(name): weight for name, weight in value.items()} if isinstance(value, Mapping) else value
    entries = [re.fullmatch(r"(.+?)\s*[:=]\s*([^:=]+)", entry) for entry in _as_list(value.strip("{}"))]
    if not all(entries):
        raise ValueError("write each type with its weight, as in view:1,cart:3,purchase:5")
    return {entry[1].strip("'\""): entry[2] for entry in entries if entry}


LARGEST = 1e38  # float32 ends a little above it
Listed = BeforeValidator(_as_list)
Count = Annotated[int, Field(ge=1, lt=2**31)]
Proportion = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0, le=1e9)]
SignedWeight = Annotated[float, Field(ge=-1e9, le=1e9)]
Penalty = Annotated[float, Field(gt=0, le=1e9)]
NamedWeights = Annotated[dict[str, SignedWeight], BeforeValidator(_as_mapping)]
HalfLife = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[float, Field(ge=0, le=LARGEST)]
Power = Annotated[float, Field(ge=-2, le=2)]
TableName = Annotated[str, BeforeValidator(lambda x: str(x) if isinstance(x, Path) else x)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Configuration(Section):
    """All settings of a job, with a field for each section."""

    @classmethod
    @cache
    def known_keys(cls) -> list[str]:
        return list(cls().settings())

    @classmethod
    def check_key(cls, key: str) -> None:
        if key not in (keys := cls.known_keys()):
            same_name = [other for other in keys if other.partition(".")[2] == key.rpartition(".")[2]]
            nearest = same_name or difflib.get_close_matches(key, keys, n=1, cutoff=0)
            raise UserError(f"There is no setting {key!r}. Did you mean {' or '.join(nearest)}?")

    @classmethod
    def of(cls, settings: Settings) -> Self:
        for key in settings:
            cls.check_key(key)
        try:
            return cls.model_validate(nested(settings))
        except ValidationError as error:
            fault = error.errors()[0]
            reason = fault["msg"].removeprefix("Value error, ").replace(f"1{'0' * 38}", "1e38")
            if len(fault["loc"]) < 2:
                raise UserError(f"{reason}.") from None
            key = ".".join(map(str, fault["loc"][:2]))
            value = "this text" if is_long_text(fault["input"]) else repr(fault["input"])
            raise UserError(f"{key} can't be {value}: {reason[0].lower()}{reason[1:]}.") from None

    def settings(self) -> Settings:
        return flatten(self.model_dump(mode="json"))

    def changed(self, settings: Settings) -> Self:
        return self.of(self.settings() | settings)


def flatten(tree: Mapping[str, Any]) -> Settings:
    """Returns the settings of sections, of dotted keys, or of both. An empty section has none."""
    flat: Settings = {}
    for key, value in tree.items():
        if "." not in str(key) and isinstance(value, Mapping | None):
            flat |= {f"{key}.{name}": each for name, each in (value or {}).items()}
        else:
            flat[str(key)] = value
    return flat


def nested(settings: Settings) -> dict[str, Settings]:
    tree: dict[str, Settings] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        tree.setdefault(section, {})[name] = value
    return tree


def is_long_text(value: Any) -> bool:
    """Returns whether a setting holds a file's content. It is then stored as a file, and shown by its digest."""
    return isinstance(value, str) and "\n" in value.strip()


def in_short(value: Any) -> Any:
    """Returns a setting's value as a message or a table shows it."""
    return f"text {hashlib.sha256(' '.join(value.split()).encode()).hexdigest()[:16]}" if is_long_text(value) else value
