"""What is bought together: item-to-item weights from the log's baskets, as the neighbours' are from its users."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from pydantic import Field
from scipy.sparse import csr_array

from dgl_dgcnhn.config import BlendConfig, Penalty, Weight
from dgl_dgcnhn.terms.history import by_age_and_strength
from dgl_dgcnhn.terms.neighbours import learned_weights
from dgl_dgcnhn.terms.scorers import ItemItem, Scorer, Tempered
from dgl_dgcnhn.terms.term import Items, Table, Term

if TYPE_CHECKING:
    from dgl_dgcnhn.terms.log import TrainingLog

BASKETS = "baskets"
TOGETHER = {BASKETS: 1.0, "trend": 0.05, "popularity": -0.025}  # the blend of a list for a basket
_POWER = 0.5


class BasketSettings(BlendConfig):
    baskets: Weight = 0.0
    """in a user's list, the weight of what shares [baskets](shop.md#bought-together) with its items"""
    basket_count: Annotated[int, Field(ge=0, lt=2**31)] = 200
    """the most items that one is linked to through baskets; 0 learns none"""
    basket_ridge: Penalty = 8.0
    """the L2 penalty of their regression"""


class Baskets(Term):
    Settings = BasketSettings
    weights = (BASKETS,)
    stores = (BASKETS,)
    likeness = {BASKETS: 1.0}

    def learn(self, log: "TrainingLog", blend: BasketSettings) -> dict[str, Table]:
        if log.baskets is None or not blend.basket_count:
            return {}
        return {
            BASKETS: learned_weights(log, BASKETS, log.baskets, ("regression", blend.basket_count, blend.basket_ridge))
        }

    def scorers(self, items: Items, blend: BasketSettings) -> dict[str, Scorer]:
        if BASKETS not in items.learned:
            return {}
        return {BASKETS: Tempered(ItemItem(items.learned[BASKETS], partial(by_age_and_strength, blend)), _POWER)}

    def export_weights(self, blend: BasketSettings) -> dict[str, float]:
        return {BASKETS: blend.baskets} if blend.baskets else {}

    def export_links(self, items: Items, blend: BasketSettings) -> dict[str, csr_array]:
        return {BASKETS: items.learned[BASKETS]} if blend.baskets and BASKETS in items.learned else {}


TERM = Baskets()
