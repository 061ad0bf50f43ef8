"""The files of an export."""

from dataclasses import dataclass

import pyarrow as pa

from dgl_dgcnhn.store.files import VERSION_TAG

# These exist only for a blend.
BLEND_FILE, NEIGHBOURS_FILE = "blend.json", "neighbours.parquet"


@dataclass(frozen=True)
class BlendInfo:
    embeddings: float  # the weight of the dot product


def vectors_file(ntype: str) -> str:
    return f"{ntype}s.parquet"


def vectors_schema(ntype: str, id_types: dict[str, pa.DataType], dim: int, blended: bool) -> pa.Schema:
    vector = pa.list_(pa.float32(), dim)
    fields = {"id": id_types[ntype], "embedding": vector, "base_embedding": vector}
    if blended and ntype == "user":
        fields |= {"seen": pa.list_(id_types["item"]), "cold": pa.bool_()}
    elif blended:
        fields |= {"bias": pa.float32(), "cold_score": pa.float32()}
    return pa.schema(fields, metadata=VERSION_TAG)


def neighbours_schema(id_type: pa.DataType) -> pa.Schema:
    return pa.schema({"source": id_type, "target": id_type, "weight": pa.float32()}, metadata=VERSION_TAG)
