"""Scores the kept model once, and stores what `recommend`, `export` and `report` need."""

from typing import Any

import numpy as np
import torch

from dgl_dgcnhn import storage
from dgl_dgcnhn.graph.shard import Embeddings
from dgl_dgcnhn.ranking.metrics import in_groups
from dgl_dgcnhn.runs import RunFolder
from dgl_dgcnhn.training.checkpoints import Progress, shared_folder
from dgl_dgcnhn.training.evaluation import Evaluator, seen_before
from dgl_dgcnhn.training.trainer import Trainer


def _attention(trainer: Trainer) -> dict[str, Any]:
    """{node type: {degree group: for each layer, the mean weight of each normalization}}"""
    world, model = trainer.world, trainer.config.model
    masks = {
        (ntype, group): torch.from_numpy(mask).to(world.device)
        for ntype, nodes in trainer.part.nodes.items()
        for group, mask in in_groups(nodes.owned_degree).items()
    }
    result: dict[str, Any] = {ntype: {} for ntype in trainer.part.nodes}
    for weights in trainer.network.attention(trainer.shard, trainer.tables()):
        for (ntype, group), mask in masks.items():
            sums = world.sum(weights[ntype][mask].double().sum(0))
            if sums.sum() > 0:  # a node's weights add up to one, so this total counts the nodes
                result[ntype].setdefault(group, []).append(
                    dict(zip(model.norms, (sums / sums.sum()).tolist(), strict=True))
                )
    return result


def _test(trainer: Trainer, final: Embeddings) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The test metrics, and each owned user's own recall and NDCG, NaN where it has no test item."""
    world, settings = trainer.world, trainer.config.eval
    tester = Evaluator(trainer.part, "test", (*settings.k, settings.monitor_k), world)
    if not tester.has_users:
        return {"test": {}, "popular": {}, "by_degree": {}}, {}
    lists = tester.lists(final)
    groups = {
        name: {"users": sum(world.gather(int(mask.sum())))} | tester.score(lists, mask)
        for name, mask in in_groups(tester.degree).items()
    }
    per_user = {}
    for name, values in tester.per_user(lists).items():
        per_user[f"user.{name}"] = np.full(len(final["user"]), np.nan, np.float32)
        per_user[f"user.{name}"][tester.users] = values.cpu().numpy()
    return {"test": tester.score(lists), "popular": tester.score(tester.popular_lists), "by_degree": groups}, per_user


@torch.no_grad()
def finish(trainer: Trainer, progress: Progress, run: RunFolder) -> dict[str, Any]:
    world, part, config = trainer.world, trainer.part, trainer.config
    trainer.optimizer.state.clear()
    attention, final = _attention(trainer), trainer.embeddings()
    scores, arrays = _test(trainer, final)
    kept = progress.history[(progress.best_epoch or len(progress.history)) - 1]
    metrics = scores | {
        "validation": kept.get("validation", {}),
        "kept_epoch": kept["epoch"],
        "epochs": len(progress.history),
        "training_seconds": sum(record["seconds"] for record in progress.history),
        "ranks": world.size,
        "device": torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu",
        "attention": attention,
    }

    seen = seen_before(part, "test")
    arrays |= {"user.seen_indptr": seen.indptr.astype(np.int64), "user.seen_items": seen.indices.astype(np.int32)}
    arrays |= {f"{name}.weight": trainer.owned(name, x).cpu().numpy() for name, x in trainer.parameters.items()}
    for ntype, nodes in part.nodes.items():
        fields = {"ids": nodes.owned_ids, "degree": nodes.owned_degree, "embedding": final[ntype].cpu().numpy()}
        arrays |= {f"{ntype}.{name}": values for name, values in fields.items()}
    with shared_folder(run.model, world) as write:
        write("rows", arrays, model={"ranks": world.size, "settings": config.settings()})
        # Fold-in runs a new user's layers against these.
        for layer, h in enumerate(trainer.network.walk(trainer.shard, trainer.tables(), stop=-1), 1):
            write(f"layer{layer}", {"item.ids": arrays["item.ids"], "item.rows": h["item"].cpu().numpy()})
    with world.together():
        if world.leads:
            storage.write_json(run.metrics_file, metrics)
    return metrics
