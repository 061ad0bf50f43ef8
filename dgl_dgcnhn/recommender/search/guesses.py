"""Where the search starts, where it may go, and what a point costs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.pairs import WEIGHTS
from dgl_dgcnhn.recommender.climbing import Axis, Choices, Ladder, Point
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.trainer.recipe import LogSize, Recipe, bearable_depth
from dgl_dgcnhn.trainer.settings import ModelConfig
from dgl_dgcnhn.trainer.training.work import ROW_OVERHEAD, step_work

_DEPTHS = [1, 2, 3, 4, 6, 8]
# In the order in which they are tried. L2 and the rate are factors on their automatic values.
_AXES: dict[str, Axis] = {
    "train.l2": Ladder([2 ** (n * 0.75) for n in range(-5, 8)]),
    "train.user_power": Ladder([0.0, 0.5, 1.0]),
    "train.strength": Ladder([0.0, 0.5, 1.0]),
    "model.layers": Ladder(_DEPTHS),
    "train.loss": Choices(["softmax", "bpr"]),
    "train.negatives": Ladder([1, 4, 8, 16, 32, 64]),
    "train.epochs": Ladder([1, 2, 4, 8, 12, 18, 28, 56, 112]),
    "model.dim": Ladder([32, 64, 128, 256]),
    "train.lr": Ladder([0.25, 0.5, 1.0, 2.0]),
    "train.attention_gradient": Choices([False, True]),
}
# These buy accuracy with time. The others suit a kind of log, and so carry over from a sample of it.
_OF_SIZE = ("train.negatives", "train.epochs", "model.dim", "train.attention_gradient")
_DENSE = 32  # pairs of a user. From there on, a step's time is mostly its batch's
_STEPS = 56  # fewer cost more recall than smaller batches do
# What to give up, in turn, when time or memory is short.
_SAVINGS = (
    ("train.attention_gradient", False),
    ("model.dim", 64), ("train.epochs", 18), ("train.negatives", 16), ("model.layers", 4), ("train.epochs", 12),
    ("model.layers", 3), ("train.negatives", 8), ("model.layers", 2), ("train.epochs", 8), ("model.dim", 32),
    ("train.epochs", 4), ("model.layers", 1), ("train.epochs", 2), ("train.epochs", 1),
)  # fmt: skip


@dataclass
class Space:
    size: LogSize
    stated: Settings
    has_strengths: bool = False
    start: Point = field(default_factory=dict)  # where the first guess differs from the usual one
    moves: Mapping[str, Axis | None] = field(default_factory=dict)  # where the search's do; None rules one out

    @staticmethod
    def of(dataset: Dataset, stated: Settings) -> "Space":
        has_strengths = np.ptp(dataset.events["train"].edge_values(WEIGHTS)) > 0
        return Space(LogSize.of(dataset.summary()), stated, has_strengths)

    def on_a_sample(self, sample: Dataset) -> "Space":
        """Returns the space of a sample of its users: small models, and no deeper than the whole log bears."""
        first = next(self.guesses())
        deepest = bearable_depth(ModelConfig(), self.size)
        layers = Ladder(sorted({min(depth, deepest) for depth in _DEPTHS}))
        moves = dict.fromkeys(_OF_SIZE) | {"model.layers": layers}
        start = first | {"model.dim": 64, "train.attention_gradient": False, "train.epochs": 12, "train.negatives": 16}
        return replace(self, size=LogSize.of(sample.summary()), start=start, moves=moves)

    def start_from(self, first: Point, best: Point) -> None:
        """Takes over what a search on a sample found, but not what its first trial gave up to be quick."""
        self.start = {}
        usual = next(self.guesses())
        self.start = {key: best[key] for key in usual if key not in _OF_SIZE and first[key] == usual[key]}

    def _is_open(self, key: str) -> bool:
        has_attention = self.stated.get("model.mixing", "attention") == "attention"
        matters = {"train.attention_gradient": has_attention, "train.strength": self.has_strengths}
        return key not in self.stated and matters.get(key, True)

    @property
    def axes(self) -> dict[str, Axis]:
        return {key: axis for key, axis in {**_AXES, **self.moves}.items() if axis and self._is_open(key)}

    def guesses(self) -> Iterator[Point]:
        """The first guess, and then ever cheaper ones.

        A sparser graph needs more hops to reach as many items, and the hardest negative is often a false one in a
        small catalogue. There, softmax with more L2 is steadier.
        """
        density = self.size.pairs / self.size.users / self.size.items
        layers = 3 if density > 5e-3 else 4 if density > 1e-3 else 6
        is_small = self.size.pairs < 400_000
        point = {
            "train.l2": 2**1.5 if is_small else 1.0,
            "train.user_power": 0.5,
            "train.strength": 0.0,
            "model.layers": bearable_depth(ModelConfig(layers=layers), self.size),
            "train.loss": "softmax" if is_small else "bpr",
            "train.negatives": 32,
            "train.epochs": 28,
            "model.dim": 128,
            "train.lr": 1.0,
            "train.attention_gradient": True,
        } | self.start
        yield point
        for key, value in _SAVINGS:
            if self._is_open(key) and self.work(point | {key: value}) < self.work(point):
                yield (point := point | {key: value})

    @property
    def cheapest(self) -> Point:
        return list(self.guesses())[-1]

    def longer(self, point: Point) -> list[Point]:
        """Returns that point with more epochs and no fewer steps, the longest first."""
        epochs = point["train.epochs"]
        more = range(min(2 * epochs, _STEPS), epochs, -1) if self._is_open("train.epochs") else ()
        points = (point | {"train.epochs": each} for each in more)
        return [each for each in points if self.steps(each) >= self.steps(point)]

    def values(self, point: Point) -> int:
        """Returns the size of its tables."""
        return (self.size.users + self.size.items) * (point | self.stated)["model.dim"]

    def settings(self, point: Point) -> Settings:
        """Those that the user did not state."""
        plain = {key: value for key, value in point.items() if key not in ("train.l2", "train.lr")}
        if "train.batch_size" not in self.stated:
            epochs = make_config(plain | self.stated).train.epochs or 1
            plain["train.steps_per_epoch"] = min(max(_STEPS // epochs, 2), 7 if self.size.degree >= _DENSE else 5)
        automatic = {"train.batch_size": None, "train.l2": None, "train.lr": None}
        usual = Recipe.of(make_config(plain | self.stated | automatic), self.size)
        scaled = {"train.l2": usual.l2 * point["train.l2"], "train.lr": usual.lr * point["train.lr"]}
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
        rows = step_work(config, recipe, self.size.users + self.size.items, self.size.pairs)
        return recipe.steps * rows * (config.model.dim + ROW_OVERHEAD)
