"""The weights under which a softmax over each user's candidates gives its held-out items the most likelihood."""

from collections.abc import Sequence

import numpy as np
import torch

_CLEAR = 2  # standard errors, by which a weight must differ from 0
_MOST_STEPS = 30
_CONVERGED = 1e-6
_RIDGE = 1e-4  # keeps the weights finite where a term alone tells all


class _Likelihood:
    def __init__(self, scores: torch.Tensor, usable: torch.Tensor, hit: torch.Tensor) -> None:
        self._scores = scores
        self._barred = torch.zeros_like(scores[..., 0]).masked_fill(~usable, -torch.inf)
        self._of_hits = (scores * (hit / hit.sum(1, keepdim=True))[..., None]).sum(1)

    def _put(self, weights: np.ndarray) -> torch.Tensor:
        return torch.tensor(weights, dtype=torch.float32, device=self._scores.device)

    def loss(self, weights: np.ndarray) -> float:
        at = self._put(weights)
        losses = (self._scores @ at + self._barred).logsumexp(1) - self._of_hits @ at
        return float(losses.double().mean()) + _RIDGE / 2 * float(weights @ weights)

    def derivatives(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each user's gradient, and the mean Hessian."""
        weighted = self._scores * (self._scores @ self._put(weights) + self._barred).softmax(1)[..., None]
        expected = weighted.sum(1)
        hessian = (weighted.flatten(0, 1).T @ self._scores.flatten(0, 1) - expected.T @ expected) / len(expected)
        gradients = (expected - self._of_hits).double().cpu().numpy()
        return gradients + _RIDGE * weights, hessian.double().cpu().numpy() + _RIDGE * np.eye(len(weights))

    def minimized(self, weights: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the best weights by Newton's method, and each over its standard error. Those not `free` stay 0."""
        weights = weights * free
        loss = self.loss(weights)
        for _ in range(_MOST_STEPS):
            gradients, hessian = self.derivatives(weights)
            inverse = np.linalg.pinv(hessian * np.outer(free, free))
            step = inverse @ gradients.mean(0)
            while step @ gradients.mean(0) > _CONVERGED and (lower := self.loss(weights - step)) > loss:
                step /= 2
            if step @ gradients.mean(0) <= _CONVERGED:
                break
            weights = weights - step
            loss = lower
        errors = (gradients @ inverse).std(0) / len(gradients) ** 0.5
        return weights, weights / errors.clip(min=1e-12)


def likeliest_weights(
    scores: Sequence[torch.Tensor], usable: torch.Tensor, hit: torch.Tensor, signed: Sequence[bool]
) -> np.ndarray:
    """Returns a weight for each of `scores`, which like the two masks are [users, candidates].

    A weight is 0 unless it is clearly above that, or if it is `signed`, clearly below.
    """
    rows = hit.any(1).nonzero().flatten()
    if not len(rows):
        return np.zeros(len(scores))
    usable = usable[rows]
    stacked = torch.stack([each[rows] for each in scores], 2)
    stacked = (stacked - stacked.sum(1, keepdim=True) / usable.sum(1)[:, None, None]) * usable[..., None]
    spreads = stacked.square().mean((0, 1)).sqrt()
    likelihood = _Likelihood(stacked / spreads.clamp(min=1e-20), usable, hit[rows])
    spread = spreads.cpu().numpy()

    free = spread > 0
    weights = np.zeros(len(scores))
    while free.any():
        weights, clearness = likelihood.minimized(weights, free)
        clearness = np.where(free, np.where(signed, np.abs(clearness), clearness), np.inf)
        if clearness.min() >= _CLEAR:
            break
        free[clearness.argmin()] = False
    return np.divide(weights, spread, out=np.zeros(len(scores)), where=free)
