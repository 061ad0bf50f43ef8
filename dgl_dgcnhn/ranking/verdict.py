"""How a model stands against the baselines, with intervals over users, in numbers and in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dgl_dgcnhn.config import Settings
from dgl_dgcnhn.store.runs import Baseline, Comparison, Intervals, Scores

_RESAMPLES = 2000


@dataclass(frozen=True)
class Result:
    scores: Scores
    per_user: np.ndarray  # [users, compared metrics], of the same users as its rivals'


def compared_metrics(k: int) -> list[str]:
    return [f"recall@{k}", f"ndcg@{k}"]


def resampled_means(values: np.ndarray) -> np.ndarray:
    """[resamples, columns] means of [users, columns], over bootstrap samples that are the same for as many users."""
    users, rng = len(values), np.random.default_rng(len(values))
    counts = (np.bincount(rng.integers(users, size=users), minlength=users) for _ in range(_RESAMPLES))
    return np.array([np.einsum("u,uc->c", times, values) for times in counts]) / users


def interval(samples: np.ndarray, names: Sequence[str]) -> Intervals:
    return dict(zip(names, np.quantile(samples, [0.025, 0.975], axis=0).T.tolist(), strict=True))


def sampled(results: Sequence[Result]) -> list[np.ndarray]:
    """Paired: each resample holds the same users for all of `results`."""
    return np.split(resampled_means(np.hstack([result.per_user for result in results])), len(results), 1)


def in_words(ours: Scores, theirs: Scores, gain: Intervals, rival: str) -> str:
    sentences = []
    for name, (low, high) in gain.items():
        base, difference = theirs[name], ours[name] - theirs[name]
        size, *ends = (f"{x / base:+.1%}" if base else f"{x:+.4f}" for x in (abs(difference), low, high))
        change = f"{size[1:]} {'better' if difference > 0 else 'worse'} than" if difference else "the same as"
        doubt = ", so it may be a tie" * (low <= 0 <= high and low < high)
        label = name.capitalize().replace("Ndcg", "NDCG")
        sentences.append(f"{label} is {change} {rival} (95% interval {ends[0]} to {ends[1]}{doubt}).")
        rival = "it"
    return " ".join(sentences)


def best_of(results: Mapping[str, Result]) -> str:
    """By the compared metrics on the very data of the verdict, which can only favour the baselines."""
    return max(results, key=lambda name: results[name].per_user.mean())


def compare(ours: Result, rivals: Mapping[str, Result], settings: Mapping[str, Settings], k: int) -> Comparison:
    names, (mine, *theirs), best = compared_metrics(k), sampled([ours, *rivals.values()]), best_of(rivals)
    baselines = {
        name: Baseline(
            settings=settings[name], test=rival.scores, interval=interval(x, names), gain=interval(mine - x, names)
        )
        for (name, rival), x in zip(rivals.items(), theirs, strict=True)
    }
    rival = f"the best baseline, {best}" if len(rivals) > 1 else best
    words = in_words(ours.scores, rivals[best].scores, baselines[best]["gain"], rival)
    return Comparison(
        users=len(ours.per_user), interval=interval(mine, names), baselines=baselines, best=best, verdict=words
    )
