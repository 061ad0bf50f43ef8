"""What both parts and runs record of their data: its summary and its raw ids."""

from typing import Any, NotRequired, Protocol

import pyarrow as pa
import pyarrow.parquet as pq
from typing_extensions import TypedDict

from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locations import Location, local_copy

NODE_TYPES = ("user", "item")
SPLITS = ("train", "valid", "test")


class SplitSizes(TypedDict):
    train: int
    valid: int
    test: int


class Summary(TypedDict):
    users: int
    items: int
    interactions: int
    dropped: dict[str, int]  # rows, by reason
    splits: SplitSizes
    unseen_in_training: dict[str, int]
    degrees: dict[str, dict[str, int]]
    # Over the training pairs, the mean degree of a pair's item divided by that of a pair's user.
    degree_ratio: NotRequired[float]
    repeat_share: NotRequired[float]  # of the events, those of a pair that had one before
    events: NotRequired[dict[str, int]]  # by split, under blend.repeats
    target_event: NotRequired[str]
    events_by_type: NotRequired[dict[str, int]]  # with that
    item_features: NotRequired[dict[str, int]]  # how the features' items meet the log's
    user_features: NotRequired[dict[str, int]]  # how the attributes' users meet the log's
    dislikes: NotRequired[int]  # the pairs that no list may hold, since they were disliked or returned
    graph: NotRequired[dict[str, tuple[str, int]]]  # if DATA was one: each side's node type, and its number of nodes
    given_splits: NotRequired[list[str]]  # those of validation and test that came as files
    conventions: NotRequired[dict[str, Any]]  # what the log showed of its ratings and dates
    last_second: NotRequired[float]  # with repeats or a target: the time of the latest event before the test split
    stray_seconds: NotRequired[list[float]]  # a few times far past that, which are then no part of it


class OfData(Protocol):
    @property
    def fingerprint(self) -> str:
        """A digest of the ids and of each split's pairs."""

    @property
    def event_digest(self) -> str | None:
        """One of the pairs' times, counts and weights, and of the dislikes.

        Where a model may read the events in turn, a digest of their order follows.
        """


def same_data(one: OfData, other: OfData) -> bool:
    shorter, longer = sorted((one.event_digest or "", other.event_digest or ""), key=len)
    return one.fingerprint == other.fingerprint and longer.startswith(shorter)


def ids_file(folder: Location, ntype: str) -> Location:
    return folder / f"{ntype}-ids.parquet"


def write_ids(folder: Location, ids: dict[str, pa.Array]) -> None:
    for ntype, values in ids.items():
        with files.staged(ids_file(folder, ntype)) as staging:
            pq.write_table(pa.table({"id": values}, metadata=files.VERSION_TAG), staging, write_page_checksum=True)


def read_ids(folder: Location, ntype: str) -> pa.Array:
    """The raw id of each node, by global id."""
    path = ids_file(folder, ntype)
    with files.reading(path), local_copy(path) as copy:
        table = pq.ParquetFile(copy, page_checksum_verification=True).read()
        files.check_version(path, table.schema.metadata[b"format_version"])
        return table["id"].combine_chunks()
