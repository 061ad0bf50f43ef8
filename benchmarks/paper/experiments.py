"""What to run, and what was published for it (DLP-KDD 2021, Tables 3 to 5, Figures 4 and 5)."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.trainer.settings import NORMS

METRICS = ("recall@20", "ndcg@20", "coverage@20")
MAIN, NORMALIZATIONS, REMOVALS, DEPTH = SECTIONS = "Main table", "Normalizations", "Removals", "Depth"
BASELINES = ("lightgcn", "bpr-mf", "lr-gccf")  # their configs serve every data set


class Published(NamedTuple):
    recall: float | None = None
    ndcg: float | None = None
    coverage: float | None = None


# The best published recall of any model, which the best configs stand beside.
RECORDS = {"gowalla": ("SaD", Published(0.1969, 0.1652)), "yelp2018": ("AFGCL", Published(0.0752, 0.0624))}

_MAIN = {
    "gowalla": {
        "best": RECORDS["gowalla"][1],
        "best-64": RECORDS["gowalla"][1],
        "dgcn-hn": Published(0.1892, None, 0.4968),
        "10-layers": Published(0.1905, 0.1606, 0.591),
        "lightgcn": Published(0.1830, 0.1554, 0.432),
        "bpr-mf": Published(0.1291, 0.1109),
        "lr-gccf": Published(),
    },
    "yelp2018": {
        "best": RECORDS["yelp2018"][1],
        "best-64": RECORDS["yelp2018"][1],
        "dgcn-hn": Published(0.0695, None, 0.3745),
        "10-layers": Published(0.0710, 0.0584),
        "lightgcn": Published(0.0649, 0.0530),
        "bpr-mf": Published(0.0433, 0.0354),
        "lr-gccf": Published(),
    },
    "amazon-book": {
        "dgcn-hn": Published(0.0505, 0.0393),
        "lightgcn": Published(0.0411, 0.0315),
        "bpr-mf": Published(0.0250, 0.0196),
    },
}

# Recall and Coverage@20 on Gowalla and on Yelp2018. Each removal adds to those above it.
_VARIANTS: dict[str, dict[str, tuple[tuple[float | None, float | None], ...]]] = {
    NORMALIZATIONS: {
        "dgcn-hn": ((0.1892, 0.4968), (0.0695, 0.3745)),
        "left": ((0.1670, 0.7230), (0.0662, 0.6311)),
        "symmetric": ((0.1855, 0.2971), (0.0680, 0.2254)),
        "right": ((0.1578, 0.1037), (0.0599, 0.1182)),
        "left+right": ((0.1647, 0.4416), (0.0526, 0.2694)),
        "symmetric+right": ((0.1702, 0.2169), (0.0523, 0.1743)),
        "all-three": ((0.1744, 0.3500), (0.0541, 0.2407)),
        "learned": ((None, None), (None, None)),
    },
    REMOVALS: {
        "average": ((0.1882, 0.4814), (0.0687, 0.3673)),
        "symmetric": ((0.1851, 0.2863), (0.0676, 0.2204)),
        "symmetric-no-residual": ((0.1693, 0.1720), (0.0614, 0.1964)),
        "symmetric-no-residual-last-layer": ((0.1175, 0.0406), (0.0387, 0.0184)),
    },
}
_DEPTHS = {
    "dgcn-hn": (0.1743, 0.1766, 0.1804, 0.1842, 0.1859, 0.1873, 0.1888, 0.1892),
    "lightgcn": (0.1755, 0.1785, 0.1830, 0.1819, 0.1801, 0.1769, 0.1737, 0.1692),
}
# These depths are experiments of other sections.
_SAME_AS = {("dgcn-hn", 8): "dgcn-hn", ("lightgcn", 3): "lightgcn", ("lightgcn", 8): "symmetric-no-residual"}


# Without the residual, a model gains from as many steps as LightGCN's config has.
_NO_RESIDUAL: Settings = {
    "model.norms": "symmetric",
    "model.residual": False,
    "train.steps_per_epoch": 1,
    "train.epochs": 240,
}
# On top of the data set's config. The rate, L2 and damping are the automatic ones.
_SETTINGS: dict[str, Settings] = {
    **{name: {"model.norms": name} for name in NORMS},
    "left+right": {"model.norms": "left,right"},
    "symmetric+right": {"model.norms": "symmetric,right"},
    "all-three": {"model.norms": "left,symmetric,right"},
    "learned": {"model.mixing": "learned"},
    "average": {"model.mixing": "average"},
    "symmetric-no-residual": _NO_RESIDUAL,
    "symmetric-no-residual-last-layer": _NO_RESIDUAL | {"model.holistic": False},
}


@dataclass(frozen=True)
class Experiment:
    """Experiments with the same key share their runs."""

    section: str
    data: str
    name: str
    published: Published
    config: str
    settings: Settings = field(default_factory=dict)
    curve: tuple[str, int] | None = None  # under DEPTH, the model and its layers

    @property
    def key(self) -> str:
        return f"{self.data}/{self.name}"

    def folder(self, out: Path, seed: int) -> Path:
        return out / self.key / f"seed-{seed}"

    def finished(self, out: Path) -> list[FinishedRun]:
        return [FinishedRun(file.parent) for file in sorted((out / self.key).glob("seed-*/metrics.json"))]


def scores_of(runs: list[FinishedRun]) -> np.ndarray:
    """[runs, METRICS], on the test split."""
    return np.array([[run.metrics()["test"][name] for name in METRICS] for run in runs])


def _recipe(data: str, name: str) -> tuple[str, Settings]:
    if name == "dgcn-hn" or name in _SETTINGS:
        return data, _SETTINGS.get(name, {})
    return name if name in BASELINES else f"{data}-{name}", {}


def experiments() -> Iterator[Experiment]:
    for data, rows in _MAIN.items():
        for name, published in rows.items():
            yield Experiment(MAIN, data, name, published, *_recipe(data, name))
    for section, variants in _VARIANTS.items():
        for at, data in enumerate(RECORDS):
            for name, figures in variants.items():
                recall, coverage = figures[at]
                yield Experiment(section, data, name, Published(recall, None, coverage), *_recipe(data, name))
    for model, recalls in _DEPTHS.items():
        for layers, recall in enumerate(recalls, 1):
            same = _SAME_AS.get((model, layers))
            config, settings = _recipe("gowalla", same or model)
            name, settings = (same, settings) if same else (f"{model}-depth-{layers}", {"model.layers": layers})
            yield Experiment(DEPTH, "gowalla", name, Published(recall), config, settings, (model, layers))
