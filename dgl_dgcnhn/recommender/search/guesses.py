"""Where the search starts, where it may go, and what a point costs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.recommender.climbing import Axis, Choices, Ladder, Point
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.trainer.recipe import LogSize, Recipe, usual_l2
from dgl_dgcnhn.trainer.training.work import ROW_OVERHEAD, step_work

# In the order in which they are tried. L2 and the rate are factors, since their best values follow the depth.
_AXES: dict[str, Axis] = {
    "train.l2": Ladder([2 ** (n * 0.75) for n in range(-3, 10)]),
    "train.user_power": Ladder([0.0, 0.5, 1.0]),
    "train.strength": Ladder([0.0, 0.5, 1.0]),
    "model.layers": Ladder([1, 2, 3, 4, 6, 8]),
    "train.loss": Choices(["softmax", "bpr"]),
    "train.negatives": Ladder([1, 4, 8, 16, 32, 64]),
    "train.epochs": Ladder([1, 2, 4, 8, 12, 18, 28, 56, 112]),
    "model.dim": Ladder([32, 64, 128, 256]),
    "train.lr": Ladder([0.25, 0.5, 1.0, 2.0]),
    "train.attention_gradient": Choices([False, True]),
}
# What to give up, in turn, when time or memory is short.
_SAVINGS = (
    ("train.attention_gradient", False),
    ("model.dim", 64), ("train.epochs", 18), ("train.negatives", 16), ("model.layers", 4), ("train.epochs", 12),
    ("model.layers", 3), ("train.negatives", 8), ("model.layers", 2), ("train.epochs", 8), ("model.dim", 32),
    ("train.epochs", 4), ("model.layers", 1), ("train.epochs", 2), ("train.epochs", 1),
)  # fmt: skip


@dataclass(frozen=True)
class Space:
    users: int
    items: int
    pairs: int  # for training
    stated: Settings
    has_strengths: bool = False

    @property
    def size(self) -> LogSize:
        return LogSize(self.users, self.items, self.pairs)

    @property
    def axes(self) -> dict[str, Axis]:
        has_attention = self.stated.get("model.mixing", "attention") == "attention"
        matters = {"train.attention_gradient": has_attention, "train.strength": self.has_strengths}
        return {key: axis for key, axis in _AXES.items() if key not in self.stated and matters.get(key, True)}

    def guesses(self) -> Iterator[Point]:
        """The first guess, and then ever cheaper ones.

        A sparser graph needs more hops to reach as many items, and fewer pairs need more L2. The hardest negative
        is often a false one in a small catalogue, where softmax is steadier.
        """
        density = self.pairs / self.users / self.items
        point = {
            "train.l2": 2 ** (0.75 * min(max(round(4 - math.log2(self.pairs / 1e5) * 16 / 15), 0), 5)),
            "train.user_power": 0.5,
            "train.strength": 0.0,
            "model.layers": 3 if density > 5e-3 else 4 if density > 1e-3 else 6,
            "train.loss": "softmax" if self.pairs < 400_000 else "bpr",
            "train.negatives": 32,
            "train.epochs": 28,
            "model.dim": 128,
            "train.lr": 1.0,
            "train.attention_gradient": True,
        }
        yield point
        for key, value in _SAVINGS:
            if key in self.axes and value < point[key]:  # type: ignore[operator]
                yield (point := point | {key: value})

    def settings(self, point: Point) -> Settings:
        """Those that the user did not state."""
        plain = {key: value for key, value in point.items() if key not in ("train.l2", "train.lr")}
        # Every step propagates the whole graph, so an epoch is only about five of them; on the largest logs, to spare
        # memory, up to 32.
        batch = min(self.pairs / 5, max(2**22, self.pairs / 32))
        plain["train.batch_size"] = 2 ** max(round(math.log2(batch)), 6)
        config = make_config(plain | self.stated)
        rate = 0.05 * 0.8 ** (config.model.layers - 2) if config.model.residual else 0.05
        scaled = {"train.l2": usual_l2(config) * point["train.l2"], "train.lr": rate * point["train.lr"]}
        settings = plain | {key: float(f"{value:.3g}") for key, value in scaled.items()}
        return {key: value for key, value in settings.items() if key not in self.stated}

    def recipe(self, point: Point) -> Recipe:
        return Recipe.of(make_config(self.settings(point) | self.stated), self.size)

    def steps(self, point: Point) -> int:
        return self.recipe(point).steps

    def work(self, point: Point) -> float:
        """In proportion to a training's time."""
        config = make_config(self.settings(point) | self.stated)
        recipe = Recipe.of(config, self.size)
        rows = step_work(config, recipe, self.users + self.items, self.pairs)
        return recipe.steps * rows * (config.model.dim + ROW_OVERHEAD)
