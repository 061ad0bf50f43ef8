"""Builds a model's index on any number of ranks. All place the same clusters, and each fills them with its share.

It is added to a model that is already stored, so that no failure here can cost a training.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dgl_dgcnhn.common.memory import release_free_pages
from dgl_dgcnhn.data.order import last_places
from dgl_dgcnhn.data.pairs import PLACE, Pairs
from dgl_dgcnhn.errors import LostRank, UserError
from dgl_dgcnhn.recommender.limits import ITEMS_OF_A_CLUSTER, ITEMS_TO_PLACE_A_CLUSTER
from dgl_dgcnhn.recommender.model.index import DEPTH, Index, candidates, like_sessions, searched_vectors
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.records.model import INDEX_FILE, IndexInfo, write_piece
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.trainer.distributed.folder import seen_by_all
from dgl_dgcnhn.trainer.distributed.recovery import surviving_memory
from dgl_dgcnhn.trainer.distributed.rows import all_pairs, all_values
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.training.trained import TrainedEmbeddings
from dgl_dgcnhn.trainer.validation.scorers import Users
from dgl_dgcnhn.trainer.validation.topk import best_of, top_k_warm_and_cold

log = logging.getLogger(__name__)

LEAST_AGREEMENT = 0.98  # with each page of the exact lists
_PAGE = 20
MEASURED_USERS = 256
_CLICKS = (3, 10)  # of the sessions that are measured, beside those of one
_MARGIN = 0.005
_ROUNDS = 6
_MOST_PROBED = 1 / 8  # of the clusters. Past that, it would hardly be quicker than the exact way
_FOR_LATER_PAGES = 5  # times the probes of the first, at most, since every list pays for them
_ITEMS_AT_A_TIME = 2**14


def _own_vectors(model: Model, items: np.ndarray, world: World) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A collective: yields this rank's share of those items with their searched vectors, a block at a time."""
    own = slice(world.rank, None, world.size)
    for start in range(0, len(items), _ITEMS_AT_A_TIME):
        block = items[start : start + _ITEMS_AT_A_TIME]
        yield block[own].copy(), searched_vectors(model, block)[own].copy()


def _centroids(model: Model, world: World) -> np.ndarray:
    """A collective: returns the clusters' directions, by spherical k-means on a sample of the items."""
    import faiss

    count = max(1, len(model.bias) // ITEMS_OF_A_CLUSTER)
    drawn = np.random.default_rng(0).permutation(len(model.bias))[: count * ITEMS_TO_PLACE_A_CLUSTER]
    sample = np.concatenate([vectors for _, vectors in _own_vectors(model, np.sort(drawn), world)])
    centroids = F.normalize(torch.from_numpy(searched_vectors(model, np.sort(drawn[:count]))))
    for _ in range(_ROUNDS):
        nearest = faiss.knn(sample, centroids.numpy(), 1, faiss.METRIC_INNER_PRODUCT)[1][:, 0]
        sums = torch.zeros_like(centroids).index_add_(0, torch.from_numpy(nearest), torch.from_numpy(sample))
        is_empty = ~world.sum(sums).any(1, keepdim=True)
        centroids = torch.where(is_empty, centroids, F.normalize(sums))
    return centroids.numpy()


def _filled_clusters(model: Model, world: World) -> Any:
    """A collective: returns faiss's inverted lists of this rank's items, with a byte for each number."""
    import faiss

    centroids = _centroids(model, world)
    clusters: Any = faiss.index_factory(centroids.shape[1], f"IVF{len(centroids)},SQ8", faiss.METRIC_INNER_PRODUCT)
    clusters.by_residual = False
    clusters.quantizer.add(centroids)
    items = np.arange(len(model.bias))
    extremes = [np.stack([x.min(0), x.max(0)]) for _, x in _own_vectors(model, items, world) if len(x)]
    clusters.sq.train(world.concatenate(np.concatenate([centroids[:0], *extremes])))  # each column's range
    clusters.is_trained = True
    for ids, vectors in _own_vectors(model, items, world):
        clusters.add_with_ids(vectors, ids)
    return clusters


def sessions_like(history: Pairs, degree: np.ndarray) -> Pairs:
    """Returns as many sessions as users, for each kind in turn: one click on any item, and some of a user's items."""
    rng = np.random.default_rng(0)
    count = len(history.sizes)
    shuffled = history.matrix.indices[np.lexsort((rng.random(history.matrix.nnz), history.users))]
    place = np.arange(len(shuffled)) - history.matrix.indptr[history.users]
    rows = [np.arange(count)]
    items = [rng.choice(np.flatnonzero(degree), count)]
    for kind, clicks in enumerate(_CLICKS, 1):
        rows.append(kind * count + history.users[place < clicks])
        items.append(shuffled[place < clicks])
    edge_data = {PLACE: last_places(sum(map(len, rows)))}
    return Pairs.of_events(np.concatenate(rows), np.concatenate(items), edge_data, (count * len(rows), len(degree)))


class _Reach(NamedTuple):
    probes: int = 0
    depth: int = 0
    agreement: float = 0.0  # of the first page


def _all_candidates(piece: Index, model: Model, users: Users, probes: int, world: World) -> Iterator[np.ndarray]:
    """A collective: yields each user's candidates from the whole index, of which this rank has one `piece`."""
    each = [users[row : row + 1] for row in range(len(users))]
    of_ranks = world.gather([piece.search(model, user, probes) for user in each])
    for user, results in zip(each, zip(*of_ranks, strict=True), strict=True):
        scores, items = map(np.concatenate, zip(*results, strict=True))
        yield candidates(model, user, items[best_of(scores, len(items) // world.size)])[0]


def _agreement_by_page(exact: np.ndarray, found: Iterable[np.ndarray]) -> np.ndarray:
    """Candidates are scored exactly, so the index's list is the exact one without the items that are no candidates."""
    is_found = np.array([np.isin(*pair) for pair in zip(exact, found, strict=True)])
    pages = np.broadcast_to(np.arange(exact.shape[1]) // _PAGE, exact.shape)
    stays = is_found & ((is_found.cumsum(1) - 1) // _PAGE == pages)
    listed, agreed = (np.bincount(pages[mask], minlength=DEPTH // _PAGE) for mask in (exact >= 0, stays))
    return np.where(listed > 0, agreed / listed.clip(min=1), 1)


def _reach(piece: Index, model: Model, kinds: list[Users], world: World) -> _Reach:
    """Returns the most places in which every kind of user gets its exact list, and the fewest probes for that."""
    best = _Reach()
    lists = [
        (users, top_k_warm_and_cold(model.personal, model.for_the_cold, users, DEPTH, None).items.cpu().numpy())
        for users in kinds
        if len(users)
    ]
    probes = 4
    most = max(_MOST_PROBED * piece.clusters.nlist, 8)
    while lists and best.depth < DEPTH and probes <= most:
        by_page = np.min(
            [_agreement_by_page(x, _all_candidates(piece, model, users, probes, world)) for users, x in lists], 0
        )
        depth = _PAGE * int(np.cumprod(by_page >= LEAST_AGREEMENT + _MARGIN).sum())
        if depth > best.depth:
            best = _Reach(probes, depth, float(by_page[0]))
            most = min(most, _FOR_LATER_PAGES * probes)
        probes += probes // 2
    return best


@dataclass(frozen=True)
class IndexBuilder:
    """Its methods are collectives."""

    model: Model
    kinds: list[Users]  # on whose lists the index is measured; the same on every rank
    world: World

    @cached_property
    def piece(self) -> Index | None:
        """This rank's, or None if it would take too many probes to find the exact lists."""
        clusters = _filled_clusters(self.model, self.world)
        unmeasured = Index(clusters, IndexInfo(0, 0.0))
        usual, sessions = (
            _reach(unmeasured, self.model, [x[like_sessions(x) == are_sessions] for x in self.kinds], self.world)
            for are_sessions in (False, True)
        )
        if not (usual.depth or sessions.depth):
            log.info(f"An index would not give {LEAST_AGREEMENT:.0%} of the exact lists, so the model has none.")
            return None
        for whose, reach in (("a user's", usual), ("a session's", sessions)):
            if reach.depth:
                log.info(f"The index gives {whose} first {reach.depth} items from {reach.probes} of its clusters.")
        agreement = min(each.agreement for each in (usual, sessions) if each.depth)
        return Index(clusters, IndexInfo(usual.probes, agreement, usual.depth, sessions.probes, sessions.depth))

    def whole(self) -> Index | None:
        """Returns all ranks' pieces as one index."""
        if self.piece is None or self.world.size == 1:
            return self.piece
        own = self.piece.as_bytes()
        ends = np.cumsum(self.world.gather(len(own)))
        return Index.of_pieces(np.split(self.world.concatenate(own), ends[:-1]), self.piece.info)


def index_builder(model: Model, embeddings: TrainedEmbeddings) -> IndexBuilder | None:
    """A collective: returns what builds the index of a large catalogue."""
    piece = embeddings.piece
    world = embeddings.world
    if not 0 < model.config.eval.index_items <= piece.nodes["item"].total:
        return None
    if not find_spec("faiss"):
        log.warning("Warning: the model has no index, so its lists are exact and slower. Install faiss-cpu for one.")
        return None
    nodes = piece.nodes["user"]
    trained = np.flatnonzero(all_values(nodes.owned_ids, nodes.owned_degree, world))
    chosen = np.sort(np.random.default_rng(0).permutation(trained)[:MEASURED_USERS])
    rows = np.flatnonzero(np.isin(nodes.owned_ids, chosen))
    history = all_pairs(nodes.owned_ids[rows], piece.history_before("test")[rows], world)
    repeats = model.config.blend.repeats
    stored = Users.of(embeddings.gathered_user_vectors(chosen), history, repeats)
    sessions = sessions_like(history, model.items.degree)
    new = Users.of(model.vectors_of(np.full(len(sessions.sizes), -1), sessions), sessions, repeats)
    new = replace(new, is_new=np.ones(len(new), bool))
    kinds = [new[start : start + len(stored)] for start in range(0, len(new), len(stored))]
    return IndexBuilder(model, [stored, *kinds], world)


def as_judged(model: Model, embeddings: TrainedEmbeddings, builder: IndexBuilder | None) -> Model:
    """A collective: returns the model with its index under `eval.by_index`. Each rank then holds all items' vectors."""
    by_index = model.config.eval.by_index and embeddings.world.device.type == "cpu"
    index = builder.whole() if builder and by_index else None
    return model.ranking_through(embeddings.with_all_items(), index) if index else model


def _store(builder: IndexBuilder, folder: Location, model: str) -> None:
    world = builder.world
    if (piece := builder.piece) is None:
        return
    with world.together():
        digest = write_piece(folder, world.rank, piece.as_bytes())
    info = replace(piece.info, model=model, contents=dict(world.gather(digest)))
    world.from_leader(lambda: files.write_record(folder / INDEX_FILE, info))
    seen_by_all(folder / INDEX_FILE, world)


def add_index(builder: IndexBuilder, folder: Location, model: str) -> None:
    """A collective. `folder` holds the model whose id is `model`."""
    log.info("The model is stored. Building its index.")
    builder.world.doing = "building the index, after the model was stored"
    try:
        surviving_memory(builder.world, lambda: _store(builder, folder, model))
    except LostRank:
        raise
    except UserError as error:
        log.warning(f"Warning: the model has no index, so its lists are exact and slower. {error}")
    release_free_pages()
