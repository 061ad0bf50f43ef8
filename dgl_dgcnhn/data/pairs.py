"""Distinct user-item pairs, with what a log knows of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.sparse import csr_array, vstack

from dgl_dgcnhn.data.order import PLACES, in_time_order, only, order_of, order_of_rows

# The edge attributes. Of a pair's latest event: the time, and the share of the training pairs that are newer.
TIMES = "times"
AGES = "ages"
COUNTS = "counts"  # the number of its events
WEIGHTS = "weights"  # the sum of their weights
SECONDS = "seconds"  # its time on a clock that other logs share
SINCE = "since"  # of a dislike: the place among the splits of the first that knows of it
PLACE = "place"  # of an event only: its turn in the log. From those, its pairs get their order
SAME_INSTANT = 1e-5  # seconds, by which the forms of one time may differ as floats

# Under `data.target_event`, a pair has a count, a time and an age for each type. Without it, all is of the target.
TYPES = ("target", "cart", "save", "view", "other")
TARGET, CART, SAVE, VIEW, OTHER = range(len(TYPES))
TYPE = "type"  # of an event only: its place in TYPES
COUNTS_OF, TIMES_OF, AGES_OF = (tuple(f"{each}_{name}" for each in TYPES) for name in (COUNTS, TIMES, AGES))
NEVER = np.iinfo(np.int64).min  # the time of a type that a pair has no event of. Its age is infinite

STORED_EDGE_DATA = (AGES, COUNTS, WEIGHTS, SINCE, *COUNTS_OF, *AGES_OF)

_JOINED = {
    **dict.fromkeys((TIMES, SECONDS, *TIMES_OF), np.maximum),
    **dict.fromkeys((AGES, SINCE, *AGES_OF), np.minimum),
    **dict.fromkeys((COUNTS, WEIGHTS, *COUNTS_OF), np.add),
}

EdgeData = Mapping[str, np.ndarray]


def starts_of_pairs(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Of events that are sorted by user and item: whether each is the first of its pair."""
    first = np.ones(len(users), bool)
    first[1:] = (users[1:] != users[:-1]) | (items[1:] != items[:-1])
    return first


def are_in(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """Returns a mask of the values. For a few of them, it takes a tenth of the time of NumPy's own."""
    return (
        ascending.take(ascending.searchsorted(values), mode="clip") == values
        if len(ascending)
        else np.zeros(values.shape, bool)
    )


def picked(matrix: csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Returns the matrix's values at those places, whose two arrays broadcast. SciPy would scan each whole row."""
    if not matrix.nnz:
        return np.zeros(np.broadcast_shapes(rows.shape, columns.shape), matrix.dtype)
    matrix = matrix if matrix.has_sorted_indices else matrix.sorted_indices()
    at = matrix.indptr[rows].astype(np.int64)
    ends = matrix.indptr[rows + 1]
    if rows.size == 1:
        at = at + matrix.indices[at.item() : ends.item()].searchsorted(columns)
    else:  # a binary search in all rows at once
        for step in 1 << np.arange(int((ends - at).max(initial=1)).bit_length() or 1)[::-1]:
            ahead = at + step
            at = np.where((ahead <= ends) & (matrix.indices.take(ahead - 1, mode="clip") < columns), ahead, at)
    return matrix.data.take(at, mode="clip") * ((at < ends) & (matrix.indices.take(at, mode="clip") == columns))


def entries_of(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The places of the entries of some compressed rows, one row after another."""
    ends = counts.cumsum()
    return (starts - ends + counts).repeat(counts) + np.arange(ends[-1] if len(ends) else 0)


def _by_type(edge_data: EdgeData) -> EdgeData:
    """Returns the counts and the times of some events, apart for the target and for each other type that occurs."""
    types = edge_data[TYPE]
    found = {}
    for each in np.union1d(types, [TARGET]):
        is_of_it = (types == each) & (edge_data.get(COUNTS, 1) > 0)
        found[COUNTS_OF[each]] = is_of_it.astype(np.float32)
        if TIMES in edge_data:
            found[TIMES_OF[each]] = np.where(is_of_it, edge_data[TIMES], NEVER)
    return found


@dataclass(frozen=True)
class Pairs:
    matrix: csr_array  # of booleans, users x items, with sorted rows
    edge_data: EdgeData = field(default_factory=dict)  # each with a value for each entry
    order: csr_array | None = None  # of their events, if that is kept: see order.py

    @staticmethod
    def of_rows(
        indptr: np.ndarray,
        items: np.ndarray,
        width: int,
        edge_data: EdgeData | None = None,
        order: csr_array | None = None,
    ) -> "Pairs":
        matrix = csr_array((np.ones(len(items), bool), items, indptr.astype(np.int32)), shape=(len(indptr) - 1, width))
        return Pairs(matrix, edge_data or {}, order)

    @staticmethod
    def of_sorted(users: np.ndarray, items: np.ndarray, edge_data: EdgeData, shape: tuple[int, int]) -> "Pairs":
        """From events in the order of user and item."""
        order = order_of(users, items, edge_data[PLACE], shape[0]) if PLACE in edge_data else None
        by_type = _by_type(edge_data) if TYPE in edge_data else {}
        edge_data = {name: values for name, values in {**edge_data, **by_type}.items() if name not in (PLACE, TYPE)}
        if not (first := starts_of_pairs(users, items)).all():
            starts = np.flatnonzero(first)
            edge_data = {name: _JOINED[name].reduceat(values, starts) for name, values in edge_data.items()}
            users = users[starts]
            items = items[starts]
        indptr = np.concatenate([[0], np.cumsum(np.bincount(users, minlength=shape[0]))])
        return Pairs.of_rows(indptr, items, shape[1], edge_data, order)

    @staticmethod
    def of_events(users: np.ndarray, items: np.ndarray, edge_data: EdgeData, shape: tuple[int, int]) -> "Pairs":
        order = np.argsort(users.astype(np.int64) << 32 | items, kind="stable")
        return Pairs.of_sorted(users[order], items[order], {name: x[order] for name, x in edge_data.items()}, shape)

    @staticmethod
    def stacked(pieces: Sequence["Pairs"]) -> "Pairs":
        """Returns the rows of one after those of another."""
        first = pieces[0]
        edge_data = {name: np.concatenate([each.edge_data[name] for each in pieces]) for name in first.edge_data}
        order = None if first.order is None else vstack([each.order for each in pieces], format="csr")
        return Pairs(vstack([each.matrix for each in pieces], format="csr"), edge_data, order)

    @staticmethod
    def none(shape: tuple[int, int]) -> "Pairs":
        return Pairs(csr_array(shape, dtype=bool))

    @property
    def sizes(self) -> np.ndarray:
        return self.matrix.indptr[1:] - self.matrix.indptr[:-1]

    @property
    def users(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(self.matrix.shape[0], dtype=np.int32), self.sizes)

    @property
    def keys(self) -> np.ndarray:
        """A number for each entry, ascending: its row, shifted by 32 bits, and its item."""
        return self.users.astype(np.int64) << 32 | self.matrix.indices

    @property
    def in_order(self) -> csr_array:
        """Their order. Only pairs without any entry may lack one."""
        assert self.order is not None or not self.matrix.nnz
        return csr_array((self.matrix.shape[0], PLACES), dtype=np.int32) if self.order is None else self.order

    def entries(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Returns the place among the entries of each of those pairs, which it has."""
        return np.searchsorted(self.keys, users.astype(np.int64) << 32 | items)

    def renumbered(self, numbers: np.ndarray, width: int) -> "Pairs":
        """Returns them with those numbers for the items, which keep their order."""
        order = self.order
        if order is not None:
            order = order_of_rows(order.indptr, order.indices, numbers[order.data - 1] + 1)
        return Pairs.of_rows(self.matrix.indptr, numbers[self.matrix.indices], width, self.edge_data, order)

    def edge_values(self, name: str) -> np.ndarray:
        """Where the log doesn't say, a pair is one event that has just happened, and weighs as much as its events."""
        if name in self.edge_data:
            return self.edge_data[name]
        if name in (WEIGHTS, COUNTS_OF[TARGET]):
            return self.edge_values(COUNTS)
        if name in AGES_OF:
            return np.where(self.has(AGES_OF.index(name)), self.edge_values(AGES), np.inf)
        if name in TIMES_OF:
            return np.full(self.matrix.nnz, NEVER)
        return np.full(self.matrix.nnz, name == COUNTS, np.float32)

    @property
    def has_types(self) -> bool:
        return COUNTS_OF[TARGET] in self.edge_data

    def has(self, event_type: int) -> np.ndarray:
        """Returns whether each pair has an event of that type."""
        return self.edge_values(COUNTS_OF[event_type]) > 0

    def is_open(self, event_type: int) -> np.ndarray:
        """Returns whether each pair has an event of that type, which no target event has followed."""
        is_later = self.edge_values(AGES_OF[event_type]) < self.edge_values(AGES_OF[TARGET])
        return self.has(event_type) & is_later

    @property
    def targets(self) -> csr_array:
        """The pairs that have a target event."""
        return Pairs(self.matrix).where(self.has(TARGET)).matrix if self.has_types else self.matrix

    def to_find(self, earlier: Sequence["Pairs"]) -> np.ndarray:
        """Returns a mask of the pairs that have a target event, and in the `earlier` ones have none."""
        return np.all([self.has(TARGET), *(~self.among(each.targets) for each in earlier)], 0)

    def items_of(self, row: int) -> np.ndarray:
        return self.matrix.indices[self.matrix.indptr[row] : self.matrix.indptr[row + 1]]

    def strengths(self) -> np.ndarray:
        """Returns each pair's weight over the mean of its user's, so that neither the unit nor its habits matter."""
        weights = self.edge_values(WEIGHTS)
        users = self.users
        means = np.bincount(users, weights)[users] / self.sizes[users]
        return np.divide(weights, means, out=np.ones(len(weights)), where=means > 0)

    def valued(self, values: np.ndarray) -> csr_array:
        return csr_array((values, self.matrix.indices, self.matrix.indptr), shape=self.matrix.shape)

    def __getitem__(self, rows: slice | np.ndarray) -> "Pairs":
        if self.matrix.shape[0] == 1 == len(np.arange(1)[rows]):  # spares a single user's list the copies
            return self
        order = None if self.order is None else self.order[rows]
        if not self.edge_data:
            return Pairs(self.matrix[rows], {}, order)
        starts = self.matrix.indptr[:-1][rows]
        matrix = self.matrix[rows]
        entries = entries_of(starts, np.diff(matrix.indptr))
        return Pairs(matrix, {name: values[entries] for name, values in self.edge_data.items()}, order)

    def where(self, kept: np.ndarray) -> "Pairs":
        """Only the entries that the mask picks."""
        if kept.all():
            return self
        edge_data = {name: values[kept] for name, values in self.edge_data.items()}
        pairs = Pairs.of_sorted(self.users[kept], self.matrix.indices[kept], edge_data, self.matrix.shape)
        if self.order is None:
            return pairs
        users, items, _ = in_time_order(self.order)
        return replace(pairs, order=only(self.order, kept[self.entries(users, items)]))

    def known_before(self, split: int) -> csr_array:
        """Returns those of the dislikes that came before the split of that place."""
        return self.where(self.edge_data[SINCE] < split).matrix

    def among(self, others: csr_array) -> np.ndarray:
        """Whether each entry is also in that matrix of booleans."""
        if not (self.matrix.nnz and others.nnz):
            return np.zeros(self.matrix.nnz, bool)
        return others[self.users, self.matrix.indices]

    def __add__(self, other: "Pairs") -> "Pairs":
        if not (self.matrix.nnz or self.edge_data) and self.order is None:
            return other
        unordered = [each for each in (self, other) if each.order is None]
        is_lost = len(unordered) == 2 or any(each.matrix.nnz for each in unordered)
        order = None if is_lost else self.in_order + other.in_order
        if not (self.edge_data or other.edge_data):
            return Pairs(self.matrix + other.matrix, {}, order)
        users = np.concatenate([self.users, other.users])
        items = np.concatenate([self.matrix.indices, other.matrix.indices])
        edge_data = {
            name: np.concatenate([self.edge_values(name), other.edge_values(name)])
            for name in {**self.edge_data, **other.edge_data}
        }
        return replace(Pairs.of_events(users, items, edge_data, self.matrix.shape), order=order)
