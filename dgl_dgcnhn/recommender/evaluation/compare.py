"""How models stand against their rivals on one holdout, with intervals over users, in numbers and in words."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.pairs import COUNTS
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.records.runs import Baseline, Comparison, Intervals, NewOnly, Tested
from dgl_dgcnhn.trainer.run_folder import Scores
from dgl_dgcnhn.trainer.validation.holdout import Holdout, Outcome
from dgl_dgcnhn.trainer.validation.scorers import Bias
from dgl_dgcnhn.trainer.validation.topk import top_k

Value = TypeVar("Value")


_RESAMPLES = 2000
_SOME_REPEATS = 0.05  # of the events


@dataclass(frozen=True)
class Validator:
    holdout: Holdout
    names: Sequence[str]  # of the metrics that it averages
    k: int
    items: np.ndarray | None = None  # that lists may hold; by default all

    @staticmethod
    def of(holdout: Holdout, names: Sequence[str], most_users: int, items: np.ndarray | None = None) -> "Validator":
        """Returns one on a sample of the users that were trained on. The metrics share their k."""
        k = int(names[0].partition("@")[2])
        return Validator(replace(holdout.trained().sampled(most_users), ks=(k,)), names, k, items)

    def of_new_items(self) -> "Validator":
        """Returns it for the lists of `--new-only`."""
        return replace(self, holdout=self.holdout.of_new_items())

    def __call__(self, model: Model, vectors: torch.Tensor | None = None) -> np.ndarray:
        """Returns one number for each user."""
        return self.holdout.rank(model, vectors, self.items).values(self.names).mean(1)


def clearly_better(ours: np.ndarray, theirs: np.ndarray, standard_errors: float = 1) -> bool:
    """Returns whether the same users' results are higher by more than that many standard errors of the difference."""
    gain = ours - theirs
    return bool(gain.mean() > standard_errors * gain.std() / len(gain) ** 0.5)


def clear_best(results: Mapping[Value, np.ndarray]) -> Value:
    """Returns the first value, unless the best is clearly better."""
    first = next(iter(results))
    best = max(results, key=lambda value: results[value].mean())
    return best if clearly_better(results[best], results[first]) else first


class Rival(NamedTuple):
    name: str
    settings: Settings  # to report
    model: Model


def compared_metrics(k: int) -> list[str]:
    return [f"recall@{k}", f"ndcg@{k}"]


@dataclass(frozen=True)
class Result:
    scores: Scores
    per_user: np.ndarray  # [users, compared metrics], of the same users as its rivals'
    new_only: "Result | None" = None  # with a target: on the holdout's `of_new_items`

    @staticmethod
    def of(holdout: Holdout, outcome: Outcome, k: int) -> "Result":
        return Result(holdout.score(outcome), outcome.values(compared_metrics(k)))

    def with_new_only(self, holdout: Holdout, model: Model, k: int, vectors: torch.Tensor | None = None) -> "Result":
        """A collective. With a target, reminders alone score well, so discovery needs a figure of its own."""
        if not holdout.history.has_types or not (of_new := holdout.of_new_items()).size:
            return self
        if vectors is not None:
            vectors = vectors[torch.from_numpy(np.isin(holdout.rows, of_new.rows))]
        return replace(self, new_only=Result.of(of_new, of_new.rank(model.for_new_items, vectors), k))


def untested() -> Tested:
    return Tested(test={}, popular={}, by_degree={})


def tested(holdout: Holdout, outcome: Outcome, item_counts: np.ndarray) -> Tested:
    """Returns a model's metrics on the test split: in all, by group, and beside those of the most popular items."""
    popular = top_k([(1.0, Bias(item_counts.astype(np.float32)))], holdout.users(), holdout.ks[-1]).items
    found = Tested(
        test=holdout.score(outcome),
        popular=holdout.score(holdout.outcome(popular)),
        by_degree=holdout.by_degree(outcome),
    )
    found["ranked"] = "exactly"
    if holdout.repeats or holdout.history.has_types:
        found["by_kind"] = holdout.by_kind(outcome)
    return found


def resampled_means(values: np.ndarray) -> np.ndarray:
    """Returns [resamples, columns] means of [users, columns]. As many users always get the same bootstrap samples."""
    users = len(values)
    rng = np.random.default_rng(users)
    counts = (np.bincount(rng.integers(users, size=users), minlength=users) for _ in range(_RESAMPLES))
    return np.array([np.einsum("u,uc->c", times, values) for times in counts]) / users


def interval(samples: np.ndarray, k: int) -> Intervals:
    return dict(zip(compared_metrics(k), np.quantile(samples, [0.025, 0.975], axis=0).T.tolist(), strict=True))


def in_words(ours: Scores, theirs: Scores, gain: Intervals, rival: str) -> str:
    sentences = []
    for name, (low, high) in gain.items():
        base = theirs[name]
        difference = ours[name] - base
        size, *ends = (f"{x / base:+.1%}" if base else f"{x:+.4f}" for x in (abs(difference), low, high))
        change = f"{size[1:]} {'better' if difference > 0 else 'worse'} than" if difference else "the same as"
        doubt = ", so it may be a tie" if low <= 0 <= high and low < high else ""
        label = name.capitalize().replace("Ndcg", "NDCG")
        sentences.append(f"{label} is {change} {rival} (95% interval {ends[0]} to {ends[1]}{doubt}).")
        rival = "it"
    return " ".join(sentences)


def what_is_judged(holdout: Holdout) -> str:
    """Returns what lists must find to do well on it, and what that leaves out."""
    if holdout.history.has_types:
        what = "each user's next target event" if holdout.is_next_event else "a user's held-out target events"
        return f"This is for finding {what}, also with items that it had viewed or carted."
    what = "each user's next item" if holdout.is_next_event else "a user's held-out items"
    if holdout.repeats:
        return f"This is for finding {what}, whether new to the user or repeated."
    events = holdout.history.edge_values(COUNTS).sum(dtype=np.float64)
    repeated = 1 - holdout.history.matrix.nnz / events if events else 0
    left_out = f" Repeats, {repeated:.0%} of these users' events, are not judged: blend.repeats=true lists them too."
    return f"This is for finding {what}, among those new to the user.{left_out if repeated >= _SOME_REPEATS else ''}"


def compare(
    models: Sequence[Result], rivals: Iterable[Rival], holdout: Holdout, k: int, items: np.ndarray | None = None
) -> list[Comparison]:
    """Returns each model's verdict against the rival that does best on this very holdout, which can only favour those.

    The models come as their results, since ranks may have made their lists together. `items` are all by default.
    """
    settings = {}
    results = {}
    for rival in rivals:
        settings[rival.name] = rival.settings
        result = Result.of(holdout, holdout.rank(rival.model, items=items), k)
        results[rival.name] = result.with_new_only(holdout, rival.model, k) if models[0].new_only else result
        del rival  # before the next is fitted
    comparisons = _comparisons(models, results, settings, k)
    for comparison in comparisons if items is None else ():
        comparison["verdict"] += f" {what_is_judged(holdout)}"
    rivals_new_only = {name: each.new_only for name, each in results.items() if each.new_only}
    for model, comparison in zip(models, comparisons, strict=True):
        if (ours := model.new_only) and rivals_new_only:
            (found,) = _comparisons([ours], rivals_new_only, settings, k)
            comparison["new_only"] = NewOnly(**found, test=ours.scores)
            comparison["verdict"] += (
                f" With --new-only, for the {found['users']:,} users who chose an item that they had not met, "
                f"Recall@{k} is {ours.scores[f'recall@{k}']:.4f}. {found['verdict']}"
            )
    return comparisons


def against(ours: Result, theirs: Result, name: str, k: int) -> Comparison:
    """Returns the verdict against one other model, of that name."""
    return _comparisons([ours], {name: theirs}, {name: {}}, k)[0]


def _comparisons(
    models: Sequence[Result], results: dict[str, Result], settings: dict[str, Settings], k: int
) -> list[Comparison]:
    best = max(results, key=lambda name: results[name].per_user.mean())
    best_in_words = f"the best baseline, {best}" if len(results) > 1 else best
    everyone = [*models, *results.values()]
    samples = np.split(resampled_means(np.hstack([each.per_user for each in everyone])), len(everyone), 1)

    def comparison(ours: Result, mine: np.ndarray) -> Comparison:
        baselines = {
            name: Baseline(
                settings=settings[name], test=each.scores, interval=interval(x, k), gain=interval(mine - x, k)
            )
            for (name, each), x in zip(results.items(), samples[len(models) :], strict=True)
        }
        verdict = in_words(ours.scores, results[best].scores, baselines[best]["gain"], best_in_words)
        return Comparison(
            users=len(ours.per_user), interval=interval(mine, k), baselines=baselines, best=best, verdict=verdict
        )

    return list(map(comparison, models, samples))
