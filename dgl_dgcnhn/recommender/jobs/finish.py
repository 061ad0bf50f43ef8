"""Scores the kept model once, and stores what `recommend`, `export` and `report` need."""

from datetime import UTC, datetime
from functools import partial
from typing import cast

import numpy as np
import torch

from dgl_dgcnhn.common.memory import release_free_pages
from dgl_dgcnhn.data.stored_features import OF_ITEMS, OF_USERS, write_all_but_rows
from dgl_dgcnhn.recommender.evaluation import compare
from dgl_dgcnhn.recommender.indexing import add_index, as_judged, index_builder
from dgl_dgcnhn.recommender.limits import MAX_PAIRS_FOR_BASELINES
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.records.published import publish_staged, seal_model
from dgl_dgcnhn.recommender.records.runs import Comparison, Metrics, RunFolder, Tested
from dgl_dgcnhn.recommender.search.presets import baselines
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.trainer.distributed.folder import shared_folder
from dgl_dgcnhn.trainer.distributed.leader import Leader
from dgl_dgcnhn.trainer.distributed.rows import all_values
from dgl_dgcnhn.trainer.parts import Part
from dgl_dgcnhn.trainer.rows import Arrays, as_arrays
from dgl_dgcnhn.trainer.run_folder import Progress, Scores
from dgl_dgcnhn.trainer.training.trained import TrainedEmbeddings
from dgl_dgcnhn.trainer.validation.holdout import Holdout, Outcome


def _against_cheap_baselines(
    model: Model, log: TrainingLog, piece: Part, test: Holdout, outcome: Outcome
) -> Comparison:
    world = log.world
    k = model.config.eval.monitor_k
    own = compare.Result.of(test, outcome, k).with_new_only(test, model, k)
    of_new = own.new_only
    if of_new:
        of_new = compare.Result(of_new.scores, all_values(test.of_new_items().ids, of_new.per_user, world))
    ours = compare.Result(own.scores, all_values(test.ids, own.per_user, world), of_new)
    log = log.gathered()
    validation = Holdout.of_part(piece, "valid", [k], world, test.repeats).gathered()
    test = test.gathered()

    def on_rank_zero() -> Comparison:
        names = [name for name in baselines.available(log, test.repeats) if name != baselines.EASE]
        rivals = baselines.rivals(log, baselines.quickly_tuned(names, log, validation, k))
        return compare.compare([ours], rivals, test, k)[0]

    return Leader(world).lead(on_rank_zero)


def _test(model: Model, log: TrainingLog, embeddings: TrainedEmbeddings) -> tuple[Tested, Arrays]:
    """Returns the test metrics, and each owned user's own: NaN where it has no test item."""
    config = model.config
    piece = embeddings.piece
    test = Holdout.of_part(piece, "test", config.eval.all_k, log.world, config.blend.repeats)
    if not test.size:
        return compare.untested(), {}
    if model.index or not config.ranker.inputs:
        outcome = test.rank(model)
    else:
        with embeddings.fetching() as fetched:
            outcome = test.rank(model.ranking_through(fetched))
    tested = compare.tested(test, outcome, model.items.successes)
    if model.index:
        tested["ranked"] = "by index"
    if log.degree.sum() <= MAX_PAIRS_FOR_BASELINES:
        release_free_pages()
        tested["comparison"] = _against_cheap_baselines(model, log, piece, test, outcome)
    per_user = {name: np.full(piece.nodes["user"].owned, np.nan, np.float32) for name in outcome.per_user}
    for name, values in outcome.per_user.items():
        per_user[name][test.rows] = values.cpu().numpy()
    return tested, per_user


@torch.no_grad()
def finish(
    model: Model,
    log: TrainingLog,
    progress: Progress,
    run: RunFolder,
    tested: Tested | None = None,
    validation: Scores | None = None,
) -> Metrics:
    """A collective: returns the stored model's metrics. Its index comes last, when the network has made room."""
    world = log.world
    embeddings = cast(TrainedEmbeddings, model.items.embeddings)
    piece = embeddings.piece
    kept = progress.history[(progress.best_epoch or len(progress.history)) - 1]
    world.doing = "testing and storing the model"
    with shared_folder(run.model_folder, world, lambda staging: publish_staged(run, staging, metrics)) as out:
        attention = embeddings.save_inner_layers(out)
        release_free_pages()
        builder = index_builder(model, embeddings)
        tested, per_user = (tested, {}) if tested else _test(as_judged(model, embeddings, builder), log, embeddings)
        release_free_pages()
        embeddings.save(out, as_arrays("user", per_user) | model.as_arrays(piece, world))
        for table, stem in ((piece.features, OF_ITEMS), (piece.attributes, OF_USERS)):
            if table:
                out.write(partial(write_all_but_rows, table, stem=stem))
        metrics: Metrics = {
            **tested,
            "validation": validation or kept.get("validation", {}),
            "kept_epoch": kept["epoch"],
            "epochs": len(progress.history),
            "training_seconds": sum(record["seconds"] for record in progress.history),
            "ranks": world.size,
            "device": torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu",
            "attention": attention,
            "trained_at": world.from_leader(lambda: datetime.now(UTC).isoformat(timespec="seconds")),
            "model": world.from_leader(lambda: seal_model(run, out.staging, world.size, model.config.settings())),
        }
    embeddings.release_the_network()
    if builder:
        add_index(builder, run.model_folder, metrics["model"])
    return metrics
