"""The record of a served folder's updates."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from dgl_dgcnhn.recommender.records.runs import RunFolder
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.trainer.run_folder import Scores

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
    failed: list[str] = field(default_factory=list)  # the checks, whether or not they were skipped
    new_events: int = 0


def _recorded(live: RunFolder) -> str:
    with files.reading(live.updates_file):
        return live.updates_file.read_text(encoding="utf-8") if live.updates_file.exists() else ""


def refused_events(live: RunFolder, version: str) -> int:
    """Returns the number of new events in the last update, if that kept this model."""
    with suppress(ValueError, IndexError):  # there is no last line, or someone has edited it
        last = json.loads(_recorded(live).splitlines()[-1])
        return last.get("new_events", 0) if last.get("before") == last.get("after") == version else 0
    return 0


def record(live: RunFolder, update: Update) -> None:
    earlier = _recorded(live)
    line = json.dumps({"format_version": files.FORMAT_VERSION, **asdict(update)})
    files.write_text(live.updates_file, f"{earlier}{line}\n")


def named(ntype: str, raw_id: object) -> str:
    """Returns how a check's line names a user or an item."""
    return f"the {ntype} {str(raw_id)[:80]!r}"


def remove_names(live: RunFolder, users: Iterable[object]) -> None:
    """Takes those users' ids out of the record."""
    text = before = _recorded(live)
    for user in users:
        text = text.replace(json.dumps(named("user", user))[1:-1], "a forgotten user")
    if text != before:
        files.write_text(live.updates_file, text)
