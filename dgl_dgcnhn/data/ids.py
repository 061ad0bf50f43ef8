"""Numbers the ids, and points out those that look like a mistake."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.layout import DATE
from dgl_dgcnhn.data.values import FLOAT_ID, is_text

MOST_STRING_BYTES = 2**31 - 1  # that Arrow's 32-bit offsets reach
WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,17})$"  # that int64 holds and gives back as it was typed
_SAMPLE = 10_000
_MISSING = ["NULL", "null", r"\N", "None", "NaN", "nan", "<NA>", "#N/A", "undefined"]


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


def doubts(ids: pa.Array, ntype: str) -> Iterator[str]:
    sample = spread_sample(ids, _SAMPLE)
    for pattern, share in ((f"^({DATE})$", 0.1), (r"^(9|1\d)\d{8}(\d{3})?$", 0.4)):
        if len(times := _matching(sample, pattern)) > share * len(sample):
            yield (
                f"{ntype} ids such as {times[0].as_py()!r} look like times. If they are, name the right column with "
                f"data.{ntype}_column, or for a file without a header with data.columns."
            )
    if not is_text(ids.type):
        return
    if len(spaced := ids.filter(pc.not_equal(pc.utf8_trim_whitespace(ids), ids))):
        yield f"{len(spaced)} {ntype} ids start or end with a space, such as {spaced[0].as_py()!r}. They stay as typed."
    if len(missing := ids.filter(pc.is_in(ids, pa.array(_MISSING, ids.type)))):
        yield f"{missing[0].as_py()!r} counts as one {ntype}. If it marks a missing id, export those as empty values."
    dotted = ids.filter(pc.match_substring(ids, "."))
    if len(rounded := _matching(dotted, r"^\d\.\d+[eE]\+\d\d$")):
        yield f"{ntype} ids such as {rounded[0].as_py()!r} were rounded, and may have merged. Export them as text."
    floats = _matching(dotted, FLOAT_ID)
    if len(floats) and len(
        twins := ids.filter(pc.is_in(ids, whole := pc.replace_substring_regex(floats, FLOAT_ID, r"\1")))
    ):
        twin = floats[pc.index(whole, twins[0]).as_py()].as_py()
        yield (
            f"{twin!r} and {twins[0].as_py()!r} count as two {ntype}s, and {len(twins):,} in all have such a twin. "
            "To join them, use --set data.join_float_ids=true"
        )


def joined(known: pa.Array, more: pa.Array) -> pa.Array:
    """`known`, and then the text `more`. They stay integers if all of them are."""
    if not is_text(known.type) and all(pc.match_substring_regex(more, WHOLE_NUMBER).to_numpy(False)):
        return pa.concat_arrays([known, more.cast(known.type)])
    ids = pa.concat_arrays([known.cast(pa.large_string()), more.cast(pa.large_string())])
    return ids.cast(pa.string()) if ids.nbytes <= MOST_STRING_BYTES else ids
