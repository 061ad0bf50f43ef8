"""Chooses the batch, the rate, the schedule and the length of a training, from its log and its depth.

Every step propagates the whole graph, so few steps with large batches are quickest. docs/training.md has the reasons.
"""

import math
from dataclasses import asdict, dataclass
from typing import NamedTuple, TypeVar

from dgl_dgcnhn.common.settings import LARGEST, Settings
from dgl_dgcnhn.data.summary import Summary
from dgl_dgcnhn.trainer.settings import ModelConfig, Schedule, TrainerConfig

ConfigT = TypeVar("ConfigT", bound=TrainerConfig)

MOST_STEPS = 240
_FEWEST_STEPS = 120
_STEPS_FOR_A_DEGREE = 5
_USUAL_DEGREE = 27
_LEAST_L2 = 0.001
_MOST_POSITIVES = 16
_NEGATIVES_FOR_A_POSITIVE = 3
_LONGEST = 10  # times the usual steps, at a low stated rate
_VALIDATIONS = 4
_BEARABLE_HUB_GAIN = 3.3
_DEEPEST = 70  # past which the scores overflow anyway
# A user's gradient is in proportion to 1 / users, so Adam's usual epsilon would stop a large log from learning.
_EPSILON_OF_ONE_USER = 1e-6
# What a stated batch size goes with: minibatches of independent triples, under Adam as it is commonly set.
_FOR_A_STATED_BATCH: Settings = {
    "epochs": 200, "positives": 1, "rivals": 1, "lr": 0.004, "schedule": "cosine", "beta1": 0.9, "beta2": 0.95,
    "damping": 0.0, "eval_every": 10, "epsilon": 1e-8, "initial_scale": 1.0,
}  # fmt: skip


class LogSize(NamedTuple):
    users: int
    items: int
    pairs: int  # for training
    degree_ratio: float = 1.0  # as in a `Summary`

    @property
    def degree(self) -> float:
        """Of the mean user."""
        return self.pairs / self.users

    @staticmethod
    def of(summary: Summary) -> "LogSize":
        users = summary["users"]
        items = summary["items"]
        # Sizes alone, and parts of an earlier format, only give the ratio of the plain means.
        return LogSize(users, items, summary["splits"]["train"], summary.get("degree_ratio", users / items))


def _hub_gain(model: ModelConfig, size: LogSize) -> float:
    """Returns how much more a layer amplifies the hubs' patterns than it would if both sides had like degrees.

    Each normalized adjacency has a spectral radius of 1, but a mix of them has about the fifth root of that ratio.
    """
    radius = max(size.degree_ratio, 1 / size.degree_ratio) ** 0.2 if len(model.norms) > 1 else 1
    return (1 + radius) / 2 if model.residual else radius


def bearable_depth(model: ModelConfig, size: LogSize) -> int:
    """Returns the model's layers, or fewer if the hubs' patterns would drown all others by then."""
    gain = _hub_gain(model, size)
    return min(model.layers, max(int(math.log(_BEARABLE_HUB_GAIN, gain)), 1)) if gain > 1 else model.layers


def with_automatic_depth(config: ConfigT, size: LogSize) -> ConfigT:
    """For a config whose depth was not stated."""
    if config.train.batch_size:
        return config
    return config.changed({"model.layers": bearable_depth(config.model, size)})


def _excess_gain(model: ModelConfig, size: LogSize) -> float:
    """Returns that of the layers past the bearable depth."""
    return _hub_gain(model, size) ** min(model.layers - bearable_depth(model, size), _DEEPEST)


def _usual_l2(config: TrainerConfig) -> float:
    """Returns a penalty that keeps up with the gradients, which residual layers and more negatives amplify."""
    with_one_negative = 0.03 * 3 ** ((config.model.layers - 8) / 2) if config.model.residual else 1e-4
    return min(with_one_negative * config.negatives**0.9, LARGEST)


def _l2(config: TrainerConfig, size: LogSize) -> float:
    """Users with few items need far more of a penalty, and those with many a little less."""
    model = config.model
    thinness = _USUAL_DEGREE / size.degree
    for_few_layers = _LEAST_L2 * config.negatives**0.9 if model.residual else 0
    # Right normalization amplifies hubs.
    for_hubs = 10 ** (1 / len(model.norms)) if "right" in model.norms and model.layers else 1
    for_hubs *= _excess_gain(model, size) ** 2
    return min((_usual_l2(config) * 4 / 3 + for_few_layers) * for_hubs * max(thinness**1.5, thinness**0.5), LARGEST)


def _damping(model: ModelConfig) -> float:
    """Each residual layer favours smooth patterns more."""
    return round(1 - 0.85 ** max(model.layers - 1, 0), 2) if model.residual else 0.0


def _rate(model: ModelConfig) -> float:
    """Without the residual, layers amplify nothing."""
    return 0.18 * 0.715 ** (model.layers if model.residual else 0)


def _for_few_steps(config: TrainerConfig, size: LogSize) -> Settings:
    train = config.train
    rate = _rate(config.model) / _excess_gain(config.model, size)
    # In a dense graph, few patterns are smooth, so the others take longer.
    steps = min(max(_STEPS_FOR_A_DEGREE * size.degree, _FEWEST_STEPS), MOST_STEPS)
    steps *= min(max(rate / train.lr, 1), _LONGEST) if train.lr else 1
    steps_per_epoch = train.steps_per_epoch or (max(round(steps / train.epochs), 1) if train.epochs else 1)
    epochs = train.epochs or math.ceil(steps / steps_per_epoch)
    positives = train.positives or min(max(int(size.degree / steps_per_epoch), 1), _MOST_POSITIVES)
    return {
        "batch_size": math.ceil(size.pairs / steps_per_epoch),
        "steps_per_epoch": steps_per_epoch,
        "epochs": epochs,
        "positives": positives,
        "rivals": math.ceil(_NEGATIVES_FOR_A_POSITIVE * positives / config.negatives**0.5),
        "lr": float(f"{rate:.3g}"),
        "schedule": "trapezoid",
        "beta1": 0.6,
        "beta2": 0.8,
        "damping": _damping(config.model),
        "l2": float(f"{_l2(config, size):.3g}"),
        "eval_every": math.ceil(epochs / _VALIDATIONS),
        "epsilon": _EPSILON_OF_ONE_USER / size.users,
        "initial_scale": 1 / _excess_gain(config.model, size),
    }


@dataclass(frozen=True)
class Recipe:
    """The `train.*` settings of these names, as they were stated or else as they suit the log."""

    batch_size: int
    steps_per_epoch: int
    epochs: int
    positives: int
    rivals: int
    negatives: int
    lr: float
    schedule: Schedule
    beta1: float
    beta2: float
    damping: float
    l2: float
    eval_every: int
    epsilon: float  # Adam's
    initial_scale: float  # of the tables' random values

    @staticmethod
    def of(config: TrainerConfig, size: LogSize) -> "Recipe":
        train = config.train
        stated: Settings = {key: x for key, x in vars(train).items() if key in Recipe.__annotations__ and x is not None}
        stated["negatives"] = config.negatives
        if train.batch_size is None:
            return Recipe(**_for_few_steps(config, size) | stated)
        stated["steps_per_epoch"] = math.ceil(size.pairs / train.batch_size)
        stated.setdefault("l2", _usual_l2(config))
        return Recipe(**_FOR_A_STATED_BATCH | stated)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def slots(self) -> int:
        """Of a batch, on all ranks together."""
        return math.ceil(self.batch_size / self.positives)

    @property
    def items_in_a_slot(self) -> int:
        return self.positives + self.rivals * self.negatives

    def reaches_most_items(self, items: int, parts: int) -> bool:
        """Returns whether a part's share of a batch has so many that it may as well fetch all."""
        return self.slots * self.items_in_a_slot >= 2 * items * parts

    def __str__(self) -> str:
        damped = f", damping {self.damping:g}" if self.damping else ""
        return (
            f"{self.steps:,} steps of {self.batch_size:,} pairs, at a rate of {self.lr:g} on a {self.schedule} "
            f"schedule{damped}, with L2 {self.l2:.3g}"
        )


def resolved(config: ConfigT, size: LogSize) -> ConfigT:
    """Returns it with the automatic values written out, so that a stored run doesn't depend on later defaults.

    An automatic batch stays a share of the log, so that these settings take as many steps on a longer one.
    """
    values = asdict(Recipe.of(config, size))
    del values["epsilon"], values["initial_scale"]
    del values["steps_per_epoch" if config.train.batch_size else "batch_size"]
    return config.changed({f"train.{key}": value for key, value in values.items()})
