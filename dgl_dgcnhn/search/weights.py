"""Chooses a blend's weights on validation data, among a few candidates for each user."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from dgl_dgcnhn.common.limits import SCORES_AT_A_TIME
from dgl_dgcnhn.evaluation import metrics
from dgl_dgcnhn.evaluation.validator import Validator, clearly_better
from dgl_dgcnhn.search.convex import likeliest_weights
from dgl_dgcnhn.terms import TERMS
from dgl_dgcnhn.terms.scorers import Scorer, Users

_LISTS_DEEP = 4  # a user's candidates are the best this many times k by each of some blends
_ROUNDS = 2
_PASSES = 3
_FEW_USERS = 2048

Weights = Mapping[str, float]  # by the name of its `blend.*` setting

_MOVES = [move for term in TERMS for move in term.moves]
MOVED = {name for move in _MOVES for name in move.direction}  # the weights that are chosen here
_SIGNED = {name for move in _MOVES for name, part in move.direction.items() if min(part * x for x in move.sizes) < 0}


class _Candidates:
    """For each user, the items that lead by one of the `blends`, and each scorer's scores of them."""

    def __init__(
        self, scorers: Mapping[str, Scorer], blends: Sequence[Weights], validator: Validator, users: Users
    ) -> None:
        items = np.arange(users.hidden.shape[1])
        device = users.vectors.device
        ready = {name: scorer.against(items) for name, scorer in scorers.items()}
        pieces = []
        step = max(16, SCORES_AT_A_TIME[device.type] // len(items) // 2)
        deep = min(_LISTS_DEEP * validator.k, len(items))
        for start in range(0, len(users), step):
            some = users[start : start + step]
            scores = {name: some.vectors.new_zeros(len(some), len(items)) for name in ready}
            for name, add in ready.items():
                add(some, scores[name], 1.0)
            barred = some.vectors.new_zeros(len(some), len(items))
            barred[tuple(torch.from_numpy(x).long().to(device) for x in some.hidden.nonzero())] = -torch.inf
            best = [_summed(blend, scores, barred).topk(deep, sorted=False).indices for blend in blends]
            found = torch.cat(best, 1).sort(1).values
            unusable = barred.gather(1, found).isinf()
            unusable[:, 1:] |= found[:, 1:] == found[:, :-1]
            pieces.append([found.masked_fill(unusable, -1), *(x.gather(1, found) * ~unusable for x in scores.values())])
        self.items, *picked = map(torch.cat, zip(*pieces, strict=True))
        self.scores = dict(zip(scorers, picked, strict=True))
        self._validator = validator
        truth = validator.holdout.truth
        self.hit = metrics.hits(self.items, truth)
        self._relevant = torch.from_numpy(np.diff(truth.indptr)).to(device)

    def total(self, weights: Weights) -> torch.Tensor:
        return _summed(weights, self.scores, torch.zeros_like(self.items, dtype=torch.float32))

    def spread(self, total: torch.Tensor) -> float:
        usable = self.items >= 0
        means = total.sum(1, keepdim=True) / usable.sum(1, keepdim=True).clamp(min=1)
        return float(((total - means) * usable).square().mean().sqrt())

    def per_user(self, total: torch.Tensor) -> np.ndarray:
        best = total.masked_fill(self.items < 0, -torch.inf).topk(min(self._validator.k, total.shape[1])).indices
        found = metrics.accuracy(self.hit.gather(1, best), self._relevant, self._validator.k)
        return torch.stack([found[name.partition("@")[0]] for name in self._validator.names]).mean(0).cpu().numpy()


def _summed(weights: Weights, scores: Mapping[str, torch.Tensor], start: torch.Tensor) -> torch.Tensor:
    for name, weight in weights.items():
        start = start.add(scores[name], alpha=weight) if weight else start
    return start


def _climbed(candidates: _Candidates, fixed: Weights) -> dict[str, float]:
    free = candidates.scores.keys() - fixed.keys()
    moves = [(move.direction, move.sizes) for move in _MOVES if move.direction.keys() <= free]
    amounts = [0.0] * len(moves)

    def weights() -> dict[str, float]:
        moved = {
            n: sum(x * move.get(n, 0) for x, (move, _) in zip(amounts, moves, strict=True)) for n in candidates.scores
        }
        return {name: fixed.get(name, float(f"{weight:.3g}")) for name, weight in moved.items()}

    for at, (move, shares) in list(enumerate(moves)) * _ROUNDS:
        amounts[at] = 0.0
        rest = candidates.total(weights())
        term = candidates.total(move)
        if not candidates.spread(term):
            continue
        tried = [share * (candidates.spread(rest) or 1) / candidates.spread(term) for share in shares]
        results = [candidates.per_user(rest + amount * term) for amount in tried]
        # Neighbouring weights differ by little but noise, so each is judged together with them.
        best = int(np.convolve(np.pad([result.mean() for result in results], 1, "edge"), [1, 2, 1], "valid").argmax())
        if not candidates.spread(rest) or clearly_better(results[best], candidates.per_user(rest)):
            amounts[at] = tried[best]
    return weights()


def _fitted(candidates: _Candidates, fixed: Weights) -> dict[str, float] | None:
    """Returns the weights of the convex fit, unless it has no use for the fixed ones or for any."""
    free = [name for name in candidates.scores if name not in fixed]
    anchor = {name: weight for name, weight in fixed.items() if name in candidates.scores}
    scores = [candidates.total(anchor), *(candidates.scores[name] for name in free)]
    signed = [False, *(name in _SIGNED for name in free)]
    of_anchor, *found = likeliest_weights(scores, candidates.items >= 0, candidates.hit, signed)
    weights = dict(zip(free, found, strict=True))
    unit = of_anchor if any(anchor.values()) else weights.get("embeddings") or float(any(found))
    return anchor | {name: float(f"{weight / unit:.3g}") for name, weight in weights.items()} if unit else None


def _by_steps(scorers: Mapping[str, Scorer], fixed: Weights, validator: Validator, users: Users) -> dict[str, float]:
    blends: list[Weights] = [{name: 1} for name in scorers]
    for _ in range(_PASSES):
        weights = _climbed(_Candidates(scorers, blends, validator, users), {"embeddings": 1.0, **fixed})
        if min(weights.values()) >= 0 or weights in blends:
            break
        blends.append(weights)  # a weight below 0 lifts items that lead by no scorer, and these must be judged too
    return weights


def _by_likelihood(
    scorers: Mapping[str, Scorer], fixed: Weights, validator: Validator, users: Users
) -> dict[str, float] | None:
    """A first fit, on a few users, shows which items the blend lifts that lead by no scorer."""
    blends: list[Weights] = [{name: 1} for name in scorers]
    few = np.arange(len(users)) % -(-len(users) // _FEW_USERS) == 0
    on_few = replace(validator, holdout=validator.holdout.only(few))
    first = _fitted(_Candidates(scorers, blends, on_few, users[np.flatnonzero(few)]), fixed)
    return _fitted(_Candidates(scorers, [*blends, first] if first else blends, validator, users), fixed)


def choose_weights(
    scorers: Mapping[str, Scorer], fixed: Weights, validator: Validator, vectors: torch.Tensor | None, has_times: bool
) -> dict[str, float]:
    """Returns a weight for each scorer, which is chosen for those that `fixed` has none for.

    With times there are many terms, and one convex fit does best. Among the few of a log without times, steps that
    follow the metric itself do better.
    """
    given = scorers, fixed, validator, validator.holdout.users(vectors)
    return (_by_likelihood(*given) if has_times else None) or _by_steps(*given)
