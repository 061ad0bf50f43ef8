"""A user's own items, by how often and how lately it had them."""

from functools import partial

import numpy as np
from scipy.sparse import csr_array, identity

from dgl_dgcnhn.config import BlendConfig, HalfLife, Weight
from dgl_dgcnhn.store.pairs import COUNTS, Pairs
from dgl_dgcnhn.terms.history import fading
from dgl_dgcnhn.terms.scorers import ItemItem, Scorer
from dgl_dgcnhn.terms.term import Columns, Items, Move, Term, sizes


class OwnSettings(BlendConfig):
    own: Weight = 6.0
    """with repeats, the weight of log(1 + the user's events with the item, faded since the last one)"""
    own_half_life: HalfLife = 0.5
    """of that fading, if the log has times"""


def _by_habit(blend: OwnSettings, history: Pairs) -> csr_array:
    return history.valued(np.log1p(history.mark(COUNTS) * fading(history, blend.own_half_life)).astype(np.float32))


class Own(Term):
    Settings = OwnSettings
    weights = ("own",)
    moves = (Move({"own": 1}, sizes(-6, 10)),)

    def is_on(self, blend: OwnSettings) -> bool:
        return blend.repeats and blend.own > 0

    def scorers(self, items: Items, blend: OwnSettings) -> dict[str, Scorer]:
        if not blend.repeats:
            return {}
        to_itself = csr_array(identity(len(items.degree), np.float32))
        return {"own": ItemItem(to_itself, partial(_by_habit, blend))}

    def export_users(self, history: Pairs, items: Items, blend: OwnSettings) -> Columns:
        return {"seen_score": history.valued(_by_habit(blend, history).data * np.float32(blend.own * blend.repeats))}


TERM = Own()
