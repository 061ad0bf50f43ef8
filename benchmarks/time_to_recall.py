"""The time to a given test recall: the steps that a contender needs, times the time of its step.

DGL's operators and PyTorch Geometric take the same steps as our kernels do, which the tests check. So their steps are
counted on our kernels, and only timed on theirs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import matplotlib
import torch
from matplotlib.figure import Figure

from benchmarks.measure import HELD, NARROW, STOCK, figure, hardware, in_turns, kept, table
from benchmarks.peer import LIGHTGCN, TRIPLES, Peer
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.recommender.report.charts import COLOURS, STYLE
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.trainer.distributed.joining import join
from dgl_dgcnhn.trainer.job import ByDotProduct
from dgl_dgcnhn.trainer.parts import Part
from dgl_dgcnhn.trainer.recipe import LogSize
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.trained import TrainedEmbeddings
from dgl_dgcnhn.trainer.training.trainer import Trainer
from dgl_dgcnhn.trainer.validation.holdout import Holdout

Curve = list[tuple[int, float]]  # steps, and the recall that they give

# 98% of the published recall of LightGCN and of DGCN-HN, on Gowalla.
TARGETS = 0.98 * 0.1830, 0.98 * 0.1892
# All were chosen on Gowalla's validation data. The first are those of `--config gowalla` at 777cfb7.
MINIBATCHES: Settings = {"train.batch_size": 131_072, "train.epochs": 130, "train.lr": 0.004, "train.l2": 0.03}
FEW_STEPS: Settings = {"train.steps_per_epoch": 1}
TUNED_PEER: Settings = LIGHTGCN | TRIPLES | FEW_STEPS
_EPOCHS = 20, 30, 40, 50, 60, 80, 120, 160, 240, 320, 480
_EVALUATIONS = 13  # of the one run on minibatches
_WARM_UP_STEPS = 5
_DRAWN = {
    "automatic": "dgcnhn train",
    "minibatches on DGL's operators": "the same model, by minibatches on DGL's operators",
    "PyTorch Geometric's LightGCN": "PyTorch Geometric's LightGCN",
}


class Contender(NamedTuple):
    steps_of: str  # the curve
    step: Callable[[int], None]


def trainer_of(part: Part, settings: Settings) -> Trainer:
    config = make_config(settings)
    size = LogSize(*part.shape, len(part.nodes["user"].indices))
    return Trainer(LocalModel(part, config, join(config.runtime)), size)


def _training(part: Part, settings: Settings, evaluations: int) -> Iterator[tuple[int, float]]:
    trainer = trainer_of(part, settings)
    test = Holdout.of_part(part, "test", [20], trainer.model.world, repeats=False)
    due = {math.ceil(trainer.total_steps * (n + 1) / evaluations) for n in range(evaluations)}
    for step in range(trainer.total_steps):
        trainer.step(step)
        if step + 1 in due:
            yield step + 1, test.score(test.rank(ByDotProduct(TrainedEmbeddings(trainer.model))))["recall@20"]


def _ever_longer(part: Part, settings: Settings, target: float) -> Curve:
    """Whole runs, each on a schedule of its own length, until one reaches the target."""
    curve: Curve = []
    for epochs in _EPOCHS:
        curve += _training(part, settings | {"train.epochs": epochs}, 1)
        if curve[-1][1] >= target:
            break
    return curve


def curves(part: Part, stated: Settings, out: Path) -> dict[str, Curve]:
    """Nothing here is timed. What is done is kept in `out`."""
    low, high = TARGETS
    measures: dict[str, Callable[[], Curve]] = {
        "automatic": partial(_ever_longer, part, FEW_STEPS | stated, high),
        "quickest": partial(_ever_longer, part, FEW_STEPS | HELD | NARROW | stated, high),
        "minibatches": lambda: list(_training(part, MINIBATCHES | stated, _EVALUATIONS)),
        "peer": partial(_ever_longer, part, TUNED_PEER | stated, low),
    }
    return {name: kept(out / f"{name}.json", measure) for name, measure in measures.items()}


def _contenders(part: Part, stated: Settings) -> dict[str, Contender]:
    def trainer(settings: Settings) -> Trainer:
        return trainer_of(part, settings | stated)

    return {
        "automatic": Contender("automatic", trainer(FEW_STEPS).step),
        "automatic, held, bfloat16": Contender("quickest", trainer(FEW_STEPS | HELD | NARROW).step),
        "minibatches": Contender("minibatches", trainer(MINIBATCHES).step),
        "minibatches on DGL's operators": Contender("minibatches", trainer(MINIBATCHES | STOCK).step),
        "PyTorch Geometric's LightGCN": Contender("peer", Peer(trainer(TUNED_PEER), torch.int32).step),
    }


def steps_to(curve: Curve, target: float) -> int | None:
    """Interpolated, so that no contender pays for the distance between two measurements."""
    if curve[0][1] >= target:
        return curve[0][0]
    for (fewer, below), (more, above) in pairwise(curve):
        if above >= target:
            return round(fewer + (more - fewer) * (target - below) / (above - below))
    return None


def report(found: dict[str, Curve], step_seconds: dict[str, float], targets: Sequence[float]) -> str:
    """Times are also given as multiples of the first contender's."""
    first = next(iter(found))

    def cell(name: str, steps: int | None, target: float) -> str:
        if steps is None:
            return "not reached"
        took = steps * step_seconds[name]
        ours = steps_to(found[first], target)
        ratio = f" ({took / (ours * step_seconds[first]):.1f}x)" if ours else ""
        return f"{steps:,} steps, {took:,.0f} s{ratio}"

    rows = []
    for name, curve in found.items():
        steps, recall = curve[-1]
        cells = [cell(name, steps_to(curve, target), target) for target in targets]
        cells.append(f"{figure(recall)}: {cell(name, steps, targets[-1])}")
        rows.append([name, f"{1e3 * step_seconds[name]:,.0f}", *cells])
    return table(["", "step, ms", *(f"to Recall@20 {figure(target)}" for target in targets), "at its end"], rows)


def draw(found: dict[str, Curve], step_seconds: dict[str, float], path: Path) -> None:
    with matplotlib.rc_context(STYLE | {"svg.hashsalt": ""}):
        picture = Figure(figsize=(6.4, 2.8), layout="constrained")
        axes = picture.subplots()
        for (name, label), colour in zip(_DRAWN.items(), COLOURS, strict=False):
            steps, recall = zip(*found[name], strict=True)
            axes.plot([each * step_seconds[name] for each in steps], recall, "o-", ms=3, color=colour, label=label)
        axes.set(xscale="log", xlabel="seconds of training on 2 CPU cores", ylabel="test Recall@20, Gowalla")
        axes.xaxis.set_major_formatter("{x:g}")
        picture.legend(loc="outside upper center", ncols=3, fontsize=7.5, columnspacing=1, handlelength=1.5)
        picture.savefig(path, metadata={"Date": None})


def time_to_recall(part: Part, stated: Settings, out: Path, rounds: int) -> str:
    found = curves(part, stated, out)
    contenders = _contenders(part, stated)
    for contender in contenders.values():
        for step in range(_WARM_UP_STEPS):
            contender.step(step)
    step_seconds = in_turns({name: partial(each.step, _WARM_UP_STEPS) for name, each in contenders.items()}, rounds)
    by_name = {name: found[each.steps_of] for name, each in contenders.items()}
    draw(by_name, step_seconds, out / "time-to-recall.svg")
    return f"{hardware(join(make_config(stated).runtime).device)}\n\n{report(by_name, step_seconds, TARGETS)}"
