"""Our figures beside the published ones, as Markdown."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import figure, table
from benchmarks.paper.experiments import DEPTH, METRICS, SECTIONS, Experiment, experiments, scores_of
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.recommender.evaluation.compare import resampled_means
from dgl_dgcnhn.recommender.model.model import Model
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.settings import Config
from dgl_dgcnhn.recommender.terms.blend import Blend
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.trainer.validation.holdout import Holdout
from dgl_dgcnhn.trainer.validation.metrics import in_groups


def embeddings_recall(data: Path, runs: list[FinishedRun]) -> float:
    """The mean on the test split, without the blend's other terms."""
    dataset, cpu = read_dataset(data, runs[0].config.data), torch.device("cpu")
    test = Holdout.of_dataset(dataset, dataset.test, [20], cpu)
    recalls = []
    log = TrainingLog.of(dataset, cpu)
    for run in runs:
        recalls.append(test.score(test.rank(Model.fit(log, run.model.embeddings, Config())))[METRICS[0]])
    return float(np.mean(recalls))


def _row(experiment: Experiment, data: Path, runs: list[FinishedRun]) -> dict[str, str]:
    scores, published, config = scores_of(runs), experiment.published, runs[0].config
    recalls = scores[:, 0]
    return {
        "experiment": experiment.key,
        "ours: Recall / NDCG / Coverage@20": " / ".join(map(figure, scores.mean(0))),
        "recall's range": f"{figure(recalls.min())} to {figure(recalls.max())}" if len(runs) > 1 else "",
        "the embeddings' own recall": "" if config.blend == Blend.of({}) else figure(embeddings_recall(data, runs)),
        "published": " / ".join("-" if value is None else figure(value) for value in published),
        "recall against it": f"{recalls.mean() / published.recall - 1:+.1%}" if published.recall else "",
        "layers": str(config.model.layers) if experiment.section == DEPTH else "",
        "steps": f"{runs[0].history()[-1]['step']:,}",
        "messages": config.runtime.precision,
        "seeds": ", ".join(str(run.config.train.seed) for run in runs),
    }


def _section(title: str, datasets: Path, out: Path) -> str:
    runs = [(e, e.finished(out)) for e in experiments() if e.section == title]
    rows = [_row(e, datasets / e.data, done) for e, done in runs if done]
    header = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    text = table(header, [[row[name] for name in header] for row in rows]) if rows else ""
    return f"## {title}\n\n{text}\nNot run: {', '.join(e.key for e, done in runs if not done) or 'none'}.\n"


def gain_intervals(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """[resamples, 2]: the absolute and the relative gain in mean recall, over paired bootstrap samples of users."""
    means = resampled_means(np.stack([ours, theirs], 1))
    return np.stack([means[:, 0] - means[:, 1], means[:, 0] / means[:, 1] - 1], 1)


def _degree_groups(out: Path, key: str) -> str:
    by_key = {e.key: e for e in experiments()}
    models = [by_key[name].finished(out) for name in (key, f"{by_key[key].data}/lightgcn")]
    if not all(models):
        return f"{key}: not run.\n"
    users = np.arange(models[0][0].summary["users"])
    ours, theirs = (np.mean([run.model.user_metric("recall@20").take(users) for run in runs], 0) for runs in models)
    rows, samples = [], []

    def cells(gain: np.ndarray, sample: np.ndarray) -> list[str]:
        (absolute, relative), (low, high) = gain, np.quantile(sample, [0.025, 0.975], axis=0)
        return [f"{absolute:+.4f} [{low[0]:+.4f}, {high[0]:+.4f}]", f"{relative:+.1%} [{low[1]:+.1%}, {high[1]:+.1%}]"]

    gains = []
    for group, mask in in_groups(models[0][0].model.embeddings.users.degree.take(users)).items():
        a, b = ours[mask & ~np.isnan(ours)], theirs[mask & ~np.isnan(ours)]
        if len(a):
            samples.append(gain_intervals(a, b))
            gains.append(np.array([a.mean() - b.mean(), a.mean() / b.mean() - 1]))
            rows.append([group, f"{len(a):,}", f"{b.mean():.4f}", f"{a.mean():.4f}", *cells(gains[-1], samples[-1])])
    rows.append(["first less last", "", "", "", *cells(gains[0] - gains[-1], samples[0] - samples[-1])])
    header = "interactions", "users", "LightGCN", key, "absolute gain [95%]", "relative gain [95%]"
    return table(header, rows)


def page(datasets: Path, out: Path) -> str:
    groups = [_degree_groups(out, key) for key in ("gowalla/dgcn-hn", "gowalla/10-layers")]
    return "\n".join(
        [*(_section(title, datasets, out) for title in SECTIONS), "## Recall@20 by user degree\n", *groups]
    )
