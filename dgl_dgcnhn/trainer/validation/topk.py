"""Exact top-k lists in bounded memory. Equal scores go to the lower item id, however the items arrive."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from scipy.sparse import csr_array

from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.errors import first_line
from dgl_dgcnhn.trainer.kernels.choice import kernels_for
from dgl_dgcnhn.trainer.kernels.interface import ItemBlock, UserBlock
from dgl_dgcnhn.trainer.validation.scorers import Bias, DotProduct, ItemItem, Scorer, Users, summed, tensor

log = logging.getLogger(__name__)

ITEM_BLOCK = 2**16
SCORES_AT_A_TIME = {"cpu": 2**22, "cuda": 2**27}
# The kernel must be loaded and its items laid out first, which fewer users or scores don't repay.
FEWEST_FUSED_USERS = 64
LONGEST_FUSED_LIST = {"cpu": 2**10, "cuda": 2**7}
_SAMPLED_ONE_IN = 16
_SORTED_FOR_A_PLACE = 4
_LISTED_AT_A_TIME = 2**18
_SHORT_ALLOW_LIST = 1 / 16  # of the items: it is quicker to gather those than to score all

WeightedSum = Sequence[tuple[float, Scorer]]


def row_blocks(lists: torch.Tensor) -> list[slice]:
    """Returns the lists' rows in blocks, since sorting or searching takes ten times the lists' own memory."""
    step = max(1, _LISTED_AT_A_TIME // max(1, lists.shape[1]))
    return [slice(start, start + step) for start in range(0, len(lists), step)]


def _best_columns(scores: torch.Tensor, k: int) -> torch.Tensor:
    """Returns the columns of each row's k highest scores, in no particular order."""
    if k >= scores.shape[1]:
        return torch.arange(scores.shape[1], device=scores.device).expand(len(scores), -1)
    values, columns = scores.topk(k + 1)
    tied = (values[:, k - 1] == values[:, k]).nonzero().flatten()
    columns = columns[:, :k]
    if len(tied):  # torch would choose among the last equal scores at will
        rows = scores[tied]
        last = values[tied, k, None]
        earliest = -torch.arange(scores.shape[1], device=scores.device, dtype=scores.dtype)
        columns[tied] = torch.where(rows > last, 1.0, torch.where(rows == last, earliest, -torch.inf)).topk(k).indices
    return columns


@dataclass(frozen=True)
class Lists:
    """[users, k], best first."""

    items: torch.Tensor  # -1 where a list ran short
    scores: torch.Tensor


def _empty_lists(users: Users, k: int) -> Lists:
    scores = users.vectors.new_full((len(users), k), -torch.inf)
    return Lists(torch.full_like(scores, -1, dtype=torch.int32), scores)


def _offer(lists: Lists, users: Users, ids: np.ndarray, terms: WeightedSum) -> None:
    """Merges a block of items into the lists, through a matrix of some users' scores at a time."""
    device = lists.items.device
    k = lists.items.shape[1]
    ready = [(weight, scorer.against(ids)) for weight, scorer in terms]
    hidden = users.hidden[:, ids]
    row_of_entry = np.repeat(np.arange(len(users), dtype=np.int32), np.diff(hidden.indptr))
    hidden_rows, hidden_columns = (torch.from_numpy(x).to(device) for x in (row_of_entry, hidden.indices))
    block_ids = torch.tensor(ids, dtype=torch.int32, device=device)
    step = SCORES_AT_A_TIME[device.type] // (len(ids) + k) or 1
    buffer = lists.scores.new_empty(min(step, len(users)), len(ids))
    for start in range(0, len(users), step):
        rows = slice(start, min(start + step, len(users)))
        scores = buffer[: rows.stop - start].zero_()
        some = users[rows]
        for weight, add_scores in ready:
            add_scores(some, scores, weight)
        pairs = slice(hidden.indptr[start], hidden.indptr[rows.stop])
        scores[hidden_rows[pairs] - start, hidden_columns[pairs]] = -torch.inf
        columns = _best_columns(scores, k)
        merged = _in_order(
            torch.cat([lists.items[rows], block_ids[columns]], 1),
            torch.cat([lists.scores[rows], scores.gather(1, columns)], 1),
        )
        lists.items[rows] = merged.items[:, :k]
        lists.scores[rows] = merged.scores[:, :k]


def _fuses(terms: WeightedSum, users: Users, items: int, k: int) -> bool:
    """Whether to rank without a score matrix."""
    device = users.vectors.device.type
    known = all(isinstance(scorer, DotProduct | ItemItem | Bias) for _, scorer in terms)
    large = len(users) >= FEWEST_FUSED_USERS and len(users) * items > SCORES_AT_A_TIME[device]
    if not (known and large and k <= LONGEST_FUSED_LIST[device]):
        return False
    return device == "cpu" or _triton_ranks(users.vectors.device, max(users.vectors.shape[1], 1), k)


@cache
def _triton_ranks(device: torch.device, dim: int, k: int) -> bool:
    """Whether the kernel runs on that GPU, and ranks rightly. Stock training and serving must do without Triton."""
    try:
        if kernel_equals_a_sort(device, dim, k):
            return True
        fault = "its lists are wrong"
    except Exception as error:  # Triton's compilers and its driver have no common type of error
        fault = first_line(error)
    log.warning("Warning: ranking by a score matrix, which is slower than the GPU's own kernel: %s.", fault)
    return False


def kernel_equals_a_sort(device: torch.device, dim: int, k: int) -> bool:
    """Whether the fused kernel gives the lists of a float64 sort, on whole numbers, whose sums are exact and tie."""
    rng = np.random.default_rng(0)
    count = 20
    items = k + 150
    user_vectors = rng.integers(-2, 3, (count, dim)).astype(float)
    item_vectors = rng.integers(-2, 3, (items, dim)).astype(float)
    weights = rng.integers(-1, 4, (items, items)) * (rng.random((items, items)) < 0.1)
    bias = rng.integers(9, size=items)
    seen = rng.random((count, items)) < 0.1
    scores = np.where(seen, -np.inf, user_vectors @ item_vectors.T + seen @ weights + bias)

    put = partial(torch.tensor, dtype=torch.float32, device=device)
    terms = DotProduct.of(put(item_vectors)), ItemItem(csr_array(weights, dtype=np.float32)), Bias(bias)
    users = Users.of(put(user_vectors), Pairs(csr_array(seen)))
    lists = _empty_lists(users, k)
    _offer_fused(lists, users, np.arange(items), [(1.0, term) for term in terms])
    found = _in_order(lists.items, lists.scores)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return (
        found.items.tolist() == best.tolist() and found.scores.tolist() == np.take_along_axis(scores, best, 1).tolist()
    )


def _offer_fused(lists: Lists, users: Users, ids: np.ndarray, terms: WeightedSum) -> None:
    device = users.vectors.device
    vectors = users.vectors.new_empty(len(ids), 0)
    queries = users.vectors[:, :0]
    scale = 0.0
    bias = torch.zeros(len(ids))
    sources = []
    links = []
    for weight, term in terms:
        if isinstance(term, DotProduct) and scale:  # two products are one, of the vectors end to end
            vectors = torch.cat([vectors, term.vectors_of(ids)], 1)
            queries = torch.cat([queries, term.queries(users) * (weight / scale)], 1)
        elif isinstance(term, DotProduct):
            vectors = term.vectors_of(ids)
            queries = term.queries(users)
            scale = weight
        elif isinstance(term, ItemItem):
            sources.append(term.weigh(users.history) * np.float32(weight))
            links.append(term.toward(ids))
        elif isinstance(term, Bias):
            bias += weight * torch.from_numpy(term.scores[ids]).float()
    block = ItemBlock(torch.tensor(ids, dtype=torch.int32, device=device), vectors, scale, links, bias.to(device))
    rows = UserBlock(queries, sources, users.hidden)
    kernels_for(device).merge_best(rows, block, lists.items, lists.scores)


def _in_order(items: torch.Tensor, scores: torch.Tensor) -> Lists:
    items, by_id = items.sort(1)
    scores, order = scores.gather(1, by_id).sort(dim=1, descending=True, stable=True)
    return Lists(items.gather(1, order).masked_fill_(scores == -torch.inf, -1), scores)


def top_k(terms: WeightedSum, users: Users, k: int, items: np.ndarray | None = None) -> Lists:
    """Returns each user's best ones of `items`, which ascend and are all by default, but none that is hidden."""
    items = np.arange(users.hidden.shape[1]) if items is None else items
    is_alone = len(users) == 1 and all(scorer.scores_whole_rows for _, scorer in terms)
    if is_alone and len(items) > _SHORT_ALLOW_LIST * users.hidden.shape[1]:
        return _top_k_of_one(terms, users, k, items)
    lists = _empty_lists(users, min(k, len(items)))
    if len(terms) == 1 and terms[0][0] > 0:
        items = terms[0][1].shortlist(items, k + int(np.diff(users.hidden.indptr).max(initial=0)))
    fused = _fuses(terms, users, len(items), lists.items.shape[1])
    step = min([ITEM_BLOCK, *(scorer.largest_block() for _, scorer in terms)])
    for start in range(0, len(items), step):
        block = items[start : start + step]
        (_offer_fused if fused else _offer)(lists, users, block, terms)
    for rows in row_blocks(lists.items) if fused else ():
        ordered = _in_order(lists.items[rows], lists.scores[rows])
        lists.items[rows] = ordered.items
        lists.scores[rows] = ordered.scores
    return lists


def top_k_warm_and_cold(warm: WeightedSum, cold: WeightedSum, users: Users, k: int, items: np.ndarray | None) -> Lists:
    """Returns the `top_k` by one sum for the users of whom something is known, and by another for the others."""
    if len(users) == 1 and users.cold[0] and all(scorer.scores_whole_rows for _, scorer in warm):
        return top_k(cold, users, k, items)
    lists = top_k(warm, users, k, items)
    if users.cold.any():
        instead = top_k(cold, users[users.cold], k, items)
        rows = torch.from_numpy(users.cold).to(lists.items.device)
        lists.items[rows] = instead.items
        lists.scores[rows] = instead.scores
    return lists


def scores_of_one(terms: WeightedSum, user: Users) -> np.ndarray:
    """Returns the weighted sum of one user's scores of all items, with minus infinity for the hidden ones."""
    scores = np.zeros(user.hidden.shape[1], np.float32)
    for weight, term in terms:
        scores += term.of_one(user) if weight == 1 else np.float32(weight) * term.of_one(user)
    scores[user.hidden.indices] = -np.inf
    return scores


def _top_k_of_one(terms: WeightedSum, user: Users, k: int, items: np.ndarray) -> Lists:
    """It sums whole rows, which spares one user the bookkeeping of blocks."""
    scores = scores_of_one(terms, user)
    best = best_of(scores, k) if len(items) == len(scores) else items[best_of(scores[items], k)]
    listed = np.full((1, min(k, len(items))), -1, np.int32)
    values = np.full(listed.shape, -np.inf, np.float32)
    listed[0, : len(best)] = best
    values[0, : len(best)] = scores[best]
    return Lists(tensor(listed, user.vectors), tensor(values, user.vectors))


def scores_of_each(terms: WeightedSum, users: Users) -> Iterator[np.ndarray]:
    """Yields what `scores_of_one` would for each user, from a matrix of some users at a time."""
    if len(users) == 1:
        yield scores_of_one(terms, users)
        return
    items = np.arange(users.hidden.shape[1])
    ready = [(weight, scorer.against(items)) for weight, scorer in terms]
    step = SCORES_AT_A_TIME[users.vectors.device.type] // len(items) or 1
    for start in range(0, len(users), step):
        some = users[start : start + step]
        scores = summed(ready, some, len(items)).cpu().numpy()
        scores[some.hidden.nonzero()] = -np.inf
        yield from scores


def best_of(scores: np.ndarray, k: int) -> np.ndarray:
    """Returns the places of the k highest scores above minus infinity, best first and of equal ones the first."""
    floor = np.finfo(np.float32).min
    if len(sample := scores[::_SAMPLED_ONE_IN]) > k:  # k of all scores reach the k-th best of a sample
        floor = max(floor, np.partition(sample, -k)[-k])
    near = np.flatnonzero(scores >= floor)
    if len(near) > _SORTED_FOR_A_PLACE * k:
        near = near[scores[near] >= np.partition(scores[near], -k)[-k]]
    return near[np.argsort(-scores[near], kind="stable")[:k]]
