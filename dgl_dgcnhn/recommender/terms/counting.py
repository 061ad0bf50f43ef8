"""Sparse counts between items, of which each item keeps its largest."""

import numpy as np
from scipy.sparse import csr_array, vstack

_SOURCES_AT_A_TIME = 1024


def largest_of_rows(counts: csr_array, most: int) -> csr_array:
    """Returns each row's largest entries. Those that tie at the cut all go, so that no id decides."""
    for row in np.flatnonzero(np.diff(counts.indptr) > most):
        values = counts.data[counts.indptr[row] : counts.indptr[row + 1]]
        values[values <= np.partition(values, -most - 1)[-most - 1]] = 0
    counts.eliminate_zeros()
    return counts


def cooccurrences(
    by_source: csr_array, targets: csr_array, sources: np.ndarray, norms: tuple[np.ndarray, np.ndarray], most: int
) -> csr_array:
    """Returns those rows of `by_source @ targets` without the diagonal, over the source's norm and the target's."""
    blocks = [csr_array((0, targets.shape[1]), dtype=np.float32)]
    for start in range(0, len(sources), _SOURCES_AT_A_TIME):
        some = sources[start : start + _SOURCES_AT_A_TIME]
        shared = by_source[some] @ targets
        source = np.repeat(some, np.diff(shared.indptr))
        shared.data *= (source != shared.indices) / (norms[0][source] * norms[1][shared.indices])
        blocks.append(largest_of_rows(shared, most).sorted_indices())
    return vstack(blocks, format="csr")
