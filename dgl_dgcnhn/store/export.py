"""The files of an export."""

from pathlib import Path

import pyarrow as pa

from dgl_dgcnhn.store.files import VERSION_TAG


def vectors_file(folder: Path, ntype: str) -> Path:
    return folder / f"{ntype}s.parquet"


def vectors_schema(id_type: pa.DataType, dim: int) -> pa.Schema:
    vector = pa.list_(pa.float32(), dim)
    return pa.schema({"id": id_type, "embedding": vector, "base_embedding": vector}, metadata=VERSION_TAG)
