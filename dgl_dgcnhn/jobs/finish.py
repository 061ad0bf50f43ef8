"""Scores the kept model once, and stores what `recommend`, `export` and `report` need."""

import numpy as np
import torch

from dgl_dgcnhn.distributed.folder import SharedFolder, shared_folder
from dgl_dgcnhn.graph.shard import Embeddings
from dgl_dgcnhn.model.readout import Readout
from dgl_dgcnhn.ranking.evaluation import Evaluator
from dgl_dgcnhn.ranking.metrics import in_groups
from dgl_dgcnhn.ranking.owned import seen_before
from dgl_dgcnhn.ranking.topk import Ranker
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.checkpoints import Progress
from dgl_dgcnhn.store.model import INFO_FILE, LayerRows, ModelInfo, NodeRows, UserRows, Weight, layer_stem
from dgl_dgcnhn.store.rows import Arrays, as_arrays
from dgl_dgcnhn.store.runs import Attention, Metrics, RunFolder
from dgl_dgcnhn.training.local_model import LocalModel


def _note_attention(model: LocalModel, weights: Embeddings, attention: Attention) -> None:
    for ntype, nodes in model.part.nodes.items():
        for group, mask in in_groups(nodes.owned_degree).items():
            sums = model.world.sum(weights[ntype][torch.from_numpy(mask)].double().sum(0))
            if sums.sum() > 0:  # a node's weights add up to one, so this total counts the nodes
                means = dict(zip(model.config.model.norms, (sums / sums.sum()).tolist(), strict=True))
                attention[ntype].setdefault(group, []).append(means)


def _propagate(model: LocalModel, out: SharedFolder, attention: Attention) -> Embeddings:
    """The final embeddings. On the way, it stores the items' inner layers and fills `attention`."""
    base, ids = model.layer_zero(), model.part.nodes["item"].owned_ids
    readout = Readout(base, model.config.model.holistic)
    for layer, (h, weights) in enumerate(model.network.trace(model.shard, base), 1):
        readout.add(h)
        _note_attention(model, weights, attention)
        if layer < model.config.model.layers:
            out.write_rows(as_arrays("item", LayerRows(h["item"].cpu().numpy()), ids), layer_stem(layer))
    return model.checked(readout.embeddings())


def _test(model: LocalModel, final: Embeddings, metrics: Metrics) -> Arrays:
    """Fills in the test metrics, and returns each owned user's own: NaN where it has no test item."""
    world, settings = model.world, model.config.eval
    tester = Evaluator(model.part, "test", (*settings.k, settings.monitor_k), world)
    if not tester.has_users:
        return {}
    ranker = model.ranker(final)
    outcome = tester.rank(ranker, final["user"])
    metrics["test"] = tester.score(outcome)
    metrics["popular"] = tester.score(tester.rank(Ranker(ranker.fallback, ranker.fallback), final["user"]))
    for name, mask in in_groups(tester.degree).items():
        metrics["by_degree"][name] = {"users": sum(world.gather(int(mask.sum())))} | tester.score(outcome, mask)
    per_user = {name: np.full(len(final["user"]), np.nan, np.float32) for name in outcome.per_user}
    for name, values in outcome.per_user.items():
        per_user[name][tester.users] = values.cpu().numpy()
    return per_user


def _rows(model: LocalModel, final: Embeddings) -> Arrays:
    users, items = model.part.nodes["user"], model.part.nodes["item"]
    weight = {name: model.owned(name, x).cpu().numpy() for name, x in model.parameters.items()}
    embedding = {ntype: rows.cpu().numpy() for ntype, rows in final.items()}
    seen = seen_before(model.part, "test")
    arrays = as_arrays("user", UserRows(weight["user"], embedding["user"], users.owned_degree, seen), users.owned_ids)
    arrays |= as_arrays("item", NodeRows(weight["item"], embedding["item"], items.owned_degree), items.owned_ids)
    for name in model.dense:
        arrays |= as_arrays(name, Weight(weight[name]))
    return arrays


@torch.no_grad()
def finish(model: LocalModel, progress: Progress, run: RunFolder) -> Metrics:
    world, kept = model.world, progress.history[(progress.best_epoch or len(progress.history)) - 1]
    metrics = Metrics(
        test={},
        popular={},
        by_degree={},
        validation=kept.get("validation", {}),
        kept_epoch=kept["epoch"],
        epochs=len(progress.history),
        training_seconds=sum(record["seconds"] for record in progress.history),
        ranks=world.size,
        device=torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu",
        attention={ntype: {} for ntype in model.part.nodes},
    )
    with shared_folder(run.model_folder, world) as out:
        final = _propagate(model, out, metrics["attention"])
        out.write_rows(as_arrays("user", _test(model, final, metrics)) | _rows(model, final))
        out.write_record(INFO_FILE, ModelInfo(world.size, model.config.settings()))
    with world.together():
        if world.leads:
            files.write_record(run.metrics_file, metrics)
    return metrics
