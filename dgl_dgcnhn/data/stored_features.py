"""The features of items or users as tf-idf rows, and what makes such a row of a later one's features."""

from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
from scipy.sparse import csr_array

from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.arrays import ArrayFile, write_arrays
from dgl_dgcnhn.storage.locations import Location, local_copy

# The stems of their files.
OF_ITEMS = "features"
OF_USERS = "attributes"

ColumnKind = Literal["tags", "text", "number", "flag", "vector"]


@dataclass(frozen=True)
class FeatureColumn:
    name: str
    kind: ColumnKind
    edges: list[float]  # between a number's bins; of vectors, their mean
    idf: dict[str, float]  # by token, in the order of their places in a row. A vector has a token for each axis
    separators: str = "|"  # each of which parts two values of a cell
    # Of vectors. A token's value is the product of its axis and the vector less the mean.
    axes: list[list[float]] = field(default_factory=list)
    day_first: bool | None = None  # if its numbers are written as dates: whether 01/02/2024 is in February


@dataclass(frozen=True)
class Vocabulary:
    columns: list[FeatureColumn]
    id_column: str | None = None  # empty for an index without a name
    unused: list[str] = field(default_factory=list)  # the columns in which no two items share anything

    @property
    def size(self) -> int:
        return sum(len(column.idf) for column in self.columns)


@dataclass(frozen=True)
class Features:
    vocabulary: Vocabulary
    rows: csr_array  # items x tokens, by global id; of length 1, less what tokens without a place would add
    values: pa.Table  # to filter by. `item`, a global id; `column`; `value`, a whole value or tag in lower case


def read_vocabulary(folder: Location, stem: str = OF_ITEMS) -> Vocabulary:
    return files.read_record(folder / f"{stem}.json", Vocabulary)


def read_values(folder: Location, stem: str = OF_ITEMS) -> pa.Table:
    with files.reading(path := folder / f"{stem}.parquet"), local_copy(path) as copy:
        return pq.ParquetFile(copy, page_checksum_verification=True).read()


def write_all_but_rows(features: Features, folder: Location, stem: str = OF_ITEMS) -> None:
    files.write_record(folder / f"{stem}.json", features.vocabulary)
    values = features.values.replace_schema_metadata(files.VERSION_TAG)
    with files.staged(folder / f"{stem}.parquet") as staging:
        pq.write_table(values, staging, write_page_checksum=True)


def write_features(folder: Location, features: Features, stem: str = OF_ITEMS) -> None:
    write_all_but_rows(features, folder, stem)
    arrays = {name: getattr(features.rows, name) for name in ("data", "indices", "indptr")}
    write_arrays(folder / f"{stem}.arrow", arrays)


def read_features(folder: Location, stem: str = OF_ITEMS) -> Features:
    vocabulary = read_vocabulary(folder, stem)
    file = ArrayFile(folder / f"{stem}.arrow")
    data, indices, indptr = (file[name].copy() for name in ("data", "indices", "indptr"))
    rows = csr_array((data, indices, indptr), shape=(len(indptr) - 1, vocabulary.size))
    return Features(vocabulary, rows, read_values(folder, stem))


def feature_bytes(features: Features | None) -> int:
    """Returns the memory that the rows and the values take."""
    return 8 * features.rows.nnz + features.values.nbytes if features else 0
