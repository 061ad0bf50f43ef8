"""Reads a table of items: which column joins it to the log, which rows are items, and their features.

A table of users is read in the same way.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data import values
from dgl_dgcnhn.data.cells import TEXT, NamedColumns, gathered, unpacked
from dgl_dgcnhn.data.files.columns import candidates
from dgl_dgcnhn.data.ids import spread_sample
from dgl_dgcnhn.data.item_table import Named, matches, read_item_table
from dgl_dgcnhn.data.reading import a_few
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.data.stored_features import Vocabulary
from dgl_dgcnhn.data.values import normalize, read_numbers
from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.storage.locations import Location

log = logging.getLogger(__name__)

MOSTLY = 0.9
_SAMPLE = 1000
_TITLES = ("title", "name", "description", "label")  # the likeliest first; each may end a longer name
_SEPARATORS_OF_TYPES = {"token": "|", "token_seq": "| ", "float": "|", "float_seq": "|"}  # RecBole's
_CODE = r"^\S*\d\S*$"
_OF_SEVERAL = r"(?i)(ids|tags|categories|genres|labels)$"  # in such a column, 10,20 is two values
_TOTAL = r"(?i)\b(sub)?totals?\b|\b(sum|summe|gesamt|totale|totaal|average)\b|итого|合计|总计|合計|総計"
# The names of a long table's two columns. The last kind counts only if items have several rows.
_VALUE = r".*(value|wert|valeur|valor)s?|val"
_KEY = r".*(feature|attribute|attr|property|field|variable|spec|option|meta|merkmal)(name|key|code|id|type)?|key"
_OTHER_KEY = r"name|type|label|tag"


@dataclass(frozen=True)
class Catalogue:
    """An item may have several rows."""

    ntype: str  # what its rows describe
    ids: pa.ChunkedArray  # as text
    id_column: str  # empty for an index without a name
    columns: NamedColumns  # of text, or of vectors
    separators: dict[str, str]  # the characters between a cell's values, for the columns where the file tells them
    dropped: Counter[str]


def named_like(name: str, names: Iterable[str]) -> str | None:
    """Returns the one of `names` that is spelled most like that."""
    names = list(names)
    likenesses = (str, str.casefold, normalize)
    return next((other for plain in likenesses for other in names if plain(other) == plain(name)), None)


def _is_counter(text: pa.ChunkedArray) -> bool:
    """Row numbers meet any small ids by chance."""
    start = int(text[0].as_py() == "1")
    return bool(text.equals(pa.chunked_array([np.arange(start, start + len(text))]).cast(text.type)))


def _rank(name: str, ntype: str, expected: Sequence[str] = ()) -> int:
    """Returns how strongly a name says that its column has the ids."""
    if name and named_like(name, expected):
        return 2
    return int(bool(candidates([name], ntype, DataConfig())) or normalize(name) == "id")


def _column_of_new_ids(named: Named, run: Vocabulary, ntype: str, expected: Sequence[str], what: str) -> int:
    """New items share no ids with the log, so their column is the one that was no feature."""
    features = [*(column.name for column in run.columns), *run.unused]
    free = [
        at
        for at, (name, text) in enumerate(named)
        if text.type == TEXT and (not named_like(name, features) if name else not _is_counter(text))
    ]
    if not free:
        raise UserError(f"{what} has no column of ids beside its features. Add one, named {run.id_column or ntype!r}.")
    return max(free, key=lambda at: (named[at][0] == run.id_column, _rank(named[at][0], ntype, expected)))


def _joining_column(named: Named, known: pa.Array, ntype: str, expected: Sequence[str], what: str) -> int:
    """Returns the place of the column that has the most of the log's items. Names decide where that can't."""
    found = {at: matches(text, known) for at, (_, text) in enumerate(named) if text.type == TEXT}
    most = max(found.values())
    counters = {at for at in found if 2 * found[at] >= most and _is_counter(named[at][1])}
    by_chance = any(found[at] == most for at in counters)
    merits = {
        at: (_rank(named[at][0], ntype, expected), count, bool(named[at][0]) or at not in counters)
        for at, count in found.items()
        if count == most or (by_chance and 2 * count >= most)
    }
    first, *others = (at for at, merit in merits.items() if merit == max(merits.values()))
    if most and any(not named[at][1].equals(named[first][1]) for at in others):
        rivals = " and ".join(repr(named[at][0] or "index") for at in (first, *others))
        raise UserError(
            f"In {what}, {rivals} each have the log's {ntype}s. Choose with --set data.{ntype}_id_column=NAME."
        )
    return first


def _stated_column(named: Named, stated: str, ntype: str, what: str) -> int:
    names = [name or "index" for name, _ in named]
    if (name := named_like(stated, names)) is None:
        raise UserError(f"{what} has no column {stated!r}; it has {a_few(names, 12)}. Correct data.{ntype}_id_column.")
    return names.index(name)


def _no_items(ids: pa.ChunkedArray, id_column: str, columns: NamedColumns, known: pa.Array, ntype: str) -> np.ndarray:
    """Returns a mask of the rows that the log lacks, and that are headers or show two signs of being a total."""

    def fit(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))

    has_words = np.any([fit(x, r"\pL") if x.type == TEXT else np.ones(len(x), bool) for x in columns.values()], 0)
    usual = spread_sample(known, _SAMPLE)
    # Among codes, a word is odd. Where the items have words, so is a number that may be their count.
    is_odd = ~fit(ids, _CODE) & (fit(usual, _CODE).mean() >= MOSTLY)
    is_odd |= fit(ids, r"^\d+$") & (has_words.mean() >= MOSTLY) & ~fit(usual, r"^\d+$").any()
    headers = [one for one in ids.filter(is_odd).drop_null()[:_SAMPLE].to_pylist() if _rank(one, ntype)]
    is_header = pc.is_in(ids, pa.array([id_column, *headers], TEXT)).to_numpy()
    signs = is_odd.astype(int) + fit(ids, _TOTAL) + ~has_words
    return (is_header | (signs >= 2)) & ~pc.is_in(ids, known).to_numpy()


def _merged(columns: Iterable[tuple[str, pa.ChunkedArray]]) -> NamedColumns:
    """Returns one column for each name, in whatever letter case."""
    by_name = defaultdict(list)
    for name, column in columns:
        by_name[name.casefold()].append((name, column))
    merged: NamedColumns = {}
    for (name, first), *others in by_name.values():
        cells = [chunk for _, column in ((name, first), *others) for chunk in column.chunks]
        rows = np.tile(np.arange(len(first)), 1 + len(others))
        merged |= (
            gathered(rows, [name] * len(rows), pa.chunked_array(cells), len(first), name) if others else {name: first}
        )
    return merged


def _widened(ids: pa.ChunkedArray, columns: NamedColumns) -> tuple[pa.ChunkedArray, NamedColumns]:
    """Returns a long table of id, feature and value with a column for each feature, and any other as it is."""
    distinct = ids.unique()
    patterns = _VALUE, f"{_KEY}|{_OTHER_KEY}" if len(distinct) < len(ids) else _KEY
    value, key = (next((name for name in columns if re.fullmatch(each, normalize(name))), "") for each in patterns)
    if not (key and value) or len(columns) > 4 or any(column.type != TEXT for column in columns.values()):
        return ids, columns
    rows = pc.index_in(ids, distinct)
    wide = gathered(rows, columns[key], columns[value], len(distinct), key)
    firsts = pc.index_in(distinct, ids)
    return pa.chunked_array([distinct]), wide | {n: x.take(firsts) for n, x in columns.items() if n not in (key, value)}


def _with_plain_numbers(name: str, text: pa.ChunkedArray, decimal: str | None) -> pa.ChunkedArray:
    """Returns a column of numbers without currencies and grouping, since only all of it shows how to read each."""
    if text.type != TEXT or re.search(_OF_SEVERAL, name):
        return text
    sample = text[: 50 * _SAMPLE].drop_null()[:_SAMPLE]
    if read_numbers(sample).values.null_count > len(sample) / 2:
        return text
    numbers = read_numbers(text, decimal).values
    if len(text) - numbers.null_count < MOSTLY * (len(text) - text.null_count):
        return text
    return pc.if_else(pc.utf8_is_decimal(text), text, pc.coalesce(numbers.cast(TEXT), text))


def _unpacked_columns(named: Named) -> tuple[Named, dict[str, str]]:
    """Returns the columns of text or vectors, and their separators. It empties `named`, to free each in turn."""
    plain: Named = []
    separators = {}
    while named:
        name, cells = named.pop(0)
        base, _, stated = name.rpartition(":")
        if stated in _SEPARATORS_OF_TYPES:
            name = base
            separators[name] = _SEPARATORS_OF_TYPES[stated]
            cells = pc.replace_substring_regex(cells, "^(.+)$", r"[\1]") if stated == "float_seq" else cells
        columns, are_lists = unpacked(name, cells)
        plain += columns.items()
        separators |= dict.fromkeys(columns, "|") if are_lists else {}
    return plain, separators


def read_catalogue(
    source: Any,
    config: DataConfig,
    known: pa.Array,
    names: Sequence[str] = (),
    run: Vocabulary | None = None,
    ntype: str = "item",
) -> Catalogue:
    """`known` are the log's ids, and `names` those of their column. New items' table needs the `run`'s columns."""
    known = known.cast(TEXT)
    what = str(source) if isinstance(source, str | Location) else f"The table of {ntype}s"
    stated = getattr(config, f"{ntype}_id_column")
    in_the_log = getattr(config, f"{ntype}_column")
    expected = [name for name in (*names, in_the_log, stated, run and run.id_column) if name]
    in_a_header = [*expected, *(column.name for column in run.columns)] if run else expected
    dropped = Counter[str]()
    try:
        named, separators = _unpacked_columns(
            read_item_table(
                source,
                ntype,
                config.encoding,
                known[:0] if run else known,
                lambda x: _rank(x, ntype, in_a_header) > 0,
                dropped,
            )
        )
    except pa.ArrowException as error:
        raise UserError(f"Can't read {what}: {first_line(error)}. Export text, numbers or lists.") from None
    if len(named) < 2 or not len(named[0][1]) or not any(text.type == TEXT for _, text in named):
        raise UserError(f"{what} says nothing of any {ntype}. Give rows of an id and its features, as in 7,red|wool")
    if run:
        at = _column_of_new_ids(named, run, ntype, expected, what)
    elif stated:
        at = _stated_column(named, stated, ntype, what)
    else:
        at = _joining_column(named, known, ntype, expected, what)
    id_column, text = named.pop(at)
    ids = values.as_ids(text, ntype, what)
    # A copy of the ids is no feature, and nor is an index.
    columns = _merged((name, values.without_placeholders(x)) for name, x in named if name and not x.equals(text))
    del named

    nameless = values.is_blank(ids).to_numpy()
    is_of_a_request = run is not None and ntype == "user"  # which has no totals, and may call a visitor anything
    no_items = _no_items(ids, id_column, columns, known, ntype) & ~nameless & (not is_of_a_request)
    dropped.update({f"missing {ntype}": int(nameless.sum()), f"no {ntype}": int(no_items.sum())})
    if no_items.any():
        examples = a_few([repr(one[:40]) for one in ids.filter(no_items).unique().to_pylist()])
        log.warning("Warning: in %s, these look like totals or notes, and are no %ss: %s.", what, ntype, examples)
    if not (kept := ~nameless & ~no_items).any():
        raise UserError(f"No row of {what} has the id of any {ntype}. Give each row one.")
    if not kept.all():
        ids = ids.filter(kept)
        columns = {name: column.filter(kept) for name, column in columns.items()}
    ids, columns = _widened(ids, columns)
    columns = {name: _with_plain_numbers(name, column, config.decimal) for name, column in columns.items()}
    pa.default_memory_pool().release_unused()
    return Catalogue(ntype, ids, id_column, columns, separators, +dropped)


def title_column(names: Sequence[str], stated: str | None) -> str | None:
    usual = (name for ending in _TITLES for name in names if normalize(name).endswith(ending))
    return named_like(stated, names) if stated else next(usual, None)


def read_titles(
    path: Location, items: Iterable[str], known: pa.Array, config: DataConfig, column: str | None
) -> dict[str, str]:
    """Returns the titles of those `items` that it has, by id as text. `known` are all ids of the run."""
    asked = pa.array(items, TEXT)
    catalogue = read_catalogue(path, config.model_copy(update={"item_id_column": None}), known)
    if (name := title_column(list(catalogue.columns), column)) is None:
        missing = f"column {column!r}" if column else "title column with a usual name"
        names = ", ".join(map(repr, [catalogue.id_column, *catalogue.columns]))
        raise UserError(f"{path} has no {missing}; its columns are {names}. Use --title-column.")
    table = pa.table({"id": catalogue.ids, "title": catalogue.columns[name]}).drop_null()
    titles = table["title"].take(pc.index_in(values.canonical_ids(asked), table["id"].combine_chunks()))
    return {item: title for item, title in zip(asked.to_pylist(), titles.to_pylist(), strict=True) if title is not None}
