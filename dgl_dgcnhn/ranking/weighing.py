"""Chooses a blend's weights on validation data, from one pass over the items."""

from collections.abc import Mapping

import numpy as np
import torch

from dgl_dgcnhn.ranking import metrics
from dgl_dgcnhn.ranking.holdout import Judge, clearly_better
from dgl_dgcnhn.ranking.scorers import Scorer, Users
from dgl_dgcnhn.ranking.topk import SCORES_AT_A_TIME

_LISTS_DEEP = 4  # a user's candidates are each scorer's best this many times k
_ROUNDS = 2
# A term's spread among the candidates, relative to that of the rest of the blend.
_SHARES = {
    "own": [2 ** (n / 2) for n in range(-6, 11)],
    "neighbours": [2 ** (n / 2) for n in range(-6, 11)],
    "trend": [2 ** (n / 2) for n in range(-8, 5)],
    "profile": [2 ** (n / 2) for n in range(-8, 3)],
    "popularity": [sign * 2 ** (n / 2) for sign, ns in ((-1, range(0, -8, -1)), (1, range(-7, 1))) for n in ns],
}


def _candidates(scorers: Mapping[str, Scorer], users: Users, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[users, candidates] items, with -1 for a repeat or a hidden one, and each scorer's scores of them."""
    items, device = np.arange(users.hidden.shape[1]), users.vectors.device
    ready, pieces = [scorer.against(items) for scorer in scorers.values()], []
    step = max(16, SCORES_AT_A_TIME[device.type] // len(items) // 2)
    for start in range(0, len(users), step):
        some = users[start : start + step]
        scores = some.vectors.new_zeros(len(ready), len(some), len(items))
        for add, out in zip(ready, scores, strict=True):
            add(some, out, 1.0)
        rows, columns = (torch.from_numpy(x).long().to(device) for x in some.hidden.nonzero())
        scores[:, rows, columns] = -torch.inf
        found = (
            torch.cat(scores.topk(min(_LISTS_DEEP * k, len(items)), sorted=False).indices.unbind(), 1).sort(1).values
        )
        picked = scores.gather(2, found.expand(len(ready), -1, -1))
        unusable = picked[0].isinf()
        unusable[:, 1:] |= found[:, 1:] == found[:, :-1]
        pieces.append((found.masked_fill(unusable, -1), picked.masked_fill(unusable, 0)))
    return torch.cat([found for found, _ in pieces]), torch.cat([picked for _, picked in pieces], 1)


def choose_weights(
    scorers: Mapping[str, Scorer], fixed: Mapping[str, float], judge: Judge, vectors: torch.Tensor
) -> dict[str, float]:
    """By the name of its `blend.*` setting, a weight for each scorer that `fixed` has none for."""
    evaluator = judge.evaluator
    items, stacked = _candidates(scorers, evaluator.with_vectors(vectors), judge.k)
    scores, usable = dict(zip(scorers, stacked, strict=True)), items >= 0
    hit, relevant = (
        metrics.hits(items, evaluator.truth),
        torch.from_numpy(np.diff(evaluator.truth.indptr)).to(items.device),
    )
    barred = torch.zeros_like(stacked[0]).masked_fill_(~usable, -torch.inf)

    def spread(values: torch.Tensor) -> float:
        means = values.sum(1, keepdim=True) / usable.sum(1, keepdim=True).clamp(min=1)
        return float(((values - means) * usable).square().mean().sqrt())

    def per_user(total: torch.Tensor) -> np.ndarray:
        best = (total + barred).topk(min(judge.k, total.shape[1])).indices
        found = metrics.accuracy(hit.gather(1, best), relevant, judge.k)
        return torch.stack([found[name.partition("@")[0]] for name in judge.names]).mean(0).cpu().numpy()

    weights = {name: fixed.get(name, 0.0) for name in scorers}
    free = [name for name in _SHARES if name in scorers and name not in fixed and spread(scores[name]) > 0]
    for name in free * _ROUNDS:
        rest = sum((weights[other] * scores[other] for other in scorers if other != name), torch.zeros_like(barred))
        unit = (spread(rest) or 1) / spread(scores[name])
        tried = [float(f"{share * unit:.3g}") for share in _SHARES[name]]
        results = [per_user(rest + weight * scores[name]) for weight in tried]
        # Neighbouring weights differ by little but noise, so each is judged together with them.
        smoothed = np.convolve(np.pad([result.mean() for result in results], 1, "edge"), [1, 2, 1], "valid")
        best = int(smoothed.argmax())
        weights[name] = tried[best] if not spread(rest) or clearly_better(results[best], per_user(rest)) else 0.0
    return weights
