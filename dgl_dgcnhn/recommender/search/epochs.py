"""Validates a training's epochs by the lists of the whole model, as `train` and `tune` do."""

from dataclasses import replace
from typing import cast

from dgl_dgcnhn.recommender.indexing import as_judged, index_builder
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.settings import Config
from dgl_dgcnhn.recommender.terms.blend import Blend
from dgl_dgcnhn.recommender.terms.log import Context, TrainingLog
from dgl_dgcnhn.trainer.job import ByDotProduct, Training
from dgl_dgcnhn.trainer.training.trained import TrainedEmbeddings

_USERS_FOR_AN_INDEX = 2**15  # to rank fewer exactly takes less time than to build one


def fit_with_terms(training: Training, config: Config, context: Context) -> tuple[TrainedEmbeddings, TrainingLog]:
    """A collective: returns the embeddings of the best epoch, and this rank's log, with the terms' tables."""
    local = training.local
    log = TrainingLog.of_part(local.piece, local.world, replace(context, seed=config.train.seed))
    for term in config.blend.widest().terms:
        if term.trains:  # now, so that it doesn't happen within a step of the graph's
            term.tables(log)
    by_index = config.eval.by_index and training.validation.size >= _USERS_FOR_AN_INDEX

    def ranking(embeddings: TrainedEmbeddings) -> Model:
        model = Model.fit(log, embeddings, config.without_ranker())
        embeddings = cast(TrainedEmbeddings, model.items.embeddings)
        return as_judged(model, embeddings, index_builder(model, embeddings)) if by_index else model

    has_tables = config.data.item_features or config.data.user_features
    is_the_papers = config.blend == Blend.of({}) and not (has_tables or by_index)
    return training.fit(ByDotProduct if is_the_papers else ranking), log
