"""A term that the package doesn't have, with a setting, a stored table, its own weighing of a history and an export."""

import numpy as np
from scipy.sparse import csr_array

from dgl_dgcnhn.common.settings import Weight
from dgl_dgcnhn.recommender.terms.blend import TERMS
from dgl_dgcnhn.recommender.terms.term import SharedSettings, Term, TermMemory, sizes
from dgl_dgcnhn.trainer.validation.scorers import ItemItem, evenly


class EchoSettings(SharedSettings):
    echo: Weight = 0.0
    """the weight of the users that an item shares with those of the history, in hundreds"""


class Echo(Term):
    Settings = EchoSettings
    weights = ("echo",)
    stores = ("echoes",)
    spreads = sizes(-6, 6)

    def memory(self, share, on_cpu):
        return TermMemory(8 * share.summary["items"] ** 2 if self.is_on else 0)

    def fit(self, log, embeddings):
        def together(train, items):
            return csr_array(train.T.tocsr()[items].astype(float) @ train / 100, dtype=np.float32)

        return {"echoes": log.solved(log.pairs.matrix, together, "echoes")} if self.is_on else {}

    def scorers(self, items):
        return {"echo": ItemItem(items.learned["echoes"], evenly)} if "echoes" in items.learned else {}

    def export_users(self, users, items):
        return {"echoes_weight": evenly(users.history)}

    def export_links(self, items):
        return {"echoes": self.settings.echo * items.learned["echoes"]} if self.is_on else {}


def install():
    TERMS.append(Echo)
