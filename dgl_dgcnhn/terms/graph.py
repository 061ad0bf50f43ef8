"""The dot product of the vectors that the graph network learned.

The trainer makes them, and so hands the blend this term's scorer. `fold_in.py` moves a user's vector by fresh events,
and `content.py` gives vectors to items that only have features.
"""

from dgl_dgcnhn.config import BlendConfig, Weight
from dgl_dgcnhn.terms.scorers import Scorer
from dgl_dgcnhn.terms.term import Items, Term


class GraphSettings(BlendConfig):
    embeddings: Weight = 1.0
    """the weight of the embeddings' dot product"""


class Graph(Term):
    Settings = GraphSettings
    weights = ("embeddings",)
    likeness = {"embeddings": 1.0}

    def scorers(self, items: Items, blend: GraphSettings) -> dict[str, Scorer]:
        return {}

    def export_weights(self, blend: GraphSettings) -> dict[str, float]:
        return {"embeddings": blend.embeddings}


TERM = Graph()
