"""Numbers the ids, and points out those that look like a mistake."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.files.layout import DATE
from dgl_dgcnhn.data.values import is_text

MOST_STRING_BYTES = 2**31 - 1  # that Arrow's 32-bit offsets reach
WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,17})$"  # that int64 holds and gives back as it was typed
_SAMPLE = 10_000
# An id's share is outsized at this many times the rows of the id in that place, since there may be two such ids.
_OUTSIZED = 5
_RIVAL = 3


def number(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Numbers follow the ids' length and then their text, which is numeric order for whole numbers."""
    if is_text(column.type) and column.nbytes > MOST_STRING_BYTES:
        column = column.cast(pa.large_string())
    encoded = column.dictionary_encode().combine_chunks()
    text = encoded.dictionary.cast(pa.large_string())
    keys = pa.table({"length": pc.binary_length(text), "text": text})
    order = pc.sort_indices(keys, [("length", "ascending"), ("text", "ascending")]).to_numpy()
    numbers = np.empty(len(order), np.int32)
    numbers[order] = np.arange(len(order))
    ids = encoded.dictionary.take(order)
    narrow = is_text(ids.type) and ids.nbytes <= MOST_STRING_BYTES
    return numbers[encoded.indices.to_numpy()], ids.cast(pa.string()) if narrow else ids


def spread_sample(ids: pa.Array, most: int) -> pa.Array:
    return ids.take(np.linspace(0, len(ids) - 1, min(most, len(ids))).astype(int)).cast(pa.large_string())


def _matching(text: pa.Array, pattern: str) -> pa.Array:
    return text.filter(pc.match_substring_regex(text, pattern))


def doubts(ids: pa.Array, numbers: np.ndarray, ntype: str) -> Iterator[str]:
    """Yields a warning for ids that look like a mistake. `numbers` has the id of each row."""
    sample = spread_sample(ids, _SAMPLE)
    for pattern, share in ((f"^({DATE})$", 0.1), (r"^(9|1\d)\d{8}(\d{3})?$", 0.4)):
        if len(times := _matching(sample, pattern)) > share * len(sample):
            yield (
                f"{ntype} ids such as {times[0].as_py()!r} look like times. If they are, name the right column with "
                f"data.{ntype}_column, or for a file without a header with data.columns."
            )
    counts = np.bincount(numbers)
    if len(counts) > _RIVAL:
        usual = np.partition(counts, -_RIVAL)[-_RIVAL]
        for outsized in np.flatnonzero(counts >= max(_OUTSIZED * usual, 0.02 * len(numbers), 50)):
            name = str(ids[outsized].as_py())[:80]
            yield (
                f"the {ntype} {name!r} has {counts[outsized] / len(numbers):.0%} of the rows. "
                f"If it stands for a missing {ntype}, export those as empty values."
            )


def joined(known: pa.Array, more: pa.Array) -> pa.Array:
    """`known`, and then the text `more`. They stay integers if all of them are."""
    if not is_text(known.type) and all(pc.match_substring_regex(more, WHOLE_NUMBER).to_numpy(False)):
        return pa.concat_arrays([known, more.cast(known.type)])
    ids = pa.concat_arrays([known.cast(pa.large_string()), more.cast(pa.large_string())])
    return ids.cast(pa.string()) if ids.nbytes <= MOST_STRING_BYTES else ids
