"""Runs the paper's experiments, and writes our figures beside the published ones. Run it again to continue."""

import argparse
import fnmatch
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import dgl_dgcnhn
from benchmarks.measure import figure, table
from dgl_dgcnhn.common.progress import log, logging_to_stderr
from dgl_dgcnhn.config import BlendConfig, Settings
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.jobs.settings import parse_assignments
from dgl_dgcnhn.ranking.holdout import Holdout
from dgl_dgcnhn.ranking.metrics import in_groups
from dgl_dgcnhn.ranking.scorers import DotProduct
from dgl_dgcnhn.ranking.verdict import resampled_means
from dgl_dgcnhn.serving.served import Served
from dgl_dgcnhn.store.published import FinishedRun

METRICS = ("recall@20", "ndcg@20", "coverage@20")

# Recall / NDCG / Coverage@20 as published (DLP-KDD 2021, Tables 3 to 5, Figures 4 and 5). "-" is not published.
# The best configs stand beside the best published recall: SaD's on Gowalla, and AFGCL's on Yelp2018.
MAIN = {
    "gowalla": {
        "": ".1892 / - / .4968",
        "10-layers": ".1905 / .1606 / .591",
        "lightgcn": ".1830 / .1554 / .432",
        "best": ".1969 / .1652 / -",
        "best-64": ".1969 / .1652 / -",
        "bpr-mf": ".1291 / .1109 / -",
        "lr-gccf": "",
    },
    "yelp2018": {
        "": ".0695 / - / .3745",
        "10-layers": ".0710 / .0584 / -",
        "lightgcn": ".0649 / .0530 / -",
        "best": ".0752 / .0624 / -",
        "best-64": ".0752 / .0624 / -",
        "bpr-mf": ".0433 / .0354 / -",
        "lr-gccf": "",
    },
    "amazon-book": {"": ".0505 / .0393 / -", "lightgcn": ".0411 / .0315 / -", "bpr-mf": ".0250 / .0196 / -"},
}
BASELINES = ("lightgcn", "bpr-mf", "lr-gccf")  # their configs serve every data set

_SYMMETRIC = {"model.norms": "symmetric"}
# Without the residual's amplification, a model needs LightGCN's rate and L2.
_NO_RESIDUAL = _SYMMETRIC | {"model.residual": False, "train.lr": 0.05, "train.l2": None, "train.damping": 0}
# The settings, and the published Recall and Coverage@20 on Gowalla and on Yelp2018.
VARIANTS: dict[str, tuple[Settings, str, str]] = {
    "left": ({"model.norms": "left"}, ".1670 .7230", ".0662 .6311"),
    "symmetric": (_SYMMETRIC, ".1855 .2971", ".0680 .2254"),
    "right": ({"model.norms": "right"}, ".1578 .1037", ".0599 .1182"),
    "left+right": ({"model.norms": "left,right"}, ".1647 .4416", ".0526 .2694"),
    "symmetric+right": ({"model.norms": "symmetric,right"}, ".1702 .2169", ".0523 .1743"),
    "all-three": ({"model.norms": "left,symmetric,right"}, ".1744 .3500", ".0541 .2407"),
    "average": ({"model.mixing": "average"}, ".1882 .4814", ".0687 .3673"),
    "symmetric-no-residual": (_NO_RESIDUAL, ".1693 .1720", ".0614 .1964"),
    "symmetric-no-residual-last-layer": (_NO_RESIDUAL | {"model.holistic": False}, ".1175 .0406", ".0387 .0184"),
    "learned": ({"model.mixing": "learned"}, "", ""),
}
DEPTHS = {
    "gowalla": (".1743", ".1766", ".1804", ".1842", ".1859", ".1873", ".1888", ".1892"),
    "lightgcn": (".1755", ".1785", ".1830", ".1819", ".1801", ".1769", ".1737", ".1692"),
}


@dataclass(frozen=True)
class Experiment:
    section: str
    data: str
    name: str
    config: str
    published: str
    settings: Settings = field(default_factory=dict)

    @property
    def key(self) -> str:
        return f"{self.data}/{self.name}"


def experiments() -> Iterator[Experiment]:
    for data, rows in MAIN.items():
        for name, published in rows.items():
            config = name if name in BASELINES else f"{data}-{name}".rstrip("-")
            yield Experiment("Main table", data, name or "dgcn-hn", config, published)
    for name, (settings, *figures) in VARIANTS.items():
        for data, published in zip(("gowalla", "yelp2018"), figures, strict=True):
            yield Experiment(
                "Normalizations and removals", data, name, data, published.replace(" ", " / - / "), settings
            )
    for config, recalls in DEPTHS.items():
        for layers, recall in enumerate(recalls, 1):
            # A shallower residual model amplifies less, so its rate rises as its automatic L2 falls.
            scaled = {"train.l2": None, "train.lr": 0.006 * 1.4 ** (8 - layers)} if config == "gowalla" else {}
            name = f"{'dgcn-hn' if config == 'gowalla' else config}-depth-{layers}"
            yield Experiment("Depth", "gowalla", name, config, f"{recall} / - / -", {"model.layers": layers} | scaled)


def _finished(out: Path, key: str) -> list[FinishedRun]:
    return [FinishedRun(file.parent) for file in sorted((out / key).glob("seed-*/metrics.json"))]


def embeddings_recall(data: Path, run: FinishedRun) -> float:
    """On the test split, without the blend's other terms."""
    dataset, served = read_dataset(data, run.config.data), Served(run, cpu := torch.device("cpu"))
    tester = Holdout.of(dataset, dataset.test).evaluator([20], cpu)
    ranker = served.facts.ranker(BlendConfig(), DotProduct.of(served.item_vectors))
    return tester.score(tester.rank(ranker, served.users(tester.users).vectors))[METRICS[0]]


def _row(experiment: Experiment, data: Path, runs: list[FinishedRun]) -> dict[str, str]:
    scores = np.array([[run.metrics()["test"][name] for name in METRICS] for run in runs])
    recalls, published, config = scores[:, 0], experiment.published, runs[0].config
    alone = [embeddings_recall(data, run) for run in runs] if config.blend.neighbours else []
    return {
        "experiment": experiment.key,
        "ours: Recall / NDCG / Coverage@20": " / ".join(map(figure, scores.mean(0))),
        "recall's range": f"{figure(recalls.min())} to {figure(recalls.max())}" if len(runs) > 1 else "",
        "the embeddings' own recall": figure(sum(alone) / len(alone)) if alone else "",
        "published": published,
        "recall against it": f"{recalls.mean() / float(published.split()[0]) - 1:+.1%}" if published else "",
        "steps": f"{runs[0].history()[-1]['step']:,}",
        "messages": config.runtime.precision,
        "seeds": ", ".join(str(run.config.train.seed) for run in runs),
    }


def _section(title: str, datasets: Path, out: Path) -> str:
    runs = [(e, _finished(out, e.key)) for e in experiments() if e.section == title]
    rows = [_row(e, datasets / e.data, done) for e, done in runs if done]
    text = table(list(rows[0]), [list(row.values()) for row in rows]) if rows else ""
    return f"## {title}\n\n{text}\nNot run: {', '.join(e.key for e, done in runs if not done) or 'none'}.\n"


def gain_intervals(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """[resamples, 2]: the absolute and the relative gain in mean recall, over paired bootstrap samples of users."""
    means = resampled_means(np.stack([ours, theirs], 1))
    return np.stack([means[:, 0] - means[:, 1], means[:, 0] / means[:, 1] - 1], 1)


def _degree_groups(out: Path, key: str) -> str:
    data = key.partition("/")[0]
    models = [_finished(out, key), _finished(out, f"{data}/lightgcn")]
    if not all(models):
        return f"{key}: not run.\n"
    users = np.arange(models[0][0].summary["users"])
    ours, theirs = (np.mean([run.model.user_metric("recall@20").take(users) for run in runs], 0) for runs in models)
    rows, samples = [], []

    def cells(gain: np.ndarray, sample: np.ndarray) -> list[str]:
        (absolute, relative), (low, high) = gain, np.quantile(sample, [0.025, 0.975], axis=0)
        return [f"{absolute:+.4f} [{low[0]:+.4f}, {high[0]:+.4f}]", f"{relative:+.1%} [{low[1]:+.1%}, {high[1]:+.1%}]"]

    gains = []
    for group, mask in in_groups(models[0][0].model.users.degree.take(users)).items():
        a, b = ours[mask & ~np.isnan(ours)], theirs[mask & ~np.isnan(ours)]
        if len(a):
            samples.append(gain_intervals(a, b))
            gains.append(np.array([a.mean() - b.mean(), a.mean() / b.mean() - 1]))
            rows.append([group, f"{len(a):,}", f"{b.mean():.4f}", f"{a.mean():.4f}", *cells(gains[-1], samples[-1])])
    rows.append(["first less last", "", "", "", *cells(gains[0] - gains[-1], samples[0] - samples[-1])])
    header = "interactions", "users", "LightGCN", key, "absolute gain [95%]", "relative gain [95%]"
    return table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "datasets", type=Path, help="holds gowalla/, yelp2018/ or amazon-book/; absent ones are skipped"
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--only", nargs="*", default=["*"], metavar="PATTERN", help="as in 'gowalla/*'; none: only report"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    chosen = [e for pattern in options.only for e in experiments() if fnmatch.fnmatch(e.key, pattern)]
    if options.only and not any((options.datasets / e.data).exists() for e in chosen):
        parser.error(f"no experiment matches --only and has its data in {options.datasets}")
    with logging_to_stderr(logging.INFO):
        for experiment, seed in ((e, seed) for e in chosen for seed in options.seeds):
            data, run = options.datasets / experiment.data, options.out / experiment.key / f"seed-{seed}"
            if data.exists() and not (run / "metrics.json").exists():
                log.info("== %s, seed %d", experiment.key, seed)
                settings = experiment.settings | {"train.seed": seed} | parse_assignments(options.set)
                dgl_dgcnhn.train(data, run, config=experiment.config, settings=settings, resume=run.exists())
    sections = [
        _section(title, options.datasets, options.out) for title in dict.fromkeys(e.section for e in experiments())
    ]
    groups = [_degree_groups(options.out, key) for key in ("gowalla/dgcn-hn", "gowalla/10-layers")]
    page = "\n".join([*sections, "## Recall@20 by user degree\n", *groups])
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.md").write_text(page)
    print(page)


if __name__ == "__main__":
    main()
