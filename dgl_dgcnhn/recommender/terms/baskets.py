"""What is bought together: item-to-item weights from the log's baskets.

A regression like the neighbours' finds an item's particular companions. It explains away the staples that go with
everything, so a count of recent shared baskets is added.
"""

from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from dgl_dgcnhn.common.settings import Penalty, Weight
from dgl_dgcnhn.recommender.terms.counting import cooccurrences
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.neighbours import learned_weights
from dgl_dgcnhn.recommender.terms.term import Items, SharedSettings, Tables, Term, TermMemory, by_age_and_strength
from dgl_dgcnhn.trainer.embeddings import Embeddings
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.validation.scorers import ItemItem, Scorer

BASKETS = "baskets"
SHARED = "shared_baskets"
_HALF_LIFE = 0.3  # of the lines
_SHRINKAGE = 10  # baskets
_SOURCE_POWER = 0.75


class BasketSettings(SharedSettings):
    baskets: Weight = 0.0
    """in a user's list, the weight of what shares [baskets](shop.md#bought-together) with its items"""
    basket_count: Annotated[int, Field(ge=0, lt=2**31)] = 200
    """the most items that one is linked to by their regression, and by their count; 0 learns none"""
    basket_ridge: Penalty = 8.0
    """the L2 penalty of the regression"""
    basket_shared: Weight = 0.2
    """the weight of the count beside it"""


def count_shared(most: int, baskets: csr_array, sources: np.ndarray) -> csr_array:
    """Returns sources x all items: the baskets that two share, over their own. Small and recent ones count most."""
    from dgl_dgcnhn.recommender.terms.neighbour_weights import with_long_histories_sampled

    baskets = with_long_histories_sampled(baskets)  # or the time would grow with the square of a basket's lines
    sizes = np.diff(baskets.indptr)
    weights = 0.5 ** ((1 - sizes.cumsum() / sizes.sum()) / _HALF_LIFE) / sizes
    weighted = csr_array(baskets.T.multiply((weights / weights.mean()).astype(np.float32)))
    counts = weighted.sum(1) + _SHRINKAGE
    return cooccurrences(weighted, baskets, sources, (counts**_SOURCE_POWER, counts ** (1 - _SOURCE_POWER)), most)


def _links(items: Items, settings: BasketSettings) -> csr_array:
    return items.learned[BASKETS] + np.float32(settings.basket_shared) * items.learned[SHARED]


class Baskets(Term[BasketSettings]):
    Settings = BasketSettings
    weights = (BASKETS,)
    stores = (BASKETS, SHARED)
    warm_starts = True
    weight_in_together = 1.0
    weight_in_similar = 0.5

    def memory(self, load: Workload, on_cpu: bool) -> TermMemory:
        side = load.side_tables
        if side.baskets is None or not self.settings.basket_count or not on_cpu:
            return TermMemory()
        table = 8 * float(side.companions.clip(max=min(self.settings.basket_count, load.summary["items"])).sum())
        return TermMemory(3 * table, table + 30 * side.baskets.nnz)  # the third table is the sum of the two

    def fit(self, log: TrainingLog, embeddings: Embeddings | None) -> Tables:
        is_needed = self.is_on or log.purpose == "stored"  # which also answers `together`
        if log.baskets is None or not self.settings.basket_count or not is_needed:
            return {}
        context = log.context
        if SHARED in context.learned and context.stale is not None and not context.stale.any():
            return {name: context.learned[name] for name in self.stores}
        options = "regression", self.settings.basket_count, self.settings.basket_ridge
        shared = log.solved(
            log.baskets, partial(count_shared, self.settings.basket_count), (SHARED, self.settings.basket_count)
        )
        return {BASKETS: learned_weights(log, BASKETS, log.baskets, options), SHARED: shared}

    def scorers(self, items: Items) -> dict[str, Scorer]:
        if BASKETS not in items.learned:
            return {}
        return {BASKETS: ItemItem(_links(items, self.settings), partial(by_age_and_strength, self.settings))}

    def export_links(self, items: Items) -> dict[str, csr_array]:
        return (
            {BASKETS: self.settings.baskets * _links(items, self.settings)}
            if self.settings.baskets and BASKETS in items.learned
            else {}
        )
