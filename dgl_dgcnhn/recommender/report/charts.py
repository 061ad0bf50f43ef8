"""The report's charts, as inline SVG. Runs are told apart by colour and number; the page holds their names."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dgl_dgcnhn.data.summary import Summary
from dgl_dgcnhn.recommender.records.runs import Metrics
from dgl_dgcnhn.recommender.records.search import Plan
from dgl_dgcnhn.recommender.report.examples import Example
from dgl_dgcnhn.recommender.search.presets.baselines import POPULAR
from dgl_dgcnhn.recommender.settings import Config
from dgl_dgcnhn.trainer.run_folder import Epoch
from dgl_dgcnhn.trainer.validation.metrics import DEGREE_GROUPS

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GREY = "#666666"
_MARKERS = "x+s^Dv*"
STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Run:
    number: int
    name: str
    config: Config
    summary: Summary
    fingerprint: str
    history: list[Epoch]
    metrics: Metrics
    plan: Plan | None  # if `fit` made it
    examples: list[Example]
    similar: dict[str, list[str]]
    notes: list[str]  # of what its search or its verdict had to do without

    @property
    def searched(self) -> list[str]:
        """The settings that the trials of its `fit` set, or differ in."""
        first, *others = self.plan.trials if self.plan else []
        return [
            key
            for key, x in first.settings.items()
            if key in first.point or any(other.settings.get(key) != x for other in others)
        ]

    @property
    def colour(self) -> str:
        return COLOURS[(self.number - 1) % len(COLOURS)]


def _chart(x_label: str, y_label: str, draw: Callable[[Axes], None], counts: bool = False) -> str:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(5.2, 3.5), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=x_label, ylabel=y_label)
        if counts:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside upper center", ncols=3, fontsize=8)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def loss_curves(runs: Sequence[Run]) -> str:
    def draw(axes: Axes) -> None:
        for run in runs:
            points = [(record["epoch"], record["loss"]) for record in run.history]
            axes.plot(
                *zip(*points, strict=True),
                ".-" if len(points) < 20 else "-",
                color=run.colour,
                label=f"run {run.number}",
            )
        axes.set_ylim(bottom=0)

    return _chart("epoch", "training loss", draw, counts=True)


def validation_curves(runs: Sequence[Run], metric: str) -> str | None:
    curves = [
        (run, [(r["epoch"], r["validation"][metric]) for r in run.history if metric in r.get("validation", {})])
        for run in runs
    ]

    def draw(axes: Axes) -> None:
        for run, points in curves:
            if points:
                axes.plot(*zip(*points, strict=True), ".-", color=run.colour, label=f"run {run.number}")

    return _chart("epoch", f"validation {metric}", draw, counts=True) if any(points for _, points in curves) else None


def gains(run: Run, metric: str) -> str:
    def draw(axes: Axes) -> None:
        baselines = run.metrics["comparison"]["baselines"]
        for place, each in enumerate(baselines.values()):
            axes.plot(each["gain"][metric], [place] * 2, color=run.colour, linewidth=2)
            axes.plot(run.metrics["test"][metric] - each["test"][metric], place, "o", color=run.colour)
        axes.axvline(0, color=GREY, linewidth=1)
        axes.set_yticks(range(len(baselines)), list(baselines))
        axes.set_ylim(len(baselines) - 0.5, -0.5)

    return _chart(f"the model's {metric} less the baseline's", "", draw)


def search(run: Run, plan: Plan) -> str:
    def draw(axes: Axes) -> None:
        points = {trial.number + 1: trial.score for trial in plan.trials if trial.score is not None}
        axes.plot(list(points), list(points.values()), "o", color=run.colour, label="trials")
        for trial in (trial for trial in plan.trials if trial.number == plan.results["winner"]):
            axes.plot(
                trial.number + 1, trial.score or 0, "o", markersize=13, fillstyle="none", color="black", label="taken"
            )
        best = max(plan.results["baseline_scores"], key=plan.results["baseline_scores"].__getitem__)
        axes.axhline(plan.results["baseline_scores"][best], color=GREY, linestyle="--", label=best)

    return _chart("trial", "validation score", draw, counts=True)


def accuracy_against_coverage(runs: Sequence[Run], k: int) -> str:
    def draw(axes: Axes) -> None:
        names = f"coverage@{k}", f"recall@{k}"
        markers: dict[str, str] = {}
        for run in runs:
            axes.plot(*(run.metrics["test"][x] for x in names), "o", color=run.colour, label=f"run {run.number}")
            compared = run.metrics["comparison"]["baselines"] if "comparison" in run.metrics else {}
            rivals = {POPULAR: run.metrics["popular"]} | {name: each["test"] for name, each in compared.items()}
            for name, scores in rivals.items():
                label = None if name in markers else name
                marker = markers.setdefault(name, _MARKERS[len(markers) % len(_MARKERS)])
                axes.plot(*(scores[x] for x in names), marker, color=GREY, fillstyle="none", label=label)
        axes.set(xlim=(0, 1.15 * axes.get_xlim()[1]), ylim=(0, 1.15 * axes.get_ylim()[1]))

    return _chart(f"coverage@{k}", f"recall@{k}", draw)


def by_degree(runs: Sequence[Run], metric: str) -> str:
    def draw(axes: Axes) -> None:
        width = 0.8 / len(runs)
        names = list(runs[0].metrics["by_degree"])
        for place, run in enumerate(runs):
            heights = [run.metrics["by_degree"][name].get(metric, 0) for name in names]
            positions = [group - 0.4 + (place + 0.5) * width for group in range(len(names))]
            axes.bar(positions, heights, width * 0.92, color=run.colour, label=f"run {run.number}")
        axes.set_xticks(range(len(names)), names)
        axes.grid(axis="x", visible=False)

    return _chart("training interactions of the user", metric, draw)


def attention(run: Run) -> str | None:
    norms = run.config.model.norms
    groups = run.metrics["attention"]
    if len(norms) < 2 or not run.config.model.layers:
        return None

    def draw(axes: Axes) -> None:
        for ntype, style in (("user", ".-"), ("item", ".--")):
            for name, layers in groups[ntype].items():
                shade = ("#9ecae1", "#4292c6", "#08306b")[list(DEGREE_GROUPS).index(name)]
                weights = [layer[norms[0]] for layer in layers]
                axes.plot(range(1, len(layers) + 1), weights, style, color=shade, label=f"{ntype}s of degree {name}")
        axes.ticklabel_format(axis="y", useOffset=False)

    return _chart("layer", f"mean weight of {norms[0]} normalization", draw, counts=True)
