"""Tells ids that are new from ids that fail to meet those of another file."""

import logging
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.errors import UserError

log = logging.getLogger(__name__)

MOST = 0.5
SOME = 0.25  # where unknown ids are usual, as users' are
FEW_IDS = 5  # fewer may well all be new
_RESPELLED_SHARE = 0.1  # of the smaller side


class Join(NamedTuple):
    given: str  # what the two sides are called
    known: str
    ntype: str
    least: float | None  # the share of either side that must be found. With 0 one id will do, and with None none
    way_out: str = "use --set data.allow_unknown=true"


def _loosely(ids: pa.Array) -> pa.Array:
    """Returns the ids without what exports change: letter case, punctuation and leading zeros."""
    return pc.utf8_ltrim(pc.replace_substring_regex(pc.utf8_lower(ids), r"[^\pL\pM\pN]", ""), "0")


def check_join(join: Join, given: pa.Array, numbers: np.ndarray, known: pa.Array) -> None:
    """Refuses ids that are the `known` ones in another spelling, or too few of them. An unknown id's number is -1."""
    missed = given.filter(numbers < 0).cast(pa.large_string()).unique()
    if not len(missed):
        return
    known = known.cast(pa.large_string())
    is_met = np.bincount(numbers[numbers >= 0], minlength=len(known)) > 0
    found = int(is_met.sum())
    some = f"only {found:,} of its {found + len(missed):,} {join.ntype}s" if found else f"no {join.ntype}"
    fault = f"{join.given[0].upper()}{join.given[1:]} shares {some} with {join.known}"
    twins = pc.index_in(_loosely(missed), _loosely(known)).fill_null(-1).to_numpy()
    if len(respelled := np.flatnonzero(twins >= 0)):
        here = missed[respelled[0]].as_py()[:80]
        there = known[twins[respelled[0]]].as_py()[:80]
        change = "leading zeros" if here.lstrip("0") == there.lstrip("0") else "case or punctuation"
        difference = f"{len(respelled):,} ids differ just in {change}, as {here!r} from {there!r}"
        if len(respelled) > max(1, min(len(missed) / 2, _RESPELLED_SHARE * min(found + len(missed), len(known)))):
            raise UserError(
                f"{fault}, and {difference}. Export both alike, as text; if they do differ, {join.way_out}."
            )
        log.warning("Warning: between %s and %s, %s.", join.given, join.known, difference)
    is_little = len(missed) >= FEW_IDS and max(float(np.mean(numbers >= 0)), found / len(known)) < (join.least or 0)
    if join.least is not None and (is_little or not found):
        raise UserError(
            f"{fault}: the one has ids like {missed[0].as_py()[:80]!r}, and the other like "
            f"{known[int(is_met.argmin())].as_py()[:80]!r}. Check which ids it holds; if they are just new, "
            f"{join.way_out}."
        )
