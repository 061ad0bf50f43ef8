"""Which instants a run's data covers, so that a later log's repeats can be told from those that the run has seen."""

import numpy as np

from dgl_dgcnhn.data.pairs import SAME_INSTANT
from dgl_dgcnhn.data.summary import Summary

_MOST_STRAYS = 1000  # distinct times
_MOST_STRAY_SHARE = 0.05  # of the pairs
_USUAL_PAUSES = 1000  # between the distinct times before them
# Times the longest of those. A holiday is followed by many events, and must not set them apart.
_ODD_BEFORE_A_FEW = 2
_ODD_BEFORE_MANY = 10
_FEW = 3  # distinct times


def end_and_strays(seconds: np.ndarray) -> tuple[float, list[float]]:
    """Returns the time at which the log ends, and the few later times that an unusually long pause sets apart.

    A placeholder or a wrong clock must not make all that happens until then look old. A stray itself counts as seen.
    """
    instants, counts = np.unique(seconds, return_counts=True)
    from_here_on = counts[::-1].cumsum()[::-1]
    candidates = np.flatnonzero(from_here_on <= max(1, _MOST_STRAY_SHARE * len(seconds)))[-_MOST_STRAYS:]
    if len(candidates) and candidates[0] > 1:
        first = candidates[0]
        longest = np.diff(instants[max(first - _USUAL_PAUSES, 0) : first]).max()
        times_as_long = np.where(len(instants) - candidates <= _FEW, _ODD_BEFORE_A_FEW, _ODD_BEFORE_MANY)
        is_apart = instants[candidates] - instants[candidates - 1] > times_as_long * longest
        if is_apart.any():
            at = candidates[is_apart.argmax()]
            return float(instants[at - 1]), instants[at:].tolist()
    return float(instants.max(initial=-np.inf)), []


def is_covered(seconds: np.ndarray, summary: Summary) -> np.ndarray:
    """Returns whether the run's data has the events of each of those times. Its summary must have `last_second`."""
    strays = np.array([*summary.get("stray_seconds", ()), np.inf])
    next_stray = strays.take(np.searchsorted(strays, seconds - SAME_INSTANT), mode="clip")
    is_stray = np.isfinite(seconds) & (next_stray <= seconds + SAME_INSTANT)
    return (seconds <= summary["last_second"] + SAME_INSTANT) | is_stray
