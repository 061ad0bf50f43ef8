"""What many users have."""

import numpy as np

from dgl_dgcnhn.config import BlendConfig, SignedWeight
from dgl_dgcnhn.terms.scorers import Bias, Scorer
from dgl_dgcnhn.terms.term import Items, Move, Term, sizes


class PopularitySettings(BlendConfig):
    popularity: SignedWeight = 0.0
    """the weight of log(1 + the item's training interactions); below 0, it favours rare items"""


class Popularity(Term):
    Settings = PopularitySettings
    weights = ("popularity",)
    likeness = {"popularity": 0.75}  # a likeness that rests on few users is often chance
    moves = (Move({"popularity": 1}, sorted(sign * size for sign in (-1, 1) for size in sizes(-7, 0))),)

    def scorers(self, items: Items, blend: PopularitySettings) -> dict[str, Scorer]:
        return {"popularity": Bias(np.log1p(items.degree))}


TERM = Popularity()
