"""What comes next: the dot product of an item's vector and the query that `encoder.py` makes of the history."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from dgl_dgcnhn.config import BlendConfig, Share, Weight
from dgl_dgcnhn.terms.scorers import DotProduct, Scorer, Users, VectorParts
from dgl_dgcnhn.terms.term import Columns, Items, Move, Table, Term, sizes

if TYPE_CHECKING:
    from torch import Tensor

    from dgl_dgcnhn.terms.encoder import Reader
    from dgl_dgcnhn.terms.log import TrainingLog

VECTORS = "sequence_vectors"
ENCODER = "sequence_encoder"
_FURTHER_RATE = 0.5  # an encoder that has learned most of the log goes on at this share of its rate
_CATCHING_UP = 2  # times the steps of going on, at most, for the items that it has not learned


class SequenceSettings(BlendConfig):
    sequence: Weight = 0.0
    """the weight of an attention encoder's score for the user's next item: see [Order](order.md#the-encoder)"""
    sequence_epochs: Annotated[float, Field(gt=0, le=1e5)] = 20.0
    """its passes over all events"""
    sequence_lr: Annotated[float, Field(gt=0, le=1)] = 0.005
    """its rate"""
    sequence_dropout: Share = 0.3
    """the share of its values that are dropped in training"""
    sequence_negatives: Annotated[int, Field(ge=1, le=2**14)] | None = None
    """the items against which a whole batch is scored; by default a tenth of all, from 256 to 1,024"""
    sequence_length: Annotated[int, Field(ge=1, le=512)] = 50
    """the most events that it reads"""
    sequence_dim: Annotated[int, Field(ge=2, le=1024, multiple_of=2)] = 64
    """its width"""
    sequence_layers: Annotated[int, Field(ge=1, le=16)] = 1
    """its layers"""


@dataclass(frozen=True, kw_only=True)
class NextItem(DotProduct):
    reader: "Reader"

    def queries(self, users: Users) -> "Tensor":
        if "sequence" not in users.queries:
            users.queries["sequence"] = self.reader.queries(users.history.in_order)
        return users.queries["sequence"]

    def query_parts(self, users: Users, row: int) -> VectorParts:
        return self.reader.parts(users.history[row : row + 1].in_order)


def _reader(items: Items, blend: SequenceSettings) -> "Reader":
    import torch

    from dgl_dgcnhn.terms.encoder import Encoder, Reader

    known = items.degree > 0
    encoder = Encoder(blend.sequence_dim, blend.sequence_layers, blend.sequence_length).to(items.device)
    vectors = np.asfortranarray(items.learned[VECTORS] * known[:, None])  # by column, as the graph's are, for speed
    return Reader(encoder.adopt(items.learned[ENCODER]), torch.from_numpy(vectors).to(items.device), known)


class Sequence(Term):
    Settings = SequenceSettings
    weights = ("sequence",)
    needs_order = ("sequence",)
    stores = (VECTORS,)
    stores_whole = (ENCODER,)
    moves = (Move({"sequence": 1}, sizes(-6, 10)),)
    trains = True
    goes_on = True

    def learn(self, log: "TrainingLog", blend: SequenceSettings) -> dict[str, Table]:
        if not blend.sequence or log.pairs.order is None:
            return {}
        import torch

        from dgl_dgcnhn.terms.encoder_training import EncoderTraining

        training = EncoderTraining(log, blend)
        model = training.model
        start = log.context.learned
        with torch.enable_grad():
            if ENCODER in start:
                earlier = torch.tensor(start[VECTORS], device=model.vectors.device)
                model.vectors.data.copy_(torch.where(earlier.any(1, keepdim=True), earlier, model.vectors.data))
                model.encoder.adopt(start[ENCODER])
                if log.context.unlearned is not None:
                    training.catch_up(log.context.unlearned, _CATCHING_UP * log.context.further)
                training.fit(log.context.further * blend.sequence_epochs, _FURTHER_RATE * blend.sequence_lr)
            else:
                training.fit(blend.sequence_epochs, blend.sequence_lr)
        return {VECTORS: model.vectors.detach().cpu().numpy(), ENCODER: model.encoder.weights()}

    def scorers(self, items: Items, blend: SequenceSettings) -> dict[str, Scorer]:
        if ENCODER not in items.learned:
            return {}
        reader = _reader(items, blend)
        return {"sequence": NextItem(DotProduct.of(reader.vectors).vectors_of, reader.vectors, reader=reader)}

    def export_users(self, users: Users, items: Items, blend: SequenceSettings) -> Columns:
        if not blend.sequence:
            return {}
        return {"sequence": blend.sequence * _reader(items, blend).queries(users.history.in_order).cpu().numpy()}

    def export_items(self, numbers: np.ndarray, items: Items, blend: SequenceSettings) -> Columns:
        return (
            {"sequence": items.learned[VECTORS][numbers] * (items.degree[numbers, None] > 0)} if blend.sequence else {}
        )


TERM = Sequence()
