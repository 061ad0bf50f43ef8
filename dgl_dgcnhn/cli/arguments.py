"""The commands' arguments."""

import argparse
import re
from collections.abc import Sequence
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from dgl_dgcnhn.cli import commands
from dgl_dgcnhn.data.download import SOURCES
from dgl_dgcnhn.errors import UserError

_DATA = "`demo`, a file, a folder of part files, or a folder with train, test and perhaps validation files"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # A later flag could make an abbreviation ambiguous, and break the scripts that use it.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(version("dgl-dgcnhn"))
        parser.exit()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _text(argument: str) -> str:
    """Bytes that the locale can't decode are taken for UTF-8."""
    raw = argument.encode(errors="surrogateescape")
    try:
        return raw.decode()
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"{raw!r} is not UTF-8 text") from None


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="a YAML file, or a ready config's name")
    parser.add_argument(
        "--set", action="append", type=_text, default=[], metavar="KEY=VALUE", help="one setting; may be repeated"
    )


def _add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace existing output files")


def _add_spreadsheet(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--spreadsheet",
        action=argparse.BooleanOptionalAction,
        help="whether a CSV puts ' before ids that would read as formulas (default: it does)",
    )


def _add_new_items(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--new-items", type=Path, metavar="FILE", help="the features of items added since training")


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    _add_new_items(parser)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")


def _add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="FILE", help="a .csv or .parquet file, instead of standard output")
    _add_spreadsheet(parser)
    _add_force(parser)


def _add_user_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fresh", metavar="LOG", help="the users' events since training")
    parser.add_argument("--explain", action="store_true", help="add each score's shares, and the items behind it")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 65535")
    return int(text)


def _add_list_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-k", type=_positive, default=20, help="items in a list (default: 20)")
    parser.add_argument("--items", type=Path, metavar="FILE", help="allow only these items: one id a line")
    parser.add_argument("--exclude-items", type=Path, metavar="FILE", help="block these items: one id a line")
    parser.add_argument(
        "--where", action="append", type=_text, default=[], metavar="COLUMN=VALUE", help="a feature; may be repeated"
    )
    _add_model_options(parser)
    _add_output(parser)


def _make_parser() -> argparse.ArgumentParser:
    root = _Parser(prog="dgcnhn", description="Train DGCN-HN, a deep graph recommender, and recommend with it.")
    root.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = root.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, data: str | None = None, run: bool = False) -> argparse.ArgumentParser:
        parser = subparsers.add_parser(function.__name__, help=function.__doc__, description=function.__doc__)
        parser.set_defaults(function=function)
        if data:
            parser.add_argument("data", metavar="DATA", help=data)
            _add_settings(parser)
        if run:
            parser.add_argument("run", type=Path, metavar="RUN", help="the --out folder of `fit` or `train`")
        return parser

    command(commands.inspect, _DATA).add_argument("--json", action="store_true", help="print JSON")

    parser = command(commands.partition, _DATA)
    parser.add_argument("--parts", type=_positive, required=True, metavar="N", help="the ranks, or a divisor of them")
    parser.add_argument("--out", type=Path, required=True, metavar="PARTS")
    parser.add_argument("--method", default="auto", help="metis, balanced (quick), or by size (default: auto)")

    parser = command(commands.plan)
    parser.add_argument("data", nargs="?", metavar="DATA", help=f"the --out folder of `partition`, or {_DATA}")
    parser.add_argument("--ranks", type=_positive, required=True, metavar="N")
    for name in ("users", "items", "interactions"):
        parser.add_argument(f"--{name}", type=_positive, metavar="N", help="one of three sizes in place of DATA")
    parser.add_argument("--rates", type=Path, metavar="DIR", help="of `doctor --full`: use the rates that it measured")
    parser.add_argument("--json", action="store_true", help="print JSON")
    _add_settings(parser)

    parser = command(commands.fit, _DATA)
    parser.add_argument("--out", type=Path, required=True, metavar="RUN")
    parser.add_argument("--minutes", type=float, metavar="M", help="for the whole job (default: by the data's size)")
    parser.add_argument(
        "--trials", type=_positive, metavar="N", help="at most; without --minutes, however long they take"
    )
    parser.add_argument("--resume", action="store_true", help="continue the fit in --out")

    parser = command(commands.evaluate)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--on", required=True, metavar="LOG", help="what the users did after the runs' data ends")
    parser.add_argument("--minutes", type=float, metavar="M", help="for the baselines (default: 0.5)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    _add_settings(parser)

    parser = command(commands.split, _DATA)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--format", choices=("parquet", "csv"), default="parquet", help="default: parquet")
    _add_spreadsheet(parser)

    parser = command(commands.train, f"the --out folder of `partition`, or {_DATA}")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN")
    parser.add_argument("--init-from", type=Path, metavar="RUN", help="start from that run's rows, matched by id")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="continue from the newest checkpoint in --out")
    mode.add_argument("--debug", action="store_true", help="a few checked, deterministic steps in one process")
    parser.add_argument("--steps", type=_positive, metavar="N", help="with --debug: how many (default: 5)")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="with --debug: write a torch profiler trace")

    parser = command(commands.recommend, run=True)
    who = parser.add_mutually_exclusive_group()
    who.add_argument("--user", type=_text, nargs="+", action="extend", metavar="ID")
    who.add_argument("--users", type=Path, metavar="FILE", help="one id a line")
    who.add_argument("--all-users", action="store_true")
    parser.add_argument(
        "--history", type=_text, nargs="+", action="extend", metavar="ITEM", help="of a new user, or of one --user"
    )
    _add_user_options(parser)
    parser.add_argument("--exclude", metavar="TABLE", help="pairs of a user and an item that its list must not hold")
    _add_list_options(parser)
    parser.add_argument("--new-only", action="store_true", help="under blend.repeats, only items new to the user")
    parser.add_argument(
        "--source",
        action=argparse.BooleanOptionalAction,
        help="the column that marks popular lists and new items (default: in Parquet, and in a CSV that may have them)",
    )

    parser = command(commands.similar, run=True)
    parser.add_argument("--item", type=_text, nargs="+", action="extend", required=True, metavar="ID")
    _add_list_options(parser)

    parser = command(commands.score, run=True)
    parser.add_argument("--pairs", required=True, metavar="TABLE", help="with a user and an item in each row")
    _add_user_options(parser)
    _add_model_options(parser)
    _add_output(parser)

    parser = command(commands.serve, run=True)
    parser.add_argument("--port", type=_port, default=8000, metavar="P", help="0 takes a free one (default: 8000)")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs a token in DGCNHN_TOKEN")
    parser.add_argument("--no-auth", action="store_true", help="allow any --host without a token")
    parser.add_argument("--threads", type=_positive, default=1, metavar="N", help="for one request (default: 1)")
    _add_model_options(parser)

    parser = command(commands.publish, run=True)
    parser.add_argument("--to", type=Path, required=True, metavar="LIVE", help="the folder that is served")
    parser.add_argument("--force", action="store_true", help="even if it lacks most of the served users or items")
    command(commands.rollback, run=True)

    parser = command(commands.export, run=True)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    _add_new_items(parser)
    _add_force(parser)

    parser = command(commands.tune, _DATA)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="give the same one again to continue")
    parser.add_argument("--trials", type=_positive, default=20, metavar="N", help="in all (default: 20)")
    parser.add_argument(
        "--search",
        action="append",
        default=[],
        metavar="KEY=RANGE",
        help="LOW:HIGH, LOW:HIGH:log or A,B,C; may be repeated (default: train.l2 and train.lr)",
    )

    parser = command(commands.report)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--out", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html")
    parser.add_argument("--titles", type=Path, metavar="FILE", help="a table of the items' ids and titles")
    parser.add_argument("--title-column", type=_text, metavar="NAME", help="if it has no usual name, such as title")
    _add_force(parser)

    parser = command(commands.download)
    parser.add_argument("name", choices=SOURCES)
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: your cache folder")
    parser.add_argument("--mirror", metavar="URL", help="another address that holds the same files")

    parser = command(commands.doctor)
    parser.add_argument("--full", action="store_true", help="prove every kernel, layout and device, in a few minutes")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="with --full: for the report (default: a temporary one)"
    )
    parser.add_argument(
        "--timeout", type=_positive, metavar="SECONDS", help="with --full: for each check (default: 90)"
    )
    _add_force(parser)
    _add_settings(parser)
    return root


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    options = _make_parser().parse_args(arguments)
    for value in chain.from_iterable(x if isinstance(x, list) else [x] for x in vars(options).values()):
        if isinstance(value, str | Path) and re.search("[\udc80-\udcff]", str(value)):  # which Arrow can't open
            raise UserError(f"{str(value)!a} is not text in this locale. Rename it, or set PYTHONUTF8=1.")
    return options
