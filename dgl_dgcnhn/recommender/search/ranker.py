"""The stages of a `fit` that learn the ranker, and keep it only if it beats the blend's sum on other users."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from dgl_dgcnhn.common.hashing import Stream, groups_of
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.recommender.evaluation.compare import Result, against, clearly_better, compared_metrics
from dgl_dgcnhn.recommender.limits import RERANKED_AT_A_TIME
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.model.ranker import RankerInputs, as_table, head_start, in_the_trees_order
from dgl_dgcnhn.recommender.records.runs import RankerVerdict
from dgl_dgcnhn.recommender.records.search import StageResult
from dgl_dgcnhn.recommender.search.fit_search import FitSearch
from dgl_dgcnhn.recommender.search.forecast import FEWEST_USERS, RANKER_SHARE
from dgl_dgcnhn.recommender.search.stages import whole
from dgl_dgcnhn.recommender.settings import Config, sealed
from dgl_dgcnhn.trainer.validation import metrics
from dgl_dgcnhn.trainer.validation.holdout import Holdout
from dgl_dgcnhn.trainer.validation.scorers import ItemItem, Tempered, tensor

if TYPE_CHECKING:
    from lightgbm import Booster

_ROUNDS = 150
_LEAVES = 6, 15
_PARAMETERS = {
    "learning_rate": 0.1,
    "max_depth": 6,
    "min_data_in_leaf": 100,
    "lambda_l2": 50,
    "feature_fraction": 0.25,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
_SURE_PLACES = 12  # of the candidates that did not come, a later one is kept with a chance of this over its place


log = logging.getLogger(__name__)

_FOLDS = 4
_CLEAR = 2  # standard errors
_DECISIVE = 3  # after which the other folds are spared
_MOST_USERS = 2**15  # that are ranked at one cut
_MOST_CANDIDATES = 1_200_000  # that are held at one cut
_SECONDS_FOR_A_CANDIDATE = 1.5e-5  # of all the learning that follows, on one thread


@dataclass(frozen=True)
class Judged:
    """Some users' candidates, of which each user has at least one among its held-out items."""

    table: np.ndarray  # [users, candidates, inputs]
    real: np.ndarray  # [users, candidates]: whether it is no padding
    hit: np.ndarray
    relevant: np.ndarray  # how many held-out items each user has
    hopeless: int  # further users, who have none among their candidates


class Examples(NamedTuple):
    """A sample of the candidates, user by user."""

    rows: np.ndarray  # [examples, inputs]
    hit: np.ndarray
    start: np.ndarray  # the score that the trees add to, which also makes up for those that were left out
    sizes: np.ndarray  # by user

    @staticmethod
    def of(judged: Judged, names: list[str]) -> "Examples":
        chance = np.where(judged.hit, 1, (_SURE_PLACES / np.arange(1, judged.hit.shape[1] + 1)).clip(max=1))
        kept = judged.real & (np.random.default_rng(len(chance)).random(chance.shape) < chance)
        start = head_start(judged.table, names) - np.log(chance)
        return Examples(judged.table[kept], judged.hit[kept].astype(np.float32), start[kept], kept.sum(1))

    @staticmethod
    def joined(parts: Sequence["Examples"]) -> "Examples":
        return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def learn_trees(examples: Examples, names: list[str]) -> "Booster":
    import lightgbm

    sizes = examples.sizes
    starts = sizes.cumsum() - sizes
    hits = np.add.reduceat(examples.hit, starts).repeat(sizes)

    def derivatives(scores: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        powers = np.exp(scores)
        shares = powers / np.add.reduceat(powers, starts).repeat(sizes)
        return hits * shares - examples.hit, hits * shares * (1 - shares)

    leaves = int(np.clip(round(len(sizes) ** 0.5 / 8), *_LEAVES))  # few users bear only small trees
    parameters = _PARAMETERS | {"num_leaves": leaves, "objective": derivatives, "num_threads": torch.get_num_threads()}
    data = lightgbm.Dataset(examples.rows, examples.hit, init_score=examples.start, feature_name=names)
    return lightgbm.train(parameters, data, _ROUNDS)


def as_text(trees: "Booster") -> str:
    """Returns LightGBM's text up to the end of the trees. The rest tells of this machine, and is not read."""
    text, end, _ = trees.model_to_string().partition("end of trees")
    return "".join(f"{line.rstrip()}\n" for line in (text + end).splitlines())


def _judged(search: FitSearch, model: Model, holdout: Holdout) -> Iterator[tuple[Judged, list[str]]]:
    """Yields random blocks of the users, with the inputs' names, while there is time and room to learn from more."""
    # Links that only the lists of new items weigh would cost every other list a pass over them.
    read = {
        name: x for name, x in model.scorers.items() if name in model.terms or not isinstance(x, ItemItem | Tempered)
    }
    inputs = RankerInputs(model.items, model.config.blend, read, search.log.has_times)
    everyone = holdout.users(model)
    warm = np.flatnonzero(~everyone.cold)
    blocks = _FOLDS * -(-len(warm) // (_FOLDS * RERANKED_AT_A_TIME))
    block_of = groups_of(holdout.ids[warm], blocks, Stream.HELD_OUT_USERS, turn=1)
    end = time.perf_counter() + RANKER_SHARE * search.budget.seconds / 2
    held = 0
    for block in range(blocks):
        rows = warm[block_of == block]
        users = everyone[rows]
        lists = model.lists(users, search.config.ranker.candidates)
        truth = holdout.truth[rows]
        hit = metrics.hits(lists.items, truth).cpu().numpy()
        if len(some := np.flatnonzero(hit.any(1))):
            items = lists.items.cpu().numpy()[some]
            found = inputs(users[some], items, lists.scores.cpu().numpy()[some])
            table = as_table(found, list(found))
            yield Judged(table, items >= 0, hit[some], np.diff(truth.indptr)[some], len(rows) - len(some)), list(found)
            held += items.size
        learning = _SECONDS_FOR_A_CANDIDATE * held / torch.get_num_threads() ** 0.5
        if block + 1 >= _FOLDS and (held > _MOST_CANDIDATES or time.perf_counter() + learning > end):
            return


def _per_user(judged: Judged, order: np.ndarray, k: int) -> np.ndarray:
    """Returns [users, compared metrics] of the candidates in that order, with zeros for the hopeless users."""
    hit = torch.from_numpy(np.take_along_axis(judged.hit, order, 1))
    found = metrics.accuracy(hit, tensor(judged.relevant, hit), k)
    return np.pad(torch.stack(list(found.values()), 1).numpy(), ((0, judged.hopeless), (0, 0)))


def _wins(ours: np.ndarray, theirs: np.ndarray, standard_errors: float) -> bool:
    """Both are [metrics, users]. A new order shows in NDCG long before it does in recall, so one metric is enough."""
    pairs = list(zip(ours, theirs, strict=True))
    is_better = any(clearly_better(new, old, standard_errors) for new, old in pairs)
    return is_better and not any(clearly_better(old, new) for new, old in pairs)


def _cross_validated(
    search: FitSearch, blocks: list[Judged], examples: list[Examples], names: list[str]
) -> RankerVerdict:
    """Each fold of the users is ranked by trees that learned from the other folds, until the outcome is sure."""
    k = search.validator.k
    deciding = [compared_metrics(k).index(name) for name in search.metrics]
    ours = theirs = np.zeros((0, 2))
    for fold in range(_FOLDS):
        trees = learn_trees(Examples.joined([x for at, x in enumerate(examples) if at % _FOLDS != fold]), names)
        for block in blocks[fold::_FOLDS]:
            order = in_the_trees_order(trees, block.table, names, block.real)
            ours = np.vstack([ours, _per_user(block, order, k)])
            theirs = np.vstack([theirs, _per_user(block, np.sort(order, 1), k)])
        new = ours.T[deciding]
        old = theirs.T[deciding]
        if _wins(new, old, _DECISIVE) or clearly_better(old.mean(0), new.mean(0)):
            break
    results = (Result(dict(zip(compared_metrics(k), x.mean(0).tolist(), strict=True)), x) for x in (ours, theirs))
    comparison = against(next(results), next(results), "the sum of the terms", k)
    return RankerVerdict(**comparison, kept=_wins(new, old, _CLEAR))


def _with_trees(config: Config, examples: Examples, names: list[str]) -> Settings:
    return whole(config.changed({"ranker.trees": sealed(as_text(learn_trees(examples, names)))}))


def try_the_ranker(search: FitSearch) -> StageResult:
    """Adds trees that have learned from the validation data, if they win."""
    config = search.config
    if not search.learns_a_ranker:
        return StageResult(ranker=whole(config))
    if not search.has_time_for(search.forecast.ranker() / 2):
        search.note("There is no time to learn a ranker. Raise --minutes to have one.")
        return StageResult(ranker=whole(config))
    holdout = search.validation.trained().sampled(_MOST_USERS)
    judged = list(_judged(search, search.model(config, search.winners_embeddings), holdout))
    blocks = [block for block, _ in judged]
    if len(blocks) < _FOLDS or sum(len(block.hit) for block in blocks) < _FOLDS * FEWEST_USERS:
        log.info("There is no ranker, since too few users have a validation item among their candidates.")
        return StageResult(ranker=whole(config))
    names = judged[0][1]
    of_blocks = [Examples.of(block, names) for block in blocks]
    verdict = _cross_validated(search, blocks, of_blocks, names)
    log.info(f"The ranker is {'kept' if verdict['kept'] else 'left out'}.")
    if not verdict["kept"]:
        return StageResult(ranker=whole(config), ranker_verdict=verdict)
    examples = Examples.joined(of_blocks)
    search.folder.write_examples("valid", examples._asdict())
    return StageResult(ranker=_with_trees(config, examples, names), ranker_verdict=verdict)


def keep_the_tests_examples(search: FitSearch, model: Model) -> None:
    """`model` is the one that the test scored, without its ranker."""
    if parts := [Examples.of(*each) for each in _judged(search, model, search.test)]:
        search.folder.write_examples("test", Examples.joined(parts)._asdict())


def learn_from_both_cuts(search: FitSearch) -> StageResult:
    """Learns the stored model's trees. Like that model, they learn from the test data too."""
    config = search.config
    cuts = [Examples(**arrays) for split in ("valid", "test") if (arrays := search.folder.examples(split))]
    if len(cuts) < 2:
        return StageResult(final_ranker=whole(config))
    return StageResult(final_ranker=_with_trees(config, Examples.joined(cuts), config.ranker.inputs))
