"""Options that several commands share, and the command-line form of a request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, Token

from dgl_dgcnhn.cli.lists import read_id_list
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.jobs.stated import gather_settings, parse_assignments
from dgl_dgcnhn.recommender.lists.request import (
    Amounts,
    ByUser,
    ForUsers,
    ItemTable,
    Paging,
    Request,
    Rules,
    UserTable,
    Where,
    options_of,
)
from dgl_dgcnhn.recommender.model.lookup import Ids
from dgl_dgcnhn.storage.files import refuse_to_overwrite
from dgl_dgcnhn.storage.locations import Location, location


def _whole_number(lowest: int, highest: float = float("inf")) -> Parameter:
    def convert(_: type, tokens: Sequence[Token]) -> int:
        text = tokens[-1].value
        if not (text.isdecimal() and lowest <= int(text) <= highest):
            bounds = f"from {lowest} to {highest}" if highest < float("inf") else f"of at least {lowest}"
            raise ValueError(f"It must be a whole number {bounds}")
        return int(text)

    return Parameter(converter=convert, metavar="N")


def _as_location(_: type, tokens: Sequence[Token]) -> Location:
    return location(tokens[-1].value)


CountOption = Annotated[int, _whole_number(1)]
Port = Annotated[int, _whole_number(0, 65535)]
Several = Annotated[list[str], Parameter(consume_multiple=1, metavar="ID")]
Switch = Annotated[bool | None, Parameter(negative_bool="no-")]
Data = Annotated[list[str], Parameter(help="`demo`, or files, folders and globs, on a disk or in an object store")]
_in_a_store_too = Parameter(converter=_as_location, n_tokens=1, accepts_keys=False, metavar="PATH")
Place = Annotated[Location, _in_a_store_too]
OptionalPlace = Annotated[Location | None, _in_a_store_too]
_of_a_run = Parameter(help="the --out folder of `fit` or `train`")
RunArgument = Annotated[Place, _of_a_run]
LocalRun = Annotated[Path, _of_a_run]
Json = Annotated[bool, Parameter(name="--json", help="print JSON")]
Force = Annotated[bool, Parameter(help="replace existing output files")]
Spreadsheet = Annotated[Switch, Parameter(help="whether a CSV puts ' before ids that would read as formulas; it does")]
NewItemsOption = Annotated[OptionalPlace, Parameter(help="the features of items added since training")]
Device = Annotated[Literal["auto", "cpu", "cuda"], Parameter(help="where to score")]
flat = Parameter(name="*")  # each field of a dataclass is an option of its own


@flat
@dataclass(frozen=True, kw_only=True)
class Stated:
    config: OptionalPlace = None
    """a YAML file, or a ready config's name"""
    set: Annotated[Sequence[str], Parameter(metavar="KEY=VALUE", show_default=False)] = ()
    """one setting; may be repeated"""

    def settings(self) -> Settings:
        return gather_settings(self.config, parse_assignments(self.set))


@flat
@dataclass(frozen=True, kw_only=True)
class Output:
    out: OptionalPlace = None
    """a .csv or .parquet file, instead of standard output"""
    spreadsheet: Spreadsheet = None
    force: Force = False

    def check(self) -> None:
        if self.out:
            if self.out.suffix.lower() not in (".csv", ".parquet"):
                raise UserError(f"Can't tell the format of {self.out}. End its name in .csv or .parquet.")
            refuse_to_overwrite(self.out, self.force)


# For each kind of option that is no plain value: how it is typed, what that looks like, and how it is read.
_FORMS: dict[Any, tuple[Any, str, Callable[[Any], Any]]] = {
    Ids | None: (str, "FILE", read_id_list),
    Where | None: (list[str], "CONDITION", list),
    Amounts | None: (list[str], "RULE", list),
    ItemTable | None: (str, "FILE", location),
    UserTable | None: (str, "FILE", location),
    ByUser | None: (str, "TABLE", str),
}


def _command_line_form(request: type[Paging]) -> Any:
    """Returns a dataclass of the request's options as they are typed. Its `read` gives them as Python takes them."""
    fields = []
    readers = {}
    for option in options_of(request):
        kind = CountOption if option.kind is int and option.default else option.kind
        parameter = Parameter(name="-k" if option.name == "k" else None, help=option.description)
        if option.kind in _FORMS:
            typed, looks, readers[option.name] = _FORMS[option.kind]
            kind = Annotated[typed | None, Parameter(metavar=looks)]
        fields.append((option.name, Annotated[kind, parameter], field(default=option.default)))

    def read(self: Any) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return {name: readers[name](value) if name in readers else value for name, value in given.items()}

    form = make_dataclass(request.__name__, fields, namespace={"read": read}, frozen=True, kw_only=True)
    form.__module__ = __name__  # or it would pass for a built-in type, which has no fields to offer
    return flat(form)


AudienceOptions: Any = _command_line_form(ForUsers)
RuleOptions: Any = _command_line_form(Rules)
RequestOptions: Any = _command_line_form(Request)
