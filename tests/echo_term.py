"""A term that the package doesn't have, with a setting, a stored table, its own weighing of a history and an export."""

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn import terms
from dgl_dgcnhn.config import BlendConfig, Weight
from dgl_dgcnhn.terms.history import evenly
from dgl_dgcnhn.terms.scorers import ItemItem
from dgl_dgcnhn.terms.term import Move, Term, sizes


class EchoSettings(BlendConfig):
    echo: Weight = 0.0
    """the weight of the users that an item shares with those of the history, in hundreds"""


class Echo(Term):
    Settings = EchoSettings
    weights = ("echo",)
    stores = ("echoes",)
    moves = (Move({"echo": 1}, sizes(-6, 6)),)

    def learn(self, log, blend):
        def together(train, items):
            return csr_array(train.T.tocsr()[items].astype(float) @ train / 100, dtype=np.float32)

        return {"echoes": log.solved(log.pairs.matrix, together, "echoes")} if blend.echo else {}

    def scorers(self, items, blend):
        return {"echo": ItemItem(items.learned["echoes"], evenly)} if "echoes" in items.learned else {}

    def export_users(self, users, items, blend):
        return {"echoes_weight": evenly(users.history)}

    def export_links(self, items, blend):
        return {"echoes": blend.echo * items.learned["echoes"]} if blend.echo else {}


def install():
    terms.TERMS.append(Echo())
