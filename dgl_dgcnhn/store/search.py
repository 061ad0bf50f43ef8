"""The files of a search."""

from dataclasses import dataclass
from pathlib import Path

from dgl_dgcnhn.config import Settings


@dataclass(frozen=True)
class Identity:
    """What a continued search must repeat."""

    fingerprint: str
    settings: Settings
    search: Settings


class SearchFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity_file = path / "tune.json"
        self.journal_file = path / "trials.log"
        self.best_file = path / "best.yaml"

    def refit(self, trial: int) -> Path:
        return self.path / f"refit-{trial}"
