"""The record of a served folder's updates."""

import json
from dataclasses import asdict, dataclass

from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.runs import RunFolder, Scores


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


def record(live: RunFolder, update: Update) -> None:
    with files.writing(live.updates_file):
        earlier = live.updates_file.read_text(encoding="utf-8") if live.updates_file.exists() else ""
    line = json.dumps({"format_version": files.FORMAT_VERSION, **asdict(update)})
    files.write_text(live.updates_file, f"{earlier}{line}\n")
