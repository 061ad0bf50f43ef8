"""Chooses a blend's weights on validation data, among a few candidates for each user."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from dgl_dgcnhn.recommender.evaluation.compare import Validator, clearly_better
from dgl_dgcnhn.recommender.limits import RERANKED_AT_A_TIME
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.terms.blend import JOINT_MOVES, TERMS
from dgl_dgcnhn.trainer.validation import metrics
from dgl_dgcnhn.trainer.validation.scorers import Scorer, Users, tensor
from dgl_dgcnhn.trainer.validation.topk import top_k

_LISTS_DEEP = 4  # a user's candidates are the best this many times k by each of some blends
_ROUNDS = 2
_PASSES = 3

Weights = Mapping[str, float]  # by the name of its `blend.*` setting

# Of the weights that are chosen here.
_SPREADS = {name: term.spreads for term in TERMS if term.spreads for name in (term.weights[0], *term.with_a_target)}
_ANCHOR = TERMS[0].weights[0]  # to which the others are relative


def _scores_of(scorer: Scorer, users: Users, items: torch.Tensor) -> torch.Tensor:
    """Returns each user's scores of its row of items, with 0 where that has -1."""
    rows = items.clamp(min=0).cpu().numpy()
    blocks = (slice(start, start + RERANKED_AT_A_TIME) for start in range(0, len(users), RERANKED_AT_A_TIME))
    scores = np.concatenate([scorer.at(users[some], rows[some]) for some in blocks], dtype=np.float32)
    return tensor(scores, items) * (items >= 0)


class _Candidates:
    """For each user, the items that lead by one of the `blends`, and each scorer's scores of them."""

    def __init__(
        self, scorers: Mapping[str, Scorer], blends: Sequence[Weights], validator: Validator, users: Users
    ) -> None:
        sums = ([(weight, scorers[name]) for name, weight in blend.items() if weight] for blend in blends)
        best = [top_k(terms, users, _LISTS_DEEP * validator.k, validator.items).items for terms in sums]
        found = torch.cat(best, 1).long().sort(1).values
        found[:, 1:].masked_fill_(found[:, 1:] == found[:, :-1], -1)
        # Each weight that is tried ranks all columns, so those that only hold duplicates go.
        found = found.sort(1).values[:, -max(int((found >= 0).sum(1).max()), validator.k) :]
        truth = validator.holdout.truth
        hit = metrics.hits(found, truth)
        # No weights can help the other users. One stays, so that nothing is empty.
        hopeful = hit.any(1).index_fill_(0, hit.new_zeros(1, dtype=torch.long), True)
        self.items = found[hopeful]
        users = users[np.flatnonzero(hopeful.cpu().numpy())]
        self.scores = {name: _scores_of(scorer, users, self.items) for name, scorer in scorers.items()}
        self._hit = hit[hopeful]
        self._relevant = tensor(np.diff(truth.indptr), hit)[hopeful]
        self._validator = validator

    def total(self, weights: Weights) -> torch.Tensor:
        return _summed(weights, self.scores, torch.zeros_like(self.items, dtype=torch.float32))

    def spread(self, total: torch.Tensor) -> float:
        usable = self.items >= 0
        means = total.sum(1, keepdim=True) / usable.sum(1, keepdim=True).clamp(min=1)
        return float(((total - means) * usable).square().mean().sqrt())

    def per_user(self, total: torch.Tensor) -> np.ndarray:
        best = total.masked_fill(self.items < 0, -torch.inf).topk(min(self._validator.k, total.shape[1])).indices
        found = metrics.accuracy(self._hit.gather(1, best), self._relevant, self._validator.k)
        return torch.stack([found[name.partition("@")[0]] for name in self._validator.names]).mean(0).cpu().numpy()


def _summed(weights: Weights, scores: Mapping[str, torch.Tensor], start: torch.Tensor) -> torch.Tensor:
    for name, weight in weights.items():
        start = start.add(scores[name], alpha=weight) if weight else start
    return start


def _climbed(candidates: _Candidates, fixed: Weights) -> dict[str, float]:
    """Returns the weights after each move in turn has taken the size that is best for the metric itself."""
    free = candidates.scores.keys() - fixed.keys()
    directions = [
        (move, spreads) for name, spreads in _SPREADS.items() for move in (JOINT_MOVES.get(name), {name: 1.0})
    ]
    moves = [(move, spreads) for move, spreads in directions if move and move.keys() <= free]
    amounts = [0.0] * len(moves)

    def weights() -> dict[str, float]:
        moved = {name: sum(x * move.get(name, 0) for x, (move, _) in zip(amounts, moves, strict=True)) for name in free}
        return {name: fixed[name] if name in fixed else float(f"{moved[name]:.3g}") for name in candidates.scores}

    for at, (move, shares) in list(enumerate(moves)) * _ROUNDS:
        amounts[at] = 0.0
        rest = candidates.total(weights())
        term = candidates.total(move)
        of_the_rest = candidates.spread(rest)
        if not (of_the_term := candidates.spread(term)):
            continue
        tried = [share * (of_the_rest or 1) / of_the_term for share in shares]
        results = [candidates.per_user(rest.add(term, alpha=amount)) for amount in tried]
        # Neighbouring weights differ by little but noise, so each is judged together with them.
        best = int(np.convolve(np.pad([result.mean() for result in results], 1, "edge"), [1, 2, 1], "valid").argmax())
        if not of_the_rest or clearly_better(results[best], candidates.per_user(rest)):
            amounts[at] = tried[best]
    return weights()


def best_weights(scorers: Mapping[str, Scorer], fixed: Weights, validator: Validator, users: Users) -> dict[str, float]:
    """Returns a weight for each scorer, which is chosen for those that `fixed` has none for."""
    blends: list[Weights] = [{name: 1} for name in scorers]
    for _ in range(_PASSES):
        weights = _climbed(_Candidates(scorers, blends, validator, users), {_ANCHOR: 1.0, **fixed})
        if min(weights.values()) >= 0 or weights in blends:
            break
        blends.append(weights)  # a weight below 0 lifts items that lead by no scorer, and these must be judged too
    return weights


def choose_weights(model: Model, fixed: Weights, validator: Validator) -> dict[str, float]:
    """Returns the best weights for those of the model's terms that a trial weighs, or that are `fixed`."""
    scorers = {name: x for name, (_, x) in model.terms.items() if name in _SPREADS or name == _ANCHOR or name in fixed}
    return best_weights(scorers, fixed, validator, validator.holdout.users(model))
