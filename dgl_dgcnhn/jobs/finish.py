"""Scores the kept model once, and stores what `recommend`, `export` and `report` need."""

from functools import partial

import numpy as np
import torch

from dgl_dgcnhn.common.garbage import release_free_pages
from dgl_dgcnhn.distributed.folder import SharedFolder, shared_folder
from dgl_dgcnhn.graph.shard import Embeddings
from dgl_dgcnhn.jobs.testing import against_cheap_baselines, tested_by, untested
from dgl_dgcnhn.model.readout import Readout
from dgl_dgcnhn.ranking.baselines import MAX_PAIRS_FOR_BASELINES
from dgl_dgcnhn.ranking.metrics import in_groups
from dgl_dgcnhn.ranking.owned import LEAKED, evaluator_of, history_before
from dgl_dgcnhn.ranking.verdict import Result, compared_metrics
from dgl_dgcnhn.store.checkpoints import Progress
from dgl_dgcnhn.store.features import write_all_but_rows
from dgl_dgcnhn.store.model import (
    FEATURE_MAP,
    ItemRows,
    LayerRows,
    UserRows,
    Weight,
    layer_stem,
)
from dgl_dgcnhn.store.parts import DISLIKES
from dgl_dgcnhn.store.published import publish_staged, seal_model
from dgl_dgcnhn.store.rows import Arrays, as_arrays
from dgl_dgcnhn.store.runs import Attention, Metrics, RunFolder, Scores, Tested
from dgl_dgcnhn.training.local_model import LocalModel


def _note_attention(model: LocalModel, weights: Embeddings, attention: Attention) -> None:
    for ntype, nodes in model.part.nodes.items():
        for group, mask in in_groups(nodes.owned_degree).items():
            sums = model.mode.world.sum(weights[ntype][torch.from_numpy(mask)].double().sum(0))
            if sums.sum() > 0:  # a node's weights add up to one, so this total counts the nodes
                means = dict(zip(model.config.model.norms, (sums / sums.sum()).tolist(), strict=True))
                attention[ntype].setdefault(group, []).append(means)


def _propagate(model: LocalModel, out: SharedFolder, attention: Attention) -> Embeddings:
    """The final embeddings. On the way, it stores the items' inner layers and fills `attention`."""
    base, ids = model.layer_zero(), model.piece.nodes["item"].owned_ids
    readout = Readout(base, model.config.model.holistic)
    for layer, (h, weights) in enumerate(model.network.trace(model.shard, base), 1):
        readout.add(h)
        _note_attention(model, weights, attention)
        if layer < model.config.model.layers:
            rows = LayerRows(model.columns.to_rows(h["item"]).cpu().numpy())
            out.write_rows(as_arrays("item", rows, ids), layer_stem(layer))
    return model.finished(readout.embeddings())


def _test(model: LocalModel, final: Embeddings) -> tuple[Tested, Arrays]:
    """The test metrics, and each owned user's own: NaN where it has no test item."""
    part, world, settings = model.piece, model.world, model.config.eval
    tester = evaluator_of(part, "test", settings.all_k, world, model.config.blend.repeats)
    if not tester.has_users:
        return untested(), {}
    outcome = model.rank(tester, final)
    tested = tested_by(tester, outcome, model.facts.degree, world)
    if model.facts.degree.sum() <= MAX_PAIRS_FOR_BASELINES:
        release_free_pages()
        ours = Result(tested["test"], outcome.values(compared_metrics(settings.monitor_k)))
        tested["comparison"] = against_cheap_baselines(part, tester.users, ours, settings, world, tester.repeats)
    per_user = {name: np.full(len(final["user"]), np.nan, np.float32) for name in outcome.per_user}
    for name, values in outcome.per_user.items():
        per_user[name][tester.users] = values.cpu().numpy()
    return tested, per_user


def _rows(model: LocalModel, final: Embeddings) -> Arrays:
    users, items = model.piece.nodes["user"], model.piece.nodes["item"]
    weight = {name: model.stored(name, x).cpu().numpy() for name, x in model.parameters.items()}
    embedding = {ntype: rows.cpu().numpy() for ntype, rows in final.items()}
    seen, learned = history_before(model.piece, "test"), history_before(model.piece, "valid").matrix
    linked = model.piece.train_pairs().matrix if LEAKED in model.piece.held_out else None
    facts = model.facts.recent, model.facts.neighbours, model.facts.features
    recent, neighbours, features = (x if x is None else x[items.owned_ids] for x in facts)
    dislikes = model.piece.held_out[DISLIKES].matrix if DISLIKES in model.piece.held_out else None
    test = model.piece.held_out["test"].matrix
    held_out = test if any(model.world.gather(test.nnz)) and not model.piece.test_is_given else None
    of_users = UserRows(
        weight["user"], embedding["user"], users.owned_degree, seen, learned, linked, dislikes, held_out
    )
    of_items = ItemRows(weight["item"], embedding["item"], items.owned_degree, recent, neighbours, features)
    arrays = as_arrays("user", of_users, users.owned_ids) | as_arrays("item", of_items, items.owned_ids)
    for name in model.dense:
        arrays |= as_arrays(name, Weight(weight[name]))
    return arrays | (as_arrays(FEATURE_MAP, Weight(model.feature_map)) if model.world.leads else {})


@torch.no_grad()
def finish(
    model: LocalModel,
    progress: Progress,
    run: RunFolder,
    tested: Tested | None = None,
    validation: Scores | None = None,
) -> Metrics:
    world, kept = model.world, progress.history[(progress.best_epoch or len(progress.history)) - 1]
    attention: Attention = {ntype: {} for ntype in model.part.nodes}
    world.doing = "testing and storing the model"
    with shared_folder(run.model_folder, world, lambda: publish_staged(run, metrics)) as out:
        final = _propagate(model, out, attention)
        release_free_pages()
        tested, per_user = (tested, {}) if tested else _test(model, final)
        release_free_pages()
        out.write_rows(as_arrays("user", per_user) | _rows(model, final))
        if model.piece.features:
            out.write(partial(write_all_but_rows, model.piece.features))
        version = world.from_leader(lambda: seal_model(run, world.size, model.config.settings()))
        metrics: Metrics = {
            **tested,
            "validation": validation or kept.get("validation", {}),
            "kept_epoch": kept["epoch"],
            "epochs": len(progress.history),
            "training_seconds": sum(record["seconds"] for record in progress.history),
            "ranks": world.size,
            "device": torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu",
            "attention": attention,
            "model": version,
        }
    return metrics
