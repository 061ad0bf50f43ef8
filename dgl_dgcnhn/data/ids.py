"""Numbers the ids, and points out those that look like a mistake."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.files.layout import DATE, UNIX_TIME
from dgl_dgcnhn.data.values import canonical_ids, is_text, matching
from dgl_dgcnhn.errors import UserError

MOST_STRING_BYTES = 2**31 - 1  # that Arrow's 32-bit offsets reach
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


def as_integers(text: pa.Array, preferred: pa.DataType) -> pa.Array:
    """Returns the ids in the first type of integer that gives them all back as they are written, or else as text."""
    for kind in (preferred, pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            if (numbers := text.cast(kind)).cast(text.type).equals(text):
                return numbers
    return text


def spread_sample(ids: pa.Array, most: int) -> pa.Array:
    return ids.take(np.linspace(0, len(ids) - 1, min(most, len(ids))).astype(int)).cast(pa.large_string())


def shape(text: str) -> str:
    """Returns the text with `a` for each run of letters and `9` for each of digits."""
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d_]+", "a", text))


def _are_lists(ids: list[str], separator: str) -> bool:
    """Returns whether the ids show two signs of lists: their parts vary in number, change places, or are alike."""
    split = [[part.strip() for part in one.split(separator)] for one in ids]
    several = [parts for parts in split if len(parts) > 1 and all(part[:1].isalnum() for part in parts)]
    if len(several) < max(2, len(ids) / 5):
        return False
    first = {parts[0] for parts in split}
    later = {part for parts in several for part in parts[1:]}
    shapes = set(map(shape, first | later))
    are_codes = all("9" in each and " " not in each for each in shapes)
    change_places = len(later & first) > max(2, len(later) / 2) and (are_codes or separator != " ")
    varies = len(set(map(len, split))) > 1
    return sum([varies, change_places, are_codes and len(shapes) == 1]) >= 2


def refuse_lists(ids: pa.Array, ntype: str) -> None:
    """A cell that holds a list of ids would pass for one more id."""
    sample = spread_sample(ids, _SAMPLE // 10)
    printed = matching(sample, r"^\[.*\]$|^[({].*[,:].*[)}]$").to_pylist()
    suspects = [
        one for one in printed if re.search(r"""^\W*(['"].*['"]|[-\d, .]*)\W*$""", one) and re.search("[, ]", one)
    ]
    if len(printed) > len(sample) / 2:
        suspects += printed
    for separator in ",;| " if is_text(ids.type) else "":
        if _are_lists(sample.to_pylist(), separator):
            suspects += [one for one in sample.to_pylist() if separator in one]
    if suspects:
        raise UserError(
            f"The {ntype} {suspects[0][:80]!r} looks like a list. Export a row for each {ntype}, "
            "or if that is one id, use --set data.literal_ids=true"
        )


def doubts(ids: pa.Array, numbers: np.ndarray, ntype: str) -> Iterator[str]:
    """Yields a warning for ids that look like a mistake. `numbers` has the id of each row."""
    sample = spread_sample(ids, _SAMPLE)
    for pattern, share in ((f"^({DATE})$", 0.1), (f"^({UNIX_TIME})$", 0.4)):
        if len(times := matching(sample, pattern)) > share * len(sample):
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
    if not is_text(known.type) and (numbers := as_integers(more, known.type)).type in (known.type, pa.int64()):
        with suppress(pa.ArrowInvalid):
            return pa.concat_arrays([known.cast(numbers.type), numbers])
    ids = pa.concat_arrays([known.cast(pa.large_string()), more.cast(pa.large_string())])
    return ids.cast(pa.string()) if ids.nbytes <= MOST_STRING_BYTES else ids


def digests(ids: pa.Array) -> list[str]:
    """Returns what stands for each id of a forgotten user."""
    return [sha256(one.encode()).hexdigest()[:24] for one in canonical_ids(ids.cast(pa.large_string())).to_pylist()]


def is_forgotten(users: pa.ChunkedArray, forgotten: Sequence[str]) -> pa.ChunkedArray:
    distinct = users.unique()
    return pc.is_in(
        users, distinct.filter(pc.is_in(pa.array(digests(distinct), pa.string()), pa.array(forgotten, pa.string())))
    )
