"""Scores the kept model once, and stores what `recommend`, `export` and `report` need."""

from datetime import UTC, datetime

import numpy as np
import torch

from dgl_dgcnhn.common.garbage import release_free_pages
from dgl_dgcnhn.common.limits import MAX_PAIRS_FOR_BASELINES
from dgl_dgcnhn.distributed.folder import SharedFolder, shared_folder
from dgl_dgcnhn.distributed.leader import Leader
from dgl_dgcnhn.distributed.rows import all_values
from dgl_dgcnhn.evaluation import baselines, compare
from dgl_dgcnhn.evaluation.holdout import Holdout, Outcome
from dgl_dgcnhn.evaluation.metrics import in_groups
from dgl_dgcnhn.graph.shard import Embeddings
from dgl_dgcnhn.network.readout import Readout
from dgl_dgcnhn.recommend.index_building import IndexBuilder
from dgl_dgcnhn.recommend.share import ModelShare, Vectors
from dgl_dgcnhn.store.checkpoints import Progress
from dgl_dgcnhn.store.model import LayerRows, layer_stem
from dgl_dgcnhn.store.published import publish_staged, seal_model
from dgl_dgcnhn.store.rows import Arrays, as_arrays
from dgl_dgcnhn.store.runs import Attention, Comparison, Metrics, RunFolder, Scores, Tested
from dgl_dgcnhn.training.local_model import LocalModel


def _note_attention(local: LocalModel, weights: Embeddings, attention: Attention) -> None:
    for ntype, nodes in local.part.nodes.items():
        for group, mask in in_groups(nodes.owned_degree).items():
            sums = local.mode.world.sum(weights[ntype][torch.from_numpy(mask)].double().sum(0))
            if sums.sum() > 0:  # a node's weights add up to one, so this total counts the nodes
                means = dict(zip(local.config.model.norms, (sums / sums.sum()).tolist(), strict=True))
                attention[ntype].setdefault(group, []).append(means)


def _propagate(local: LocalModel, out: SharedFolder) -> tuple[Vectors, Attention]:
    """Returns the network's vectors and its mean attention. On the way, it stores the items' inner layers."""
    base = local.layer_zero()
    readout = Readout(base, local.config.model.holistic)
    attention: Attention = {ntype: {} for ntype in base}
    for layer, (h, weights) in enumerate(local.network.trace(local.shard, base), 1):
        readout.add(h)
        _note_attention(local, weights, attention)
        if layer < local.config.model.layers:
            rows = LayerRows(local.columns.to_rows(h["item"]).cpu().numpy())
            out.write_rows(as_arrays("item", rows, local.piece.nodes["item"].owned_ids), layer_stem(layer))
    return local.whole_rows(readout.embeddings()), attention


def _against_cheap_baselines(share: ModelShare, test: Holdout, outcome: Outcome) -> Comparison:
    world = share.world
    k = share.config.eval.monitor_k
    own = compare.Result.of(test, outcome, k)
    ours = compare.Result(own.scores, all_values(test.ids, own.per_user, world))
    log = share.log().gathered()
    validation = Holdout.of_part(share.piece, "valid", [k], world, test.repeats).gathered()
    test = test.gathered()

    def on_rank_zero() -> Comparison:
        names = [name for name in baselines.available(log, test.repeats) if name != baselines.EASE]
        rivals = baselines.rivals(log, baselines.quickly_tuned(names, log, validation, k))
        return compare.compare([ours], rivals, test, k)[0]

    return Leader(world).lead(on_rank_zero)


def _test(share: ModelShare, vectors: Vectors, builder: IndexBuilder | None) -> tuple[Tested, Arrays]:
    """Returns the test metrics, and each owned user's own: NaN where it has no test item."""
    config = share.config
    test = Holdout.of_part(share.piece, "test", config.eval.all_k, share.world, config.blend.repeats)
    if not test.size:
        return compare.untested(), {}
    blend = share.indexed(vectors, builder) if share.judges_by_index else share.blend(vectors)
    with share.with_ranker(blend, vectors) as with_trees:
        outcome = test.rank(with_trees, vectors["user"][torch.from_numpy(test.rows)])
    tested = compare.tested(test, outcome, share.items.degree)
    if blend.index:
        tested["ranked"] = "by index"
    if share.items.degree.sum() <= MAX_PAIRS_FOR_BASELINES:
        release_free_pages()
        tested["comparison"] = _against_cheap_baselines(share, test, outcome)
    per_user = {name: np.full(len(vectors["user"]), np.nan, np.float32) for name in outcome.per_user}
    for name, values in outcome.per_user.items():
        per_user[name][test.rows] = values.cpu().numpy()
    return tested, per_user


@torch.no_grad()
def finish(
    share: ModelShare,
    progress: Progress,
    run: RunFolder,
    tested: Tested | None = None,
    validation: Scores | None = None,
) -> tuple[Metrics, IndexBuilder | None]:
    """Returns the stored model's metrics, and what builds its index if it is to have one."""
    world = share.world
    kept = progress.history[(progress.best_epoch or len(progress.history)) - 1]
    world.doing = "testing and storing the model"
    with shared_folder(run.model_folder, world, lambda: publish_staged(run, metrics)) as out:
        vectors, attention = _propagate(share.local, out)
        vectors = share.completed(vectors)
        release_free_pages()
        builder = share.index_builder(vectors)
        tested, per_user = (tested, {}) if tested else _test(share, vectors, builder)
        release_free_pages()
        share.save(out, vectors, per_user)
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
            "model": world.from_leader(lambda: seal_model(run, world.size, share.config.settings())),
        }
    return metrics, builder
