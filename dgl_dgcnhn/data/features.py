"""Turns the items' features into tf-idf rows. Every kind of column becomes tokens."""

import re
from bisect import bisect_left
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array, hstack

from dgl_dgcnhn.data.catalogue import Catalogue
from dgl_dgcnhn.data.values import as_numbers
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.store.features import FeatureColumn, Features, Kind, Vocabulary

MOST_TOKENS = 2**15  # of a column: its most frequent ones
_FINE_BINS, _FINE_IN_A_COARSE = 16, 4
_NO, _YES = {"0", "0.0", "false"}, {"1", "1.0", "true"}


def _kind_of(text: pa.ChunkedArray) -> tuple[Kind, list[float]]:
    """And for numbers, the edges of bins that hold as many values each."""
    text = pc.utf8_lower(text.drop_null())
    if pc.all(pc.is_in(text, pa.array(_NO | _YES, text.type)), min_count=0).as_py():
        return "flag", []
    if len(numbers := as_numbers(text).drop_null()) >= 0.9 * len(text):
        finite = np.nan_to_num(numbers.to_numpy())
        return "number", np.quantile(finite, np.arange(1, _FINE_BINS) / _FINE_BINS, method="lower").tolist()
    words, tags = (pc.mean(pc.count_substring_regex(text, pattern)).as_py() for pattern in (r"[^\s|]+", r"[^|]+"))
    return "text" if words > 1.5 * tags else "tags", []


def _tokens(kind: Kind, edges: list[float], values: Iterable[str | float]) -> list[str]:
    """Of all of one item's values in a column."""
    tokens = []
    for value in values:
        if isinstance(value, float):  # its exact value too, since it may be the code of a category
            fine = bisect_left(edges, value)
            tokens += [f"={value!r}", f"fine bin {fine}", f"coarse bin {fine // _FINE_IN_A_COARSE}"]
        elif kind == "flag":
            tokens += ["yes"] * (value.lower() in _YES)
        elif kind == "text":
            tokens += re.findall(r"\w+", value.casefold())
        else:
            tokens += filter(None, map(str.strip, value.casefold().split("|")))
    return tokens


def _by_item(text: pa.ChunkedArray, kind: Kind, edges: list[float], numbers: np.ndarray, items: int) -> list[set[str]]:
    """Each item's tokens in one column."""
    documents: list[list[str | float]] = [[] for _ in range(items)]
    rows = pa.table({"item": numbers, "value": as_numbers(text) if kind == "number" else text}).drop_null()
    for item, value in zip(*rows.group_by(["item", "value"]).aggregate([]).to_pydict().values(), strict=True):
        if item >= 0:
            documents[item].append(value)
    return [set(_tokens(kind, edges, values)) for values in documents]


def _block(column: FeatureColumn, tokens: list[set[str]]) -> tuple[csr_array, np.ndarray]:
    """A column's part of the rows, and of their squared lengths. It counts by how rare the tokens are, not how many.

    A token without a place still counts in the row's length, as the rarest with one does. Otherwise a title of unusual
    words would be all "the".
    """
    from sklearn.feature_extraction.text import CountVectorizer

    has = csr_array(CountVectorizer(analyzer=iter, vocabulary=list(column.idf)).transform(tokens))
    idf, counts = np.array([*column.idf.values()]), np.array([len(some) for some in tokens])
    squares = (has @ idf**2 + (counts - has.sum(1)) * idf.max() ** 2) / counts.clip(min=1)
    return has * idf / np.sqrt(counts.clip(min=1))[:, None], squares


def _rows(blocks: list[tuple[csr_array, np.ndarray]]) -> csr_array:
    squares = np.sum([squares for _, squares in blocks], 0)
    lengths = np.sqrt(np.where(squares, squares, 1))
    rows = csr_array(hstack([block for block, _ in blocks]) / lengths[:, None], dtype=np.float32)
    rows.sort_indices()
    return rows


def _values(catalogue: Catalogue, numbers: np.ndarray) -> pa.Table:
    tables = []
    for name, text in catalogue.columns.items():
        tags = pc.split_pattern(text.combine_chunks(), "|")
        values = pc.utf8_lower(pc.utf8_trim_whitespace(tags.flatten()))
        names = pa.DictionaryArray.from_arrays(np.zeros(len(values), np.int32), [name])
        items = numbers.astype(np.int32)[tags.value_parent_indices().to_numpy()]
        tables.append(pa.table({"item": items, "column": names, "value": values}).filter(items >= 0))
    return pa.concat_tables(tables)


def learn_features(catalogue: Catalogue, numbers: np.ndarray, items: int) -> Features:
    """`numbers` gives the item of each of the catalogue's rows, or -1. A token that only one item has is left out."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    columns, blocks = [], []
    for name, text in sorted(catalogue.columns.items()):
        kind, edges = _kind_of(text)
        tfidf = TfidfVectorizer(analyzer=iter, min_df=2, max_features=MOST_TOKENS)
        try:
            tfidf.fit(tokens := _by_item(text, kind, edges, numbers, items))
        except ValueError:  # no token is left
            continue
        idf = dict(zip(tfidf.get_feature_names_out().tolist(), tfidf.idf_.tolist(), strict=True))
        columns.append(FeatureColumn(name, kind, edges, idf))
        blocks.append(_block(columns[-1], tokens))
    if not columns:
        raise UserError("No two items share a feature, so nothing can be learned from data.item_features. Add columns.")
    return Features(Vocabulary(columns), _rows(blocks), _values(catalogue, numbers))


def encode(catalogue: Catalogue, numbers: np.ndarray, items: int, vocabulary: Vocabulary) -> Features:
    """As `learn_features`, for items that came later. A column that they lack counts as empty."""
    if not any(column.name in catalogue.columns for column in vocabulary.columns):
        names = ", ".join(repr(column.name) for column in vocabulary.columns)
        raise UserError(f"The new items have none of the run's feature columns. Name theirs {names}.")
    empty = pa.chunked_array([pa.nulls(len(numbers), pa.large_string())])
    blocks = [
        _block(column, _by_item(catalogue.columns.get(column.name, empty), column.kind, column.edges, numbers, items))
        for column in vocabulary.columns
    ]
    return Features(vocabulary, _rows(blocks), _values(catalogue, numbers))
