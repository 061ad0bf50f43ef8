import numpy as np
import pytest
import reference
import torch
from scipy.optimize import nnls
from scipy.sparse import csr_array
from support import awkward_matrix

from dgl_dgcnhn import UserError
from dgl_dgcnhn.data.demo import planted_pairs
from dgl_dgcnhn.data.pairs import Pairs
from dgl_dgcnhn.recommender.search.presets import baselines
from dgl_dgcnhn.recommender.terms import ease, neighbour_weights, neighbours, trend
from dgl_dgcnhn.recommender.terms.blend import Blend
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.validation import topk
from dgl_dgcnhn.trainer.validation.scorers import Users

TRAIN = awkward_matrix()
ITEMS = TRAIN.shape[1]
ALONE = World(torch.device("cpu"))


def weights_of(train, **settings):
    """source x target"""
    log = TrainingLog(Pairs(csr_array(train)), ALONE)
    (term,) = (term for term in Blend.of(settings | {"neighbours": 1}).terms if type(term) is neighbours.Neighbours)
    return term.fit(log, None)["neighbours"].toarray()


def least_squares(inputs, target):
    return torch.linalg.lstsq(torch.from_numpy(inputs), torch.from_numpy(target)[:, None]).solution.T.numpy()


def nearest(similarity, target, count):
    order = np.argsort(-similarity[:, target].round(6), kind="stable")
    return [item for item in order if item != target and similarity[item, target] > 0][:count]


@pytest.mark.parametrize("method", ["regression", "signed"])
@pytest.mark.parametrize(("count", "smallest_hub"), [(8, 64), (999, 999), (999, 7), (8, 1)])
def test_the_regression_equals_a_dense_solvers(method, count, smallest_hub, monkeypatch):
    monkeypatch.setattr(neighbour_weights, "_SMALLEST_HUB", smallest_hub)
    rows = TRAIN * np.maximum(TRAIN.sum(1, keepdims=True), 1) ** -0.25
    degree = np.maximum(TRAIN.sum(0), 1)
    similarity, found = (
        rows.T @ rows / np.sqrt(np.outer(degree, degree)),
        weights_of(TRAIN, method=method, count=count, ridge=2),
    )
    solve = nnls if method == "regression" else least_squares
    expected = np.zeros((ITEMS, ITEMS))
    for target in range(ITEMS - 1):
        near = nearest(similarity, target, count)
        penalty = 2**0.5 * np.eye(len(near))
        expected[near, target] = solve(np.vstack([rows[:, near], penalty]), np.pad(rows[:, target], (0, len(near))))[0]
    assert reference.relative_error(found, expected) < 2e-3


def test_cosine_weights_and_their_scaling_by_degree():
    degree = np.maximum(TRAIN.sum(0), 1)
    similarity = TRAIN.T.astype(float) @ TRAIN / (np.sqrt(np.outer(degree, degree)) + 3)
    expected = np.zeros((ITEMS, ITEMS))
    for target in range(ITEMS):
        near = nearest(similarity, target, 5)
        expected[near, target] = similarity[near, target]
    relative = degree / np.exp(np.log(degree)[TRAIN.nonzero()[1]].mean())
    found = weights_of(TRAIN, method="cosine", count=5, ridge=3, source_power=-0.5, target_power=0.25)
    assert found == pytest.approx(expected * np.outer(relative**-0.5, relative**0.25), rel=1e-5)


@pytest.mark.parametrize("train", [TRAIN, TRAIN.T], ids=["inverting users", "inverting items"])
def test_stored_ease_keeps_the_largest_weights(train):
    expected = reference.ease(train, 10)
    assert weights_of(train, method="ease", ridge=10, count=999) == pytest.approx(expected, abs=1e-5)
    largest = np.sort(np.abs(weights_of(train, method="ease", ridge=10, count=7)), 0)
    assert largest[-7:] == pytest.approx(np.sort(np.abs(expected), 0)[-7:], abs=1e-5) and not largest[:-7].any()


def test_ease_past_its_limit_is_refused(monkeypatch):
    monkeypatch.setattr(ease, "MAX_SIDE", 89)
    with pytest.raises(UserError, match="at most 89 users or items"):
        weights_of(TRAIN, method="ease")


def test_no_bit_depends_on_threads_or_on_which_targets_are_solved_together(monkeypatch):
    pairs = planted_pairs(1500, 1200, 12_000, 8)
    train, some = csr_array((np.ones(len(pairs[0]), bool), pairs)), np.random.default_rng(0).permutation(1200)[:700]
    solver = neighbour_weights.Solver(train, "regression", 20, 16.0)
    whole = solver.toward(np.arange(1200))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(neighbour_weights, "_TARGETS_AT_A_TIME", 50)
    assert whole.nnz > 1200 and not (solver.toward(some) != whole[some]).nnz


def test_past_the_most_links_the_items_with_the_fewest_users_get_fewer_neighbours(monkeypatch):
    assert neighbour_weights.counts_within(21, 8, np.array([0, 1, 2, 3, 50])).tolist() == [0, 2, 4, 6, 8]
    unlimited = weights_of(TRAIN, method="cosine", count=30)
    monkeypatch.setattr(neighbour_weights, "most_links", lambda pairs: 2 * pairs)
    limited = weights_of(TRAIN, method="cosine", count=30)
    assert (limited > 0).sum(0).tolist() == np.minimum(2 * TRAIN.sum(0), 30).tolist()
    assert (limited == unlimited)[limited > 0].all() and (limited.max(0) == unlimited.max(0)).all()


def test_a_long_history_is_sampled(monkeypatch):
    monkeypatch.setattr(neighbour_weights, "LONGEST_HISTORY", 10)
    train = np.zeros((2, 60), bool)
    train[0, :50], train[1, 50:] = True, True
    linked = weights_of(train, method="cosine") > 0
    assert linked[:50].sum() == linked[50:].sum() == 10 * 9 and linked[10:50].any()


def test_a_recent_count_halves_with_each_half_life():
    pairs = Pairs.of_rows(np.array([0, 1, 3]), np.array([0, 0, 2]), 4, {"ages": np.array([0, 0.5, 0.25])})
    assert trend.Trend(trend.Trend.Settings(**{"half_life": 0.25})).fit(TrainingLog(pairs, ALONE), None)[
        "recent"
    ].tolist() == [
        1.25,
        0,
        0.5,
        0,
    ]


@pytest.mark.parametrize("fused", [False, True])
def test_item_knn_as_a_baseline_gives_its_whole_weights_lists_block_by_block(monkeypatch, fused):
    seen = Pairs(csr_array(np.random.default_rng(0).random((80, 90)) < 0.1))
    users = Users.of(torch.empty(80, 0), seen)
    settings = baselines.BASELINES[baselines.KNN].start | {"count": 12, "target_power": 0.25}
    scores = seen.matrix.toarray() @ weights_of(seen.matrix, **settings).astype(float)
    monkeypatch.setattr(neighbours, "WEIGHTS_AT_A_TIME", 12 * 25)
    monkeypatch.setitem(topk.SCORES_AT_A_TIME, "cpu", 50 if fused else 10**6)
    solved, toward = [], neighbour_weights.Solver.toward
    monkeypatch.setattr(
        neighbour_weights.Solver, "toward", lambda self, ids: solved.append(len(ids)) or toward(self, ids)
    )
    lists = baselines.baseline(TrainingLog(seen, ALONE), settings).lists(users, 9)
    scores[seen.matrix.toarray()] = -np.inf
    assert lists.scores.numpy() == pytest.approx(-np.sort(-scores)[:, :9], abs=1e-6) and solved == [25, 25, 25, 15]
    assert lists.scores.numpy() == pytest.approx(np.take_along_axis(scores, lists.items.numpy(), 1), abs=1e-6)
