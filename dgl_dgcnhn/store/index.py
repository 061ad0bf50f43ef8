"""A model's approximate index."""

from dataclasses import dataclass

INDEX = "index"  # the group of faiss's own bytes
INDEX_FILE = "index.json"


@dataclass(frozen=True)
class IndexInfo:
    probes: int  # the clusters that a search reads
    agreement: float  # the share of the exact lists that it then gave
