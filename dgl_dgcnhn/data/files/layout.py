"""Recognizes how a text file lays out its interactions."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal

import pyarrow as pa

from dgl_dgcnhn.data.files.columns import candidates
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.errors import UserError

COMPRESSED = (".gz", ".bz2", ".zst", ".lz4")
UNREADABLE = (".zip", ".tar", ".tgz", ".xz", ".7z", ".xlsx", ".xls", ".pkl", ".pickle", ".npz")
BLOCK_BYTES = 2**24
SPACES = " "  # as a delimiter: any run of spaces and tabs
_DELIMITERS = ("::", ",", "\t", ";", "|", SPACES)
_SPELLED = {"tab": "\t", "\\t": "\t", "space": SPACES}
_POSITIONAL = ("user", "item", "rating", "timestamp")
_SAMPLE_LINES = 2000
TITLE_LINES = 30
DATE = r"\d{4}[-/]\d\d[-/]\d\d([T ].*)?|\d\d?/\d\d?/\d{4}( .*)?|\d\d:\d\d:\d\d"
UNIX_TIME = r"(9|1\d)\d{8}(\d{3}){0,3}(\.\d+)?"
# Amazon's ids, and those that say what they are.
_USER_ID = r"A[0-9A-Z]{11,27}|(?i:(u|user|cust|customer)[-_]?\d+)"
_ITEM_ID = r"B0[0-9A-Z]{8}|(?i:(i|item|sku|prod|product)[-_]?\d+)"


@dataclass(frozen=True)
class FileLayout:
    kind: Literal["table", "adjacency", "jsonl"]
    delimiter: str = SPACES
    names: tuple[str, ...] = ()
    skip: int = 0  # lines before the data
    has_header: bool = False
    padded: bool = False  # spaces around delimiters are not part of the values
    quoted: bool = False  # values between single spaces may hold spaces themselves
    guessed: bool = False  # the names follow a custom, and nothing in the file confirms them


def plain_suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix in COMPRESSED else path).suffix.lower()


def open_text(path: Path, config: DataConfig) -> io.TextIOWrapper:
    encoding = "utf-8-sig" if config.encoding == "utf-8" else config.encoding
    return io.TextIOWrapper(pa.input_stream(str(path)), encoding=encoding)


def _is_quoted(line: str) -> bool:
    """Returns whether its values have one space between them and text is in quotes, as R writes a table."""
    return (
        '"' in line and re.fullmatch(r'("([^"\\]|\\.|"")*"|[^"\s]+)( ("([^"\\]|\\.|"")*"|[^"\s]+))+', line) is not None
    )


def _fields(line: str, delimiter: str) -> list[str]:
    if delimiter == SPACES and not _is_quoted(line):
        return line.split()
    if len(delimiter) > 1 or len(line) > csv.field_size_limit():
        return line.split(delimiter)
    return next(csv.reader([line], delimiter=delimiter), [])


def _likeliest_delimiter(lines: list[str], delimiters: tuple[str, ...]) -> str:
    """The first that most lines hold."""
    return next((d for d in delimiters if 2 * sum(d in line for line in lines) > len(lines)), delimiters[-1])


def _widened(names: list[str], below: list[str], delimiter: str) -> list[str]:
    """Returns the names with an empty one, if the rows have one more field: after a last delimiter, or R's index."""
    rows = [_fields(line, delimiter) for line in below]
    if sum(len(row) == len(names) + 1 for row in rows) <= len(rows) / 2:
        return names
    if all(line.endswith(delimiter) for line in below):
        return [*names, ""]
    return (
        ["", *names]
        if all(line.startswith('"') for line in below) and len({x[0] for x in rows}) == len(rows)
        else names
    )


def _find_header(lines: list[str], delimiters: tuple[str, ...], config: DataConfig) -> FileLayout | None:
    """The first line that names a user and an item column, or failing that one of them. Titles may stand above."""
    partial = None
    for at, line in enumerate(lines[:TITLE_LINES]):
        for delimiter in delimiters:
            names = _fields(line.lstrip("# ") if delimiter == SPACES else line, delimiter)
            named = sum(bool(candidates(names, role, config)) for role in ("user", "item"))
            below = [row for row in lines[at + 1 : at + 50] if row.strip()]
            if not named or len(names) < 2:
                continue
            names = _widened(names, below, delimiter)
            widths = Counter(len(_fields(row, delimiter)) for row in below)
            if delimiter == SPACES and below and _likeliest_delimiter(below, delimiters) not in (SPACES, "\t"):
                continue  # a title such as "User item export"
            if delimiter == SPACES and below and widths.most_common(1)[0][0] != len(names):
                continue
            padded = any(name != name.strip() for name in names)
            quoted = delimiter == SPACES and _is_quoted(line)
            layout = FileLayout("table", delimiter, tuple(name.strip() for name in names), at + 1, True, padded, quoted)
            if named == 2:
                return layout
            partial = partial or layout
    return partial


def _looks_like_movielens(rows: list[list[str]]) -> bool:
    """u.data: a rating of one digit, then seconds since 1970."""
    return all(len(row) == 4 and re.fullmatch(r"\d(\.\d)? \d{9,10}", f"{row[2]} {row[3]}") for row in rows)


def _share(pattern: str, rows: list[list[str]], at: int) -> float:
    return sum(len(row) > at and bool(re.fullmatch(pattern, row[at])) for row in rows) / len(rows)


def _item_comes_first(rows: list[list[str]]) -> bool:
    usual, swapped = (_share(_USER_ID, rows, user) + _share(_ITEM_ID, rows, 1 - user) for user in (0, 1))
    return swapped > usual + 0.5


def _holds_more_than_items(rows: list[list[str]]) -> bool:
    """Returns whether a field after the first is unlike the items of a list: a time, a fraction, or a rating."""
    fields = [[row[at] for row in rows if len(row) > max(at, 1)] for at in (*range(1, 20), -1)]
    fields = [field for field in fields if len(field) > len(rows) / 2]

    def mostly(pattern: str) -> list[bool]:
        return [sum(bool(re.fullmatch(pattern, x)) for x in field) > len(field) / 2 for field in fields]

    unix_times = mostly(f"{UNIX_TIME}|(19|20)\\d\\d[01]\\d[0-3]\\d")
    if any(mostly(f"{DATE}|.+[:|@]{UNIX_TIME}")) or (
        any(unix_times) and not all(unix_times)
    ):  # long ids may all look like times
        return True
    if len(set(map(len, rows))) > 1 or len(rows[0]) <= 3:
        return False
    counts = Counter(value for row in rows for value in row[1:])
    is_apart = [len(set(x)) <= min(len(x) / 4, 10) and sum(counts[v] for v in set(x)) == len(x) for x in fields]
    return any(mostly(r"-?\d+\.\d+")) or (len(rows[0]) > len(_POSITIONAL) and any(is_apart))


def _give_the_order(path: Path, problem: str, lines: list[str], example: str) -> UserError:
    return UserError(
        f"{path} has no header, and {problem}; its first line is {lines[0][:80]!r}. "
        f"Name its columns in order, with any word for one to ignore, as in --set data.columns={example}"
    )


def _of_lists(path: Path, lines: list[str], skip: int, delimiter: str, config: DataConfig) -> FileLayout:
    """After a tab, a space is either part of an id or what separates the items."""
    rows = [_fields(line.rstrip(), delimiter) for line in lines]
    spaced = [words for row in rows if len(row) == 2 and len(words := row[1].split()) > 1]
    if delimiter == SPACES or config.delimiter or not spaced or max(map(len, rows)) > 2:
        return FileLayout("adjacency", delimiter, skip=skip)
    if config.format == "auto" and len({row[0] for row in rows}) < len(rows):
        return FileLayout("adjacency", delimiter, skip=skip)  # a user recurs, so these are pairs
    if config.format == "adjacency" or all(re.search(r"\d", word) for words in spaced for word in words):
        return FileLayout("adjacency", skip=skip)
    raise UserError(
        f"In {path}, {' '.join(spaced[0])[:80]!r} reads both as one item and as several. "
        "Choose with --set data.columns=user,item or --set data.format=adjacency"
    )


def _without_header(
    path: Path, lines: list[str], skip: int, delimiter: str, config: DataConfig, split: bool
) -> FileLayout:
    rows = [_fields(line, delimiter) for line in lines]
    width, usual = Counter(map(len, rows)).most_common(1)[0]
    names = config.columns or (*_POSITIONAL, *[""] * width)[:width]
    table = FileLayout(
        "table", delimiter, tuple(names), skip, quoted=delimiter == SPACES and all(map(_is_quoted, lines))
    )
    if config.columns:
        has_header = all(candidates(rows[0], role, DataConfig()) for role in ("user", "item"))
        return replace(table, skip=skip + has_header)
    if config.format == "table" and not (config.user_column or config.item_column):
        return table
    if _item_comes_first(rows):
        raise _give_the_order(path, "its items seem to come first", lines, ",".join(["item", "user", *names[2:4]]))
    if (delimiter == "::" and width > 1 and len(rows[0]) > 1) or _looks_like_movielens(rows):
        return replace(table, guessed=delimiter not in ("::", "\t"))

    numbered = [all(field.isdigit() for field in row[:2]) for row in rows]
    unknown_header = not re.fullmatch(r"[\d\s]+", " ".join(rows[0][:2])) and (
        plain_suffix(path) in (".csv", ".tsv") or (len(rows) > 1 and all(numbered[1:]))
    )
    if config.user_column or config.item_column or delimiter not in (SPACES, "\t") or unknown_header:
        raise UserError(
            f"{path} has no header that names a user and an item column; its first line is {lines[0][:80]!r}. "
            "Name them with --set data.user_column=NAME --set data.item_column=NAME, or if there is no header "
            "give their order, as in --set data.columns=user,item,rating,timestamp."
        )
    if max(map(len, rows)) <= 2:
        if table.quoted:
            return table
        return _of_lists(path, lines, skip, delimiter, config)  # pairs read the same as lists of one item
    if _holds_more_than_items(rows):
        raise _give_the_order(path, "holds times or measures beside the ids", lines, "user,time,other,item")
    one_line_per_user = len({row[0] for row in rows}) == len(rows)
    tabular = usual == len(rows) and width <= len(_POSITIONAL)
    weighted = tabular and len({row[2] for row in rows}) <= min(len(rows) / 2, 10)
    if one_line_per_user and (not tabular or (split and not weighted)):
        return _of_lists(path, lines, skip, delimiter, config)
    raise UserError(
        f"{path} reads both as a table of `user item weight` rows and as an adjacency list of a user and its items. "
        "Choose with --set data.format=table or --set data.format=adjacency, or give another order with data.columns."
    )


def _rows(lines: list[str], delimiter: str) -> list[tuple[int, int]]:
    """Returns the first line and the width of each row, which may run over several lines."""
    if len(delimiter) > 1 or delimiter == SPACES:
        fits = (at for at, line in enumerate(lines) if line.strip() and (delimiter != SPACES or _is_quoted(line)))
        return [(at, len(_fields(lines[at], delimiter))) for at in fits]
    reader = csv.reader((f"{line[: csv.field_size_limit() - 1]}\n" for line in lines), delimiter=delimiter)
    rows = []
    start = 0
    with suppress(csv.Error):  # a stray quote mark, of which the reader will tell
        for fields in reader:
            rows.append((start, len(fields)))
            start = reader.line_num
    return rows


def _of_items(lines: list[str], skip: int) -> FileLayout:
    """Returns the layout under which most rows are equally wide. The first of those may be a header, or an item."""
    lines = lines[skip:]
    fits = []
    for delimiter in _DELIMITERS:
        rows = [(start, width) for start, width in _rows(lines, delimiter) if width > 1] or [(0, 1)]
        width, count = Counter(width for _, width in rows).most_common(1)[0]
        start = next(start for start, each in rows if each == width)
        fits.append((count * (width > 1), -(lines[start] + delimiter).index(delimiter), delimiter, width, start))
    *_, delimiter, width, start = max(fits)
    layout = FileLayout("table", delimiter, ("",) * width, skip + start, quoted=delimiter == SPACES)
    above = _fields(lines[start - 1], delimiter) if start else []
    names = _widened(above, list(filter(str.strip, lines[start : start + 50])), delimiter)
    is_title = len(above) == 1 and not lines[start - 1].startswith('"')
    return layout if names == above or is_title else replace(layout, names=tuple(names), has_header=True)


def _unlike_the_runs(lines: list[str], config: DataConfig) -> bool:
    """Returns whether a later log can't have the delimiter, the columns or the format that its run states."""
    stated = (_SPELLED.get(config.delimiter, config.delimiter),) if config.delimiter else ()
    delimiter = _likeliest_delimiter(lines, (*stated, *_DELIMITERS))
    first = _fields(lines[0], delimiter)
    if all(candidates(first, role, DataConfig()) for role in ("user", "item")) and config.format == "adjacency":
        return True
    return delimiter not in (stated or _DELIMITERS) or len(first) != len(config.columns or first)


def recognize(path: Path, config: DataConfig, split: bool = False, of_items: bool = False) -> FileLayout | None:
    """None for a file with nothing in it. `split` says that it is one of a benchmark's train, valid and test files."""
    with open_text(path, config) as text:
        lines = [line.rstrip("\n") for line in islice(text, _SAMPLE_LINES)]
    skip = next((at for at, line in enumerate(lines) if line.strip() and not line.startswith("# ")), len(lines))
    filled = [line for line in lines[skip:] if line.strip()]
    if not filled:
        return None
    if "\0" in filled[0]:
        raise UnicodeError
    start = "".join(line[:200] for line in filled[:3])
    looks_like_json = re.match(r'\s*(\[\s*\]\s*$|\[?\s*\{\s*"[^"]*"\s*:)', start) or re.match(
        r'\{\s*"[^"]*"\s*:', filled[-1]
    )
    if config.format == "jsonl" or (looks_like_json and (config.format == "auto" or config.is_later)):
        return FileLayout("jsonl")
    if config.is_later and not split and _unlike_the_runs(filled, config):
        config = config.model_copy(update={"format": "auto", "delimiter": None, "columns": None})
    delimiters = (_SPELLED.get(config.delimiter, config.delimiter),) if config.delimiter else _DELIMITERS
    if of_items:
        return _of_items(lines, skip)
    if config.format == "adjacency":
        return _of_lists(
            path, filled, skip, _likeliest_delimiter(filled, delimiters if config.delimiter else ("\t", SPACES)), config
        )
    header = None if config.columns else _find_header(lines, delimiters, config)
    return header or _without_header(path, filled, skip, _likeliest_delimiter(filled, delimiters), config, split)
