"""The record of a served folder's updates."""

import json
from dataclasses import asdict, dataclass, field

from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.runs import RunFolder, Scores

CHECKS = (
    "vanished",
    "duplicates",
    "volume",
    "known-users",
    "known-items",
    "repeats",
    "largest-user",
    "largest-item",
    "model",
)

Faults = dict[str, str]  # what is wrong, by check


@dataclass(frozen=True)
class Update:
    published: bool
    why: str  # in one line
    time: str
    seconds: float
    before: str  # the served model's version
    after: str
    users: int = 0  # on whom the two were compared
    served: Scores | None = None
    candidate: Scores | None = None
    failed: list[str] = field(default_factory=list)  # the checks, whether or not they were overridden


def record(live: RunFolder, update: Update) -> None:
    with files.writing(live.updates_file):
        earlier = live.updates_file.read_text(encoding="utf-8") if live.updates_file.exists() else ""
    line = json.dumps({"format_version": files.FORMAT_VERSION, **asdict(update)})
    files.write_text(live.updates_file, f"{earlier}{line}\n")
