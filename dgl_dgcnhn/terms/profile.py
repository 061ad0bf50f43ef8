"""How like an item's features are to those of the user's items. An item that nobody has had gets weights of its own."""

from functools import partial

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.config import BlendConfig, Penalty, SignedWeight, Weight
from dgl_dgcnhn.terms.history import by_age_and_strength
from dgl_dgcnhn.terms.scorers import Bias, Cosine, Scorer
from dgl_dgcnhn.terms.term import Columns, Items, Move, Term, sizes


class ProfileSettings(BlendConfig):
    profile: Weight = 0.0
    """the weight of the cosine between the features of the user's items and those of an item with interactions"""
    new_profile: Weight = 4.0
    """likewise for a new item: one with no training interactions, in a run with `data.item_features`"""
    new_bias: SignedWeight = 0.0
    """added to a new item's score"""
    feature_ridge: Penalty = 1.0
    """the L2 penalty of the regression from features to vectors"""
    feature_prior: Weight = 0.0
    """the vector that an item's features predict counts for as much as this many of its interactions"""


class Profile(Term):
    Settings = ProfileSettings
    weights = ("profile", "new_profile", "new_bias")
    likeness = {"profile": 0.5}
    moves = (Move({"profile": 1}, sizes(-8, 2)),)  # validation has too few new items to choose their weights on

    def scorers(self, items: Items, blend: ProfileSettings) -> dict[str, Scorer]:
        if items.features is None:
            return {}
        weigh = partial(by_age_and_strength, blend)
        return {
            "profile": Cosine(items.features, lambda: items.feature_rows, ~items.new, weigh),
            "new_profile": Cosine(items.features, lambda: items.feature_rows, items.new, weigh),
            "new_bias": Bias(items.new),
        }

    def export_items(self, numbers: np.ndarray, items: Items, blend: ProfileSettings) -> Columns:
        if items.features is None:
            return {}
        rows = items.features[numbers]
        return {
            "profile_weight": np.where(items.new[numbers], blend.new_profile, blend.profile).astype(np.float32),
            "tokens": pa.ListArray.from_arrays(rows.indptr, rows.indices.astype(np.int32)),
            "token_values": rows,
        }


TERM = Profile()
