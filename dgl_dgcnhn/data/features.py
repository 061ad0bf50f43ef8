"""Turns the items' features into tf-idf rows. Every kind of column becomes tokens."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array, hstack, vstack

from dgl_dgcnhn.common.garbage import release_free_pages
from dgl_dgcnhn.common.progress import progress_bar
from dgl_dgcnhn.data.catalogue import Catalogue
from dgl_dgcnhn.data.values import as_numbers
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.store.features import FeatureColumn, Features, Kind, Vocabulary

MOST_TOKENS = 2**15  # of a column: its most frequent ones
_BYTES_AT_A_TIME = 2**17
_FINE_BINS = 16
_FINE_IN_A_COARSE = 4
_NO = {"0", "0.0", "false"}
_YES = {"1", "1.0", "true"}


def _pieces(text: pa.ChunkedArray) -> Iterator[pa.ChunkedArray]:
    """Yields the column in slices of bounded size, since each step over it makes a copy."""
    step = max(1, len(text) * _BYTES_AT_A_TIME // max(text.nbytes, 1))
    return (text[start : start + step] for start in range(0, len(text), step))


def _kind_of(text: pa.ChunkedArray) -> tuple[Kind, list[float]]:
    """Returns what the column holds, and for numbers the edges of bins that have as many values each."""
    filled = len(text) - text.null_count
    flags = pa.array(_NO | _YES, text.type)
    if sum(pc.sum(pc.is_in(pc.utf8_lower(piece), flags)).as_py() for piece in _pieces(text)) == filled:
        return "flag", []
    numbers = np.concatenate([as_numbers(piece).drop_null().to_numpy() for piece in _pieces(text)])
    if len(numbers) >= 0.9 * filled:
        edges = np.quantile(np.nan_to_num(numbers), np.arange(1, _FINE_BINS) / _FINE_BINS, method="lower")
        return "number", edges.tolist()
    words, tags = (pc.mean(pc.count_substring_regex(text, pattern)).as_py() for pattern in (r"[^\s|]+", r"[^|]+"))
    return "text" if words > 1.5 * tags else "tags", []


def _tokens(kind: Kind, edges: list[float], value: str | float) -> Iterable[str]:
    if isinstance(value, float):  # its exact value too, since it may be the code of a category
        fine = bisect_left(edges, value)
        return f"={value!r}", f"fine bin {fine}", f"coarse bin {fine // _FINE_IN_A_COARSE}"
    if kind == "flag":
        return ["yes"] * (value.lower() in _YES)
    if kind == "text":
        return re.findall(r"\w+", value.casefold())
    return filter(None, map(str.strip, value.casefold().split("|")))


class _Items:
    """The catalogue's rows by item, in blocks: as Python objects, a text's words take twenty times its size."""

    def __init__(self, catalogue: Catalogue, numbers: np.ndarray, items: int) -> None:
        self._columns = catalogue.columns
        self._numbers = numbers
        self._order = np.argsort(numbers, kind="stable")
        self._starts = np.searchsorted(numbers[self._order], np.arange(items + 1))
        size = sum(text.nbytes for text in catalogue.columns.values())
        step = max(1, items * _BYTES_AT_A_TIME // max(size, 1))
        self.blocks = [range(start, min(start + step, items)) for start in range(0, items, step)]

    def tokens(self, block: range, name: str, kind: Kind, edges: list[float]) -> list[set[str]]:
        """Returns each item's tokens in one column. A column that the catalogue lacks counts as empty."""
        documents: list[set[str]] = [set() for _ in block]
        if name in self._columns:
            rows = self._order[self._starts[block.start] : self._starts[block.stop]]
            cells = _take(self._columns[name], rows)
            values = (as_numbers(cells) if kind == "number" else cells).to_pylist()
            for item, value in zip(self._numbers[rows].tolist(), values, strict=True):
                if value is not None:
                    documents[item - block.start].update(_tokens(kind, edges, value))
        return documents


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
        self._idf = np.array([*column.idf.values()])

    def __call__(self, tokens: list[set[str]]) -> tuple[csr_array, np.ndarray]:
        """Returns a column's part of the rows, and of their squared lengths.

        It counts by how rare the tokens are, not how many. A token without a place still counts in the row's length,
        as the rarest with one does. Otherwise a title of unusual words would be all "the".
        """
        has = csr_array(self._counter.transform(tokens))
        counts = np.array([len(some) for some in tokens])
        squares = (has @ self._idf**2 + (counts - has.sum(1)) * self._idf.max() ** 2) / counts.clip(min=1)
        return has * self._idf / np.sqrt(counts.clip(min=1))[:, None], squares


def _rows(items: _Items, vocabulary: Vocabulary) -> csr_array:
    encoders = [_Encoder(column) for column in vocabulary.columns]
    blocks = []
    for block in progress_bar(items.blocks, desc="item features", unit="block"):
        parts = [each(items.tokens(block, each.column.name, each.column.kind, each.column.edges)) for each in encoders]
        squares = np.sum([squares for _, squares in parts], 0)
        lengths = np.sqrt(np.where(squares, squares, 1))
        blocks.append(csr_array(hstack([part for part, _ in parts]) / lengths[:, None], dtype=np.float32))
        blocks[-1].sort_indices()
    return vstack(blocks, format="csr")


def _values(catalogue: Catalogue, numbers: np.ndarray) -> pa.Table:
    tables = []
    for name, text in catalogue.columns.items():
        start = 0
        for piece in _pieces(text):
            tags = pc.split_pattern(piece.combine_chunks(), "|")
            values = pc.utf8_lower(pc.utf8_trim_whitespace(tags.flatten()))
            names = pa.DictionaryArray.from_arrays(np.zeros(len(values), np.int32), [name])
            items = numbers[start + tags.value_parent_indices().to_numpy()].astype(np.int32)
            tables.append(pa.table({"item": items, "column": names, "value": values}).filter(items >= 0))
            start += len(piece)
    return pa.concat_tables(tables)


def learn_features(catalogue: Catalogue, numbers: np.ndarray, count: int) -> Features:
    """`numbers` gives the item of each of the catalogue's rows, or -1. A token that only one item has is left out."""
    items = _Items(catalogue, numbers, count)
    columns = []
    for name, text in sorted(catalogue.columns.items()):
        kind, edges = _kind_of(text)
        counts = Counter[str]()
        for block in items.blocks:
            counts.update(chain.from_iterable(items.tokens(block, name, kind, edges)))
        if idf := _idf(counts, count):
            columns.append(FeatureColumn(name, kind, edges, idf))
    if not columns:
        raise UserError("No two items share a feature, so nothing can be learned from data.item_features. Add columns.")
    vocabulary = Vocabulary(columns)
    del counts
    release_free_pages()
    rows = _rows(items, vocabulary)
    release_free_pages()
    return Features(vocabulary, rows, _values(catalogue, numbers))


def encode(catalogue: Catalogue, numbers: np.ndarray, count: int, vocabulary: Vocabulary) -> Features:
    """Returns the features of items that came later, by the tokens that `learn_features` found."""
    if not any(column.name in catalogue.columns for column in vocabulary.columns):
        names = ", ".join(repr(column.name) for column in vocabulary.columns)
        raise UserError(f"The new items have none of the run's feature columns. Name theirs {names}.")
    return Features(vocabulary, _rows(_Items(catalogue, numbers, count), vocabulary), _values(catalogue, numbers))
