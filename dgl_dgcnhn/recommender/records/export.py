"""The files of an export."""

import pyarrow as pa

from dgl_dgcnhn.storage.files import VERSION_TAG

USERS_FILE = "users.parquet"
ITEMS_FILE = "items.parquet"
BLEND_FILE = "blend.json"


def links_file(name: str) -> str:
    return f"{name}.parquet"


def links_schema(id_type: pa.DataType) -> pa.Schema:
    return pa.schema({"source": id_type, "target": id_type, "weight": pa.float32()}, metadata=VERSION_TAG)
