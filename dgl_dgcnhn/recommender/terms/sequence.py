"""What comes next: the dot product of an item's vector and the query that `encoder.py` makes of the history."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dgl_dgcnhn.recommender.terms.encoder import Encoder, Reader
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.sequence_settings import SequenceSettings
from dgl_dgcnhn.recommender.terms.term import ExportColumns, Items, Tables, Term, TermMemory, sizes
from dgl_dgcnhn.trainer.embeddings import Embeddings
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.validation.scorers import DotProduct, Scorer, Users, VectorParts

VECTORS = "sequence_vectors"
ENCODER = "sequence_encoder"
_FINE_TUNING_RATE = 0.5  # an encoder that has learned most of the log is fine-tuned at this share of its rate
_CATCHING_UP = 2  # times the steps of fine-tuning, at most, for the items that it has not learned


@dataclass(frozen=True, kw_only=True)
class NextItem(DotProduct):
    reader: Reader

    def queries(self, users: Users) -> Tensor:
        if "sequence" not in users.queries:
            users.queries["sequence"] = self.reader.queries(users.history.in_order)
        return users.queries["sequence"]

    def query_parts(self, users: Users, row: int) -> VectorParts:
        return self.reader.parts(users.history[row : row + 1].in_order)


def _reader(items: Items, settings: SequenceSettings) -> Reader:
    known = items.degree > 0
    encoder = Encoder(settings.sequence_dim, settings.sequence_layers, settings.sequence_length).to(items.device)
    vectors = np.asfortranarray(items.learned[VECTORS] * known[:, None])  # by column, as the graph's are, for speed
    return Reader(encoder.adopt(items.learned[ENCODER]), torch.from_numpy(vectors).to(items.device), known)


class NextItemEncoder(Term[SequenceSettings]):
    Settings = SequenceSettings
    weights = ("sequence",)
    needs = "order"
    stores = (VECTORS,)
    stores_whole = (ENCODER,)
    spreads = sizes(-6, 10)
    trains = True
    warm_starts = True

    def memory(self, load: Workload, on_cpu: bool) -> TermMemory:
        """Its training holds Adam's state, the gradient and a batch."""
        settings = self.settings
        items = load.summary["items"]
        row = 4 * settings.sequence_dim
        in_layers = settings.sequence_layers * (30 * row + 32 * settings.sequence_length)
        batch = max(2048, items // 4) * (12 * (settings.sequence_negatives or 1024) + in_layers)
        return (
            TermMemory(2 * row * items, 6 * row * items + batch, settings.sequence_dim) if self.is_on else TermMemory()
        )

    def epoch_seconds(self, log: TrainingLog) -> float:
        from dgl_dgcnhn.recommender.terms.encoder_training import EncoderTraining

        return EncoderTraining(log, self.settings).epoch_seconds()

    def fit(self, log: TrainingLog, embeddings: Embeddings | None) -> Tables:
        if not self.settings.sequence or log.pairs.order is None:
            return {}
        from dgl_dgcnhn.recommender.terms.encoder_training import EncoderTraining

        training = EncoderTraining(log, self.settings)
        model = training.model
        start = log.context.learned
        with torch.enable_grad():
            if ENCODER in start:
                earlier = torch.tensor(start[VECTORS], device=model.vectors.device)
                model.vectors.data.copy_(torch.where(earlier.any(1, keepdim=True), earlier, model.vectors.data))
                model.encoder.adopt(start[ENCODER])
                if log.context.unlearned is not None:
                    training.catch_up(log.context.unlearned, _CATCHING_UP * log.context.fine_tuning)
                training.fit(
                    log.context.fine_tuning * self.settings.sequence_epochs,
                    _FINE_TUNING_RATE * self.settings.sequence_lr,
                )
            else:
                training.fit(self.settings.sequence_epochs, self.settings.sequence_lr)
        return {VECTORS: model.vectors.detach().cpu().numpy(), ENCODER: model.encoder.weights()}

    def scorers(self, items: Items) -> dict[str, Scorer]:
        if ENCODER not in items.learned:
            return {}
        reader = _reader(items, self.settings)
        return {"sequence": NextItem(DotProduct.of(reader.vectors).vectors_of, reader.vectors, reader=reader)}

    def export_users(self, users: Users, items: Items) -> ExportColumns:
        if not self.settings.sequence:
            return {}
        return {
            "sequence": self.settings.sequence
            * _reader(items, self.settings).queries(users.history.in_order).cpu().numpy()
        }

    def export_items(self, numbers: np.ndarray, items: Items) -> ExportColumns:
        return (
            {"sequence": items.learned[VECTORS][numbers] * (items.degree[numbers, None] > 0)}
            if self.settings.sequence
            else {}
        )
