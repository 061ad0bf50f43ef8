"""A training with its validation, put together in the one way that `train`, `fit` and `tune` share."""

import logging
from dataclasses import replace

import torch

from dgl_dgcnhn.config import Config
from dgl_dgcnhn.distributed.world import World
from dgl_dgcnhn.evaluation.holdout import Holdout
from dgl_dgcnhn.recommend.blend import check_blend
from dgl_dgcnhn.recommend.share import ModelShare
from dgl_dgcnhn.store.pairs import AGES
from dgl_dgcnhn.store.runs import RunFolder, Scores
from dgl_dgcnhn.terms.log import Context
from dgl_dgcnhn.training.local_model import LocalModel
from dgl_dgcnhn.training.loop import Loop
from dgl_dgcnhn.training.sampler import check_drawable
from dgl_dgcnhn.training.source import Source
from dgl_dgcnhn.training.trainer import FULL, Length, Trainer

log = logging.getLogger(__name__)

_USERS_FOR_AN_INDEX = 2**15  # to rank fewer exactly takes less time than to build one


def check_trainable(source: Source, config: Config) -> None:
    check_blend(config, source.part.shape, AGES in source.part.marks, source.part.order is not None)
    check_drawable(source.part)


def assemble(
    source: Source,
    config: Config,
    world: World,
    run: RunFolder | None = None,
    terms: Context | None = None,
    length: Length = FULL,
) -> tuple[Loop, ModelShare]:
    """Returns the loop, and this rank's share of the model that it trains. It is a collective.

    `terms` has what they go on from.
    """
    local = LocalModel(source.part, config, world, source.layout)
    context = replace(
        terms or Context(),
        seed=config.train.seed,
        checkpoints=run.checkpoints if run else None,
        checkpoint_minutes=config.train.checkpoint_minutes,
    )
    share = ModelShare(local, context)
    holdout = Holdout.of_part(local.piece, "valid", [config.eval.monitor_k], world, config.blend.repeats)
    most = config.eval.validation_users
    if 0 < most < holdout.size:
        log.info(f"Validation ranks a fixed sample of {most:,} of {holdout.size:,} users; see eval.validation_users.")
        holdout = holdout.sampled(most)

    def validate() -> Scores:
        vectors = share.vectors()
        pays = share.judges_by_index and holdout.size >= _USERS_FOR_AN_INDEX
        blend = share.indexed(vectors, share.index_builder(vectors)) if pays else share.blend(vectors)
        return holdout.score(holdout.rank(blend, vectors["user"][torch.from_numpy(holdout.rows)]))

    trainer = Trainer(local, source.summary["splits"]["train"], length)
    return Loop(trainer, run, validate if holdout.size else None), share
