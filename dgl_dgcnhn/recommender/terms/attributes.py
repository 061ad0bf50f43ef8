"""Who a user is: how much more often than others, users with its attributes have an item.

A ridge regression from the attributes to each item's share of a history gives the item's lift, which is 0 for the
average user. It scales the counts by which a user without events gets its list, and fades as events come.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dgl_dgcnhn.common.settings import Penalty, Weight
from dgl_dgcnhn.data.pairs import picked
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.term import ExportColumns, Items, SharedSettings, Tables, Term, TermMemory
from dgl_dgcnhn.trainer.embeddings import Embeddings
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.validation.scorers import DotProduct, Scorer, Users, tensor

LIFTS = "attribute_lifts"  # items x the tokens that are read
TOKENS = "attribute_tokens"  # their places in a user's row
MEANS = "attribute_means"
_PRIOR = 0.25  # of a typical event's item's share. It is added to each item's own, so that no rare item leaps


class AttributeSettings(SharedSettings):
    attributes: Weight = 0.0
    """for a user with events, the weight of [its attributes'](signals.md#users-attributes) lift of an item; 1 by
    default with `data.user_features`"""
    attribute_events: Penalty = 5.0
    """that lift counts half for a user with this many items"""
    attribute_ridge: Penalty = 32.0
    """the L2 penalty of its regression"""
    attribute_tokens: Annotated[int, Field(ge=1, le=4096)] = 128
    """the regression reads this many of the attributes' values: the most frequent"""


@dataclass(frozen=True, kw_only=True)
class Lift(DotProduct):
    tokens: np.ndarray
    means: np.ndarray
    half_at: float  # items of a history

    def queries(self, users: Users) -> Tensor:
        queries = np.zeros((len(users), len(self.tokens)), np.float32)
        if users.attributes is not None:
            fading = np.where(users.cold, 1, self.half_at / (self.half_at + users.history.sizes))
            queries[:] = (picked(users.attributes, np.arange(len(users))[:, None], self.tokens) - self.means) * (
                fading * users.described
            )[:, None]
        return tensor(queries, users.vectors)

    def query_parts(self, users: Users, row: int) -> None:
        return None


def _lift(items: Items, settings: AttributeSettings, lifts: np.ndarray) -> Lift:
    table = torch.from_numpy(lifts).to(items.device)
    learned = items.learned
    rows = DotProduct.of(table).vectors_of
    return Lift(rows, table, tokens=learned[TOKENS], means=learned[MEANS], half_at=settings.attribute_events)


class Attributes(Term[AttributeSettings]):
    Settings = AttributeSettings
    weights = ("attributes",)
    needs = "user_features"
    is_on_with_its_table = True
    stores = (LIFTS,)
    stores_whole = (TOKENS, MEANS)

    def memory(self, load: Workload, on_cpu: bool) -> TermMemory:
        """It keeps the items' lifts for warm and for cold users, and its regression reads all users' pairs."""
        if not load.config.data.user_features:
            return TermMemory()
        attributes = load.side_tables.attributes
        tokens = min(self.settings.attribute_tokens, attributes.vocabulary.size if attributes else math.inf)
        tables = 8 * load.summary["items"] * tokens
        return TermMemory(tables, tables + 30 * load.training_pairs if on_cpu else 0, tokens)

    def fit(self, log: TrainingLog, embeddings: Embeddings | None) -> Tables:
        if log.attributes is None:
            return {}
        liked = log.whole(log.pairs.matrix)
        rows = log.whole(log.attributes)
        fitted = np.flatnonzero((np.diff(liked.indptr) > 0) & (np.diff(rows.indptr) > 0))
        count = max(len(fitted), 1)
        rows = rows[fitted].astype(np.float64)
        frequency = np.bincount(rows.indices, minlength=rows.shape[1])
        tokens = np.sort(np.argsort(-frequency, kind="stable")[: self.settings.attribute_tokens])
        rows = rows[:, tokens]
        means = rows.sum(0) / count
        shares = liked[fitted].astype(np.float64)
        shares.data /= np.repeat(np.diff(shares.indptr), np.diff(shares.indptr))
        totals = shares.sum(0)

        scatter = (rows.T @ rows).toarray() - count * np.outer(means, means)
        inverse = np.linalg.inv(scatter + self.settings.attribute_ridge * np.eye(len(tokens)))
        slopes = (shares.T @ rows) @ inverse
        slopes -= np.outer(totals, means @ inverse)
        usual = (totals + _PRIOR * (totals @ totals) / count) / count
        slopes /= usual.clip(min=1e-30)[:, None]
        return {LIFTS: slopes.astype(np.float32), TOKENS: tokens, MEANS: means.astype(np.float32)}

    def scorers(self, items: Items) -> dict[str, Scorer]:
        return {"attributes": _lift(items, self.settings, items.learned[LIFTS])} if LIFTS in items.learned else {}

    def cold_scorer(self, items: Items, counts: np.ndarray) -> Scorer | None:
        return _lift(items, self.settings, items.learned[LIFTS] * counts[:, None]) if LIFTS in items.learned else None

    def export_users(self, users: Users, items: Items) -> ExportColumns:
        if LIFTS not in items.learned:
            return {}
        queries = _lift(items, self.settings, items.learned[LIFTS]).queries(users).cpu().numpy()
        return {"attributes": queries * np.where(users.cold, 1, self.settings.attributes).astype(np.float32)[:, None]}

    def export_items(self, numbers: np.ndarray, items: Items) -> ExportColumns:
        return {"attributes": items.learned[LIFTS][numbers]} if LIFTS in items.learned else {}
