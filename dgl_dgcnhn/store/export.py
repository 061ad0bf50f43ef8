"""The files of an export."""

from dataclasses import dataclass

import pyarrow as pa

from dgl_dgcnhn.store.files import VERSION_TAG

# These exist only for a blend.
BLEND_FILE, NEIGHBOURS_FILE = "blend.json", "neighbours.parquet"


@dataclass(frozen=True)
class BlendInfo:
    embeddings: float  # the weight of the dot product
    repeats: bool  # whether a list may hold what its user has seen


def vectors_file(ntype: str) -> str:
    return f"{ntype}s.parquet"


def neighbours_schema(id_type: pa.DataType) -> pa.Schema:
    return pa.schema({"source": id_type, "target": id_type, "weight": pa.float32()}, metadata=VERSION_TAG)
