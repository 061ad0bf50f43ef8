"""The files of a run folder."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.trainer.run_folder import Attention, RunInfo, Scores, TrainingFolder

Intervals = dict[str, list[float]]  # by metric, the ends of a 95% interval


class Baseline(TypedDict):
    settings: Settings  # of the blend that it is, without the prefix
    test: Scores
    interval: Intervals
    gain: Intervals  # of the model's result less this one's


class Comparison(TypedDict):
    users: int
    interval: Intervals  # of the model's results
    baselines: dict[str, Baseline]
    best: str
    verdict: str
    new_only: NotRequired["NewOnly"]  # with a target


class NewOnly(Comparison):
    """Of the lists that leave out all that a user has had an event with, and of the target events outside that."""

    test: Scores


class NewItems(Comparison):
    """Of items that a training was denied whole, ranked among themselves from their features."""

    items: int
    test: Scores


class RankerVerdict(Comparison):
    """Against the blend's sum, on validation users that the trees did not learn from."""

    kept: bool


class Tested(TypedDict):
    """Empty without test data."""

    test: Scores
    popular: Scores
    by_degree: dict[str, dict[str, int | float]]
    ranked: NotRequired[Literal["exactly", "by index"]]  # the model's lists
    comparison: NotRequired[Comparison]
    by_kind: NotRequired[dict[str, dict[str, int | float]]]  # for new pairs, and for repeated or reminded ones
    new_items: NotRequired[NewItems]
    new_users: NotRequired[Comparison]  # of users that were held out whole, from their attributes
    ranker: NotRequired[RankerVerdict]


class Metrics(Tested):
    validation: Scores
    kept_epoch: int
    epochs: int
    training_seconds: float
    ranks: int
    device: str
    attention: Attention
    model: NotRequired[str]  # the id of the model that these are of
    trained_at: NotRequired[str]  # when its training ended, in ISO 8601


class RunFolder(TrainingFolder):
    def __init__(self, path: str | Location) -> None:
        super().__init__(path)
        self.metrics_file = self.path / "metrics.json"
        self.search = self.path / "search"
        self.plan_file = self.search / "plan.json"
        self.scratch_probe = self.path / ".probe"
        self.scratch_update = self.path / ".update"
        self.updates_file = self.path / "updates.jsonl"

    def of_training(self) -> list[Location]:
        """Returns what only a resumed job would read, and has rows or results of users."""
        of_the_search = [path for path in self.search.glob("*") if path != self.plan_file]
        return [self.checkpoints, self.inherited_file, self.scratch_parts, self.scratch_update, *of_the_search]

    def finished(self) -> bool:
        return self.metrics_file.exists()

    def check_unused(self, *others: Location) -> None:
        if self.plan_file.exists():
            raise UserError(
                f"{self.path} already holds a run. Choose another --out, or continue it with `dgcnhn fit --resume`."
            )
        super().check_unused(self.metrics_file, *others)

    def info(self) -> RunInfo:
        if not self.exists():
            if self.plan_file.exists():
                raise UserError(f"The run in {self.path} has not finished. Continue it with `dgcnhn fit --resume`.")
            raise UserError(f"{self.path} holds no run. Give the --out folder of `dgcnhn fit` or `dgcnhn train`.")
        return super().info()
