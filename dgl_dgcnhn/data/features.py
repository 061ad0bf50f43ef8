"""Turns the features of items or users into tf-idf rows. Every kind of column becomes tokens."""

import logging
import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array, hstack, vstack

from dgl_dgcnhn.common.memory import release_free_pages
from dgl_dgcnhn.common.progress import progress_bar
from dgl_dgcnhn.data.catalogue import MOSTLY, Catalogue, named_like
from dgl_dgcnhn.data.cells import TEXT
from dgl_dgcnhn.data.stored_features import ColumnKind, FeatureColumn, Features, Vocabulary
from dgl_dgcnhn.data.times import NO_DATE, day_starts, nanoseconds_into_the_day
from dgl_dgcnhn.data.values import canonical_ids, plain_numbers
from dgl_dgcnhn.errors import UserError

log = logging.getLogger(__name__)

MOST_TOKENS = 2**15  # of a column: its most frequent ones
MOST_AXES = 384  # of a column of vectors: those along which they vary most
_BYTES_AT_A_TIME = 2**17
_FINE_BINS = 16
_FINE_IN_A_COARSE = 4
_NO = {"0", "false"}
_YES = {"1", "true"}
_COMMAS = ",;\uff0c\uff1b\u3001"  # also as Chinese and Japanese write them
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"  # scripts in which about three signs are a word
_WORDS_IN_A_TAG = 1.5  # at most, on average
_SAMPLE = 2000
_DATE = r"^.{0,30}(\d{4}|\d/\d\d?/\d\d|-\pL{3}-\d\d).{0,50}$"  # so that 10-12-14 stays a size


def _pieces(text: pa.ChunkedArray) -> Iterator[pa.ChunkedArray]:
    """Yields the column in slices of bounded size, since each step over it makes a copy."""
    step = max(1, len(text) * _BYTES_AT_A_TIME // max(text.nbytes, 1))
    return (text[start : start + step] for start in range(0, len(text), step))


def _words_in_a_value(text: pa.ChunkedArray, separators: str) -> float:
    word = f"[{_UNSPACED}]{{1,3}}|[^\\s{separators}{_UNSPACED}]+"
    words, values = (pc.sum(pc.count_substring_regex(text, x)).as_py() or 0 for x in (word, f"[^{separators}]+"))
    return words / max(values, 1)


def _separators(text: pa.ChunkedArray) -> str:
    """Commas part the values of a cell if those are short, or recur more than whole cells do."""
    sample = text[: 50 * _SAMPLE].drop_null()[:_SAMPLE].unique()
    parts = pc.utf8_trim_whitespace(pc.split_pattern_regex(sample, f"[|{_COMMAS}]").flatten())
    recur = len(parts.unique()) <= 0.75 * len(parts)
    return "|" + _COMMAS if recur or _words_in_a_value(sample, "|" + _COMMAS) <= _WORDS_IN_A_TAG else "|"


def _numbers(text: pa.Array, day_first: bool | None) -> pa.Array:
    """Returns plain numbers, or else dates in that order as Unix times. Any other cell is missing."""
    if day_first is None:
        return plain_numbers(text)
    is_date = pc.and_not(pc.match_substring_regex(text, _DATE), pc.match_substring_regex(text, f"{NO_DATE}|9999"))
    text = pc.if_else(is_date, text, None)
    return pa.array(day_starts(text, day_first) + nanoseconds_into_the_day(text) / 1e9, from_pandas=True)


def _described(name: str, catalogue: Catalogue) -> FeatureColumn:
    """Returns what the column holds, without its tokens. A number's bins have as many values each."""
    text = catalogue.columns[name]
    if text.type != TEXT:
        return _of_vectors(name, _unit_vectors(text))
    filled = len(text) - text.null_count
    flags = pa.array(_NO | _YES, text.type)
    if sum(pc.sum(pc.is_in(pc.utf8_lower(piece), flags)).as_py() for piece in _pieces(text)) == filled:
        return FeatureColumn(name, "flag", [], {})
    some = text[: 50 * _SAMPLE].drop_null()[:100].combine_chunks()
    has_dates = any(2 * _numbers(some, first).null_count < len(some) for first in (False, True))
    readings = {
        first: np.concatenate([_numbers(piece.combine_chunks(), first).drop_null() for piece in _pieces(text)])
        for first in ((None, False, True) if has_dates else (None,))
    }
    day_first = max(readings, key=lambda first: len(readings[first]))
    if len(numbers := readings[day_first]) >= (0.5 if has_dates else MOSTLY) * filled:  # dates have more placeholders
        edges = np.quantile(np.nan_to_num(numbers), np.arange(1, _FINE_BINS) / _FINE_BINS, method="lower")
        return FeatureColumn(name, "number", edges.tolist(), {}, day_first=day_first)
    separators = catalogue.separators.get(name) or _separators(text)
    kind: ColumnKind = "text" if _words_in_a_value(text, separators) > _WORDS_IN_A_TAG else "tags"
    return FeatureColumn(name, kind, [], {}, separators)


def _of_vectors(name: str, vectors: np.ndarray) -> FeatureColumn:
    """The axes whiten them. As idf does for words, that keeps what most items share from drowning what few do."""
    count = max(int(vectors.any(1).sum()), 1)
    mean = vectors.sum(0, dtype=float) / count
    variances, axes = np.linalg.eigh(vectors.T @ vectors / count - np.outer(mean, mean))
    variances = variances.clip(min=0)
    # Whitened in full, the vectors of a few items would all stand at right angles.
    variances += (0.1 + len(mean) / count) * variances.mean() + 1e-6
    axes = (axes * np.sqrt(variances[0] / variances)).T[::-1][:MOST_AXES]
    return FeatureColumn(name, "vector", mean.tolist(), {}, axes=axes.round(7).tolist())


def _unit_vectors(column: pa.ChunkedArray) -> np.ndarray:
    vectors = pc.list_flatten(column).to_numpy().reshape(len(column), column.type.list_size)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30)


def _words(text: str) -> Iterable[str]:
    if text.isascii():
        return re.findall(r"\w+", text)
    from icu4py.breakers import WordBreaker

    # Only ICU knows vowel signs and unspaced scripts. Punctuation parts words here as it does above.
    segments = WordBreaker(re.sub(r"[^\w\u0300-\u1fff\u3099\u309a]", " ", text), "")
    return (segment for segment in segments if re.search(r"\w", segment))


def _split(text: pa.Array, separators: str) -> tuple[pa.Array, np.ndarray]:
    """Returns the values of the cells in lower case, and the row of each."""
    lists = pc.split_pattern_regex(text, f"[{separators}]")
    return pc.utf8_lower(canonical_ids(lists.flatten())), lists.value_parent_indices().to_numpy()


def _tokens(column: FeatureColumn, value: str | float) -> Iterable[str]:
    if isinstance(value, float):  # its exact value too, since it may be the code of a category
        fine = bisect_left(column.edges, value)
        return f"={value!r}", f"fine bin {fine}", f"coarse bin {fine // _FINE_IN_A_COARSE}"
    if column.kind == "flag":
        return ["yes"] if value.lower() in _YES else []
    value = unicodedata.normalize("NFKC", value).casefold()  # which also joins full-width letters with the usual ones
    return _words(value) if column.kind == "text" else filter(None, [value])


class _Items:
    """The catalogue's rows by item, in blocks: as Python objects, a text's words take twenty times its size."""

    def __init__(self, catalogue: Catalogue, numbers: np.ndarray, items: int) -> None:
        self.ntype = catalogue.ntype
        self._columns = catalogue.columns
        self._numbers = numbers
        self._order = np.argsort(numbers, kind="stable")
        self._starts = np.searchsorted(numbers[self._order], np.arange(items + 1))
        size = sum(text.nbytes for text in catalogue.columns.values())
        step = max(1, items * _BYTES_AT_A_TIME // max(size, 1))
        self.blocks = [range(start, min(start + step, items)) for start in range(0, items, step)]

    def _cells(self, block: range, name: str) -> tuple[pa.Array, np.ndarray]:
        """Returns the cells of the items in one column, and for each its item's place in the block."""
        rows = self._order[self._starts[block.start] : self._starts[block.stop]]
        return _take(self._columns[name], rows), self._numbers[rows] - block.start

    def tokens(self, block: range, column: FeatureColumn) -> list[set[str]]:
        """Returns each item's tokens in one column. A column that the catalogue lacks counts as empty."""
        documents: list[set[str]] = [set() for _ in block]
        if column.name in self._columns:
            cells, places = self._cells(block, column.name)
            if column.kind == "tags":
                cells, rows = _split(cells, column.separators)
                places = places[rows]
            values = (_numbers(cells, column.day_first) if column.kind == "number" else cells).to_pylist()
            for place, value in zip(places.tolist(), values, strict=True):
                if value is not None:
                    documents[place].update(_tokens(column, value))
        return documents

    def directions(self, block: range, column: FeatureColumn, axes: np.ndarray) -> np.ndarray:
        """Returns the direction of each item's vector from the mean of all, along the axes, or zeros if it has none."""
        vectors = np.zeros((len(block), len(column.edges)))
        if column.name in self._columns:
            cells, places = self._cells(block, column.name)
            given = _unit_vectors(pa.chunked_array([cells]))
            np.add.at(vectors, places, (given - column.edges) * given.any(1, keepdims=True))
        vectors = vectors @ axes.T
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6)


def _take(text: pa.ChunkedArray, rows: np.ndarray) -> pa.Array:
    """Arrow's own `take` first joins all chunks into one copy."""
    order = np.argsort(rows)
    ends = np.cumsum([len(chunk) for chunk in text.chunks])
    by_chunk = np.split(rows[order], np.searchsorted(rows[order], ends[:-1]))
    taken = [chunk.take(some - end + len(chunk)) for chunk, some, end in zip(text.chunks, by_chunk, ends, strict=True)]
    return pa.concat_arrays(taken).take(np.argsort(order))


def _idf(counts: Counter[str], items: int) -> dict[str, float]:
    """Returns the weight of each of the most frequent tokens that at least two items have, in their order."""
    shared = sorted(token for token, count in counts.items() if count > 1)
    frequency = np.array([counts[token] for token in shared], float)
    kept = np.sort(np.argsort(-frequency)[:MOST_TOKENS])
    return dict(
        zip((shared[at] for at in kept), (np.log((items + 1) / (frequency[kept] + 1)) + 1).tolist(), strict=True)
    )


class _Encoder:
    def __init__(self, column: FeatureColumn) -> None:
        from sklearn.feature_extraction.text import CountVectorizer

        self.column = column
        self._counter = CountVectorizer(analyzer=iter, vocabulary=list(column.idf))
        self._axes = np.array(column.axes)
        self._idf = np.array([*column.idf.values()])

    def __call__(self, items: _Items, block: range) -> tuple[csr_array, np.ndarray]:
        """Returns a column's part of the rows, and of their squared lengths.

        It counts by how rare the tokens are, not how many. A token without a place still counts in the row's length,
        as the rarest with one does. Otherwise a title of unusual words would be all "the".
        """
        if self.column.kind == "vector":
            rows = items.directions(block, self.column, self._axes) * self._idf
            return csr_array(rows), np.square(rows).sum(1)
        tokens = items.tokens(block, self.column)
        has = csr_array(self._counter.transform(tokens))
        counts = np.array([len(some) for some in tokens])
        squares = (has @ self._idf**2 + (counts - has.sum(1)) * self._idf.max() ** 2) / counts.clip(min=1)
        return has * self._idf / np.sqrt(counts.clip(min=1))[:, None], squares


def _rows(items: _Items, vocabulary: Vocabulary) -> csr_array:
    encoders = [_Encoder(column) for column in vocabulary.columns]
    blocks = []
    for block in progress_bar(items.blocks, desc=f"{items.ntype} features", unit="block"):
        parts = [each(items, block) for each in encoders]
        squares = np.sum([squares for _, squares in parts], 0)
        lengths = np.sqrt(np.where(squares, squares, 1))
        blocks.append(csr_array(hstack([part for part, _ in parts]) / lengths[:, None], dtype=np.float32))
        blocks[-1].sort_indices()
    return vstack(blocks, format="csr")


def values_to_filter_by(catalogue: Catalogue, numbers: np.ndarray, known: Iterable[FeatureColumn]) -> pa.Table:
    """Returns what a filter can match: each value, and also the whole of a cell that commas part."""
    described = {column.name: column for column in known}
    tables = [
        pa.schema({"item": pa.int32(), "column": pa.dictionary(pa.int32(), pa.string()), "value": TEXT}).empty_table()
    ]
    for name, text in catalogue.columns.items() if catalogue.ntype == "item" else ():  # no rule reads a user's
        start = 0
        separators = (described.get(name) or _described(name, catalogue)).separators
        for piece in _pieces(text) if text.type == TEXT else ():
            cells = piece.combine_chunks()
            is_parted = pc.match_substring_regex(cells, f"[{separators[1:]}]") if separators[1:] else False
            for values, rows in (_split(cells, separators), _split(pc.if_else(is_parted, cells, None), "|")):
                names = pa.DictionaryArray.from_arrays(np.zeros(len(values), np.int32), [name])
                items = numbers[start + rows].astype(np.int32)
                tables.append(pa.table({"item": items, "column": names, "value": values}).filter(items >= 0))
            start += len(piece)
    return pa.concat_tables(tables)


def _weights_of_tokens(items: _Items, column: FeatureColumn, count: int) -> dict[str, float]:
    if column.kind == "vector":  # which tells as much as the rarest token
        return dict.fromkeys(map(str, range(len(column.axes))), float(np.log((count + 1) / 3) + 1))
    counts = Counter[str]()
    for block in items.blocks:
        counts.update(chain.from_iterable(items.tokens(block, column)))
    return _idf(counts, count)


def learn_features(catalogue: Catalogue, numbers: np.ndarray, count: int) -> Features:
    """`numbers` gives the item of each of the catalogue's rows, or -1. A token that only one item has is left out."""
    items = _Items(catalogue, numbers, count)
    described = {name: _described(name, catalogue) for name in sorted(catalogue.columns)}
    columns = [replace(column, idf=_weights_of_tokens(items, column, count)) for column in described.values()]
    used = [column for column in columns if column.idf]
    if not used:
        raise UserError(
            f"No two {items.ntype}s share a feature, so nothing can be learned from data.{items.ntype}_features. "
            "Add columns."
        )
    vocabulary = Vocabulary(used, catalogue.id_column, [column.name for column in columns if not column.idf])
    release_free_pages()
    rows = _rows(items, vocabulary)
    release_free_pages()
    return Features(vocabulary, rows, values_to_filter_by(catalogue, numbers, described.values()))


def _under_the_runs_names(catalogue: Catalogue, vocabulary: Vocabulary) -> Catalogue:
    used = {column.name: column for column in vocabulary.columns}
    columns = {named_like(name, [*used, *vocabulary.unused]) or name: x for name, x in catalogue.columns.items()}
    new = f"new {catalogue.ntype}s"
    lacking = ", ".join(repr(name) for name in used if name not in columns)
    if not used.keys() & columns.keys():
        raise UserError(f"The {new} have none of the run's feature columns. Name theirs {lacking}.")
    if lacking:
        log.warning("Warning: the %s lack the run's columns %s, which count as empty.", new, lacking)
    for name in used.keys() & columns.keys():
        length = len(used[name].edges) if used[name].kind == "vector" else None
        if columns[name].null_count == len(columns[name]):
            del columns[name]
        elif getattr(columns[name].type, "list_size", None) != length:
            held = f"vectors of {length} numbers" if length else "no vectors"
            raise UserError(f"The run's column {name!r} holds {held}, unlike the {new}'. Make theirs alike.")
    return replace(catalogue, columns=columns)


def encode(catalogue: Catalogue, numbers: np.ndarray, count: int, vocabulary: Vocabulary) -> Features:
    """Returns the features of items that came later, by the tokens that `learn_features` found."""
    catalogue = _under_the_runs_names(catalogue, vocabulary)
    rows = _rows(_Items(catalogue, numbers, count), vocabulary)
    return Features(vocabulary, rows, values_to_filter_by(catalogue, numbers, vocabulary.columns))
