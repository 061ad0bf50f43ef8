"""Recall against coverage, and recall by depth. What we ran is filled in, and what was published is hollow."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.paper.experiments import BASELINES, RECORDS, Experiment, experiments, scores_of
from dgl_dgcnhn.recommender.report.charts import COLOURS, GREY, STYLE

_PAPERS, _BEST, _VARIANT, _BASELINE = "the paper's model", "our best configs", "its variants", "baselines"
_COLOUR = {_BEST: COLOURS[1], _PAPERS: COLOURS[0], _VARIANT: COLOURS[2], _BASELINE: GREY}
_LABELS = {"dgcn-hn": "8 layers", "10-layers": "10 layers", "lightgcn": "LightGCN", "bpr-mf": "BPR-MF"}
_LABELS |= {"lr-gccf": "LR-GCCF", "symmetric-no-residual": "no residual"}
_LABELS |= {"symmetric-no-residual-last-layer": "no residual, last layer"}
# In points from the marker, where the usual place to its right is taken.
_LABEL_AT = {"best-64": (-5, -3), "best": (5, -8), "symmetric": (-6, -9), "lr-gccf": (-5, -3), "all-three": (5, 0)}
_LABEL_AT |= {"dgcn-hn": (0, 8), "10-layers": (16, -3), "average": (-1, -12), "right": (4, -9)}
_LABEL_AT |= {
    "gowalla/symmetric-no-residual": (-1, 8),
    "gowalla/symmetric+right": (5, -5),
    "gowalla/left+right": (4, -9),
}
_LABEL_AT |= {
    "yelp2018/symmetric-no-residual": (6, -3),
    "yelp2018/left+right": (-1, 10),
    "yelp2018/symmetric+right": (2, -11),
}


@contextmanager
def _picture(path: Path, size: tuple[float, float], colours: dict[str, str]) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE | {"svg.hashsalt": ""}):  # so that the same figures give the same file
        yield (figure := Figure(figsize=size, layout="constrained"))
        keys = [Line2D([], [], color=colour, linewidth=6, label=name) for name, colour in colours.items()]
        for name, fill in (("measured here", "black"), ("published", "white")):
            keys.append(Line2D([], [], color="black", marker="o", markerfacecolor=fill, linestyle="", label=name))
        figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), fontsize=9)
        figure.savefig(path, metadata={"Date": None})


def _kind(name: str) -> str:
    if name.startswith("best"):
        return _BEST
    return _BASELINE if name in BASELINES else _PAPERS if name in ("dgcn-hn", "10-layers") else _VARIANT


def _mark(axes: Axes, name: str, colour: str, ours: list[float] | None, theirs: list[float] | None) -> None:
    """A point is coverage and recall."""
    if ours and theirs:
        axes.plot(*zip(ours, theirs, strict=True), color=colour, linewidth=0.6)
    if theirs:
        axes.plot(*theirs, "o", color=colour, markerfacecolor="white")
    if ours:
        axes.plot(*ours, "o", color=colour, gid=f"{axes.get_title()}/{name}")
    if point := ours or theirs:
        x, y = _LABEL_AT.get(f"{axes.get_title()}/{name}", _LABEL_AT.get(name, (5, -3)))
        label = _LABELS.get(name, name)
        side = "right" if x < 0 else "left"
        axes.annotate(label, (point[0], point[1]), (x, y), textcoords="offset points", size=8, color=colour, ha=side)


def _level(axes: Axes, name: str, recall: float) -> None:
    """For a recall that was published without its coverage."""
    axes.axhline(recall, color=GREY, linestyle=":", linewidth=1)
    axes.annotate(f"published: {name}", (1, recall), (0, 3), textcoords="offset points", fontsize=8, ha="right")


def _against_coverage(axes: Axes, data: str, out: Path) -> None:
    axes.set(title=data, xlabel="Coverage@20", ylabel="Recall@20", xlim=(0, 1))
    holder, record = RECORDS[data]
    _level(axes, f"the best of any model, {holder}", record.recall or 0)
    first: dict[str, Experiment] = {}
    for experiment in (e for e in experiments() if e.data == data and not e.curve):
        first.setdefault(experiment.name, experiment)
    for name, experiment in first.items():
        runs, (recall, _, coverage) = experiment.finished(out), experiment.published
        ours = scores_of(runs).mean(0)[[2, 0]].tolist() if runs else None
        _mark(axes, name, _COLOUR[_kind(name)], ours, [coverage, recall] if coverage and recall else None)
        if name in BASELINES and recall and not coverage and not runs:
            _level(axes, _LABELS[name], recall)


def recall_against_coverage(out: Path) -> None:
    with _picture(out / "recall-coverage.svg", (11, 6), _COLOUR) as figure:
        for at, data in enumerate(RECORDS, 1):
            _against_coverage(figure.add_subplot(1, len(RECORDS), at), data, out)


def recall_by_depth(out: Path) -> None:
    colours = {"dgcn-hn": _COLOUR[_PAPERS], "lightgcn": _COLOUR[_BASELINE]}
    with _picture(
        out / "recall-depth.svg", (7, 4.2), dict(zip(("DGCN-HN", "LightGCN"), colours.values(), strict=True))
    ) as figure:
        axes = figure.add_subplot(title="gowalla", xlabel="layers", ylabel="Recall@20")
        for model, colour in colours.items():
            curve = {e.curve[1]: e for e in experiments() if e.curve and e.curve[0] == model}
            theirs = [e.published.recall or 0 for e in curve.values()]
            ours = {layers: scores_of(runs)[:, 0].mean() for layers, e in curve.items() if (runs := e.finished(out))}
            axes.plot(list(curve), theirs, "o--", color=colour, markerfacecolor="white", linewidth=1)
            axes.plot(list(ours), list(ours.values()), "o-", color=colour, gid=model)
