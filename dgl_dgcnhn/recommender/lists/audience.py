"""Who may want an item: those for whom it stands out among all items, and who are likely to come at all."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from dgl_dgcnhn.data.pairs import COUNTS
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.terms.history import fading
from dgl_dgcnhn.trainer.validation.scorers import Users, summed

ITEMS_AT_A_TIME = 16  # each needs a score for every user
_USERS_AT_A_TIME = 2**12
_USUAL_ITEMS = 512
_ACTIVITY = 0.4  # the weight of its logarithm, beside the standard deviations by which an item stands out
_ACTIVITY_HALF_LIFE = 0.2


class Audiences:
    def __init__(self, model: StoredModel, new_only: bool) -> None:
        self._model = model
        self._new_only = new_only

    def _blocks(self, items: np.ndarray) -> Iterator[tuple[Users, np.ndarray]]:
        """Yields all users in turn, with their scores of `items`, which may repeat."""
        distinct, columns = np.unique(items, return_inverse=True)
        terms = self._model.for_lists(self._new_only).personal
        ready = [(weight, scorer.against(distinct)) for weight, scorer in terms]
        numbers = np.arange(len(self._model.ids["user"]))
        for start in range(0, len(numbers), _USERS_AT_A_TIME):
            users = self._model.users(numbers[start : start + _USERS_AT_A_TIME], self._new_only)
            yield users, summed(ready, users, len(distinct)).cpu().numpy()[:, columns]

    @cached_property
    def _habits(self) -> np.ndarray:
        """[3, users]: the mean and the spread of a user's scores of items as they are usually had, and its activity."""
        reach = np.cumsum(self._model.items.degree)
        usual = np.searchsorted(reach, (np.arange(_USUAL_ITEMS) + 0.5) / _USUAL_ITEMS * reach[-1])
        blocks = []
        for users, scores in self._blocks(usual):
            history = users.history
            activity = history.valued(fading(history, _ACTIVITY_HALF_LIFE) * np.sqrt(history.edge_values(COUNTS))).sum(
                1
            )
            blocks.append([scores.mean(1), scores.std(1), activity])
        return np.concatenate(blocks, 1, dtype=np.float32)

    def scores(self, items: np.ndarray) -> np.ndarray:
        """Returns items x users, with minus infinity for a user whose own list could not hold the item."""
        blocks = []
        for users, scores in self._blocks(items):
            scores[users.hidden[:, items].toarray() | users.cold[:, None]] = -np.inf
            blocks.append(scores.T)
        mean, spread, activity = self._habits
        return (np.hstack(blocks) - mean) / np.where(spread > 0, spread, 1) + _ACTIVITY * np.log1p(activity)
