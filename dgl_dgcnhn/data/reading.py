"""What was decided on the way from files to pairs."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

log = logging.getLogger(__name__)


def a_few(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


@dataclass
class Reading:
    dropped: Counter[str] = field(default_factory=Counter)  # rows, by reason
    files: dict[str, list[str]] = field(default_factory=dict)  # by the split that they fix, or under "all"
    skipped: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # the latest file's, by the keys that `find_columns` gives
    columns: dict[str, list[str]] = field(default_factory=dict)  # by role: its name in the files, which may differ
    ignored: list[str] = field(default_factory=list)
    examples: dict[str, list[str]] = field(default_factory=dict)  # of ids, by node type
    types: dict[str, dict[str, Any]] = field(default_factory=dict)  # of events: `rows`, and what they are `taken_for`
    target: str | None = None  # the type that counts
    ties: dict[str, Any] = field(default_factory=dict)  # the `events` of one user and time, and how they are `taken`
    features: dict[str, str] = field(default_factory=dict)  # what each column of data.item_features is taken for
    attributes: dict[str, str] = field(default_factory=dict)  # and of data.user_features
    warnings: list[str] = field(default_factory=list)
    conventions: dict[str, Any] = field(default_factory=dict)  # what a later log is to be read by
    graph: dict[str, tuple[str, int]] = field(default_factory=dict)  # if DATA is one: each side's node type and count
    may_have_other_days: bool = False  # than those from data.since to data.until, by the files' paths

    def took(self, names: Sequence[str], found: dict[str, int]) -> None:
        """Notes the columns of the roles that have one candidate. The others are ignored until they are chosen."""
        self.names = {key: names[at] for key, at in found.items()}
        self.chose("", [], list(filter(None, names)))
        for role, name in self.names.items():
            if role.isalpha() and f"{role} 2" not in found:
                self.chose(role, [name])

    def chose(self, role: str, taken: Sequence[str], ignored: Sequence[str] = ()) -> None:
        if taken:
            self.columns[role] = list(dict.fromkeys([*self.columns.get(role, []), *taken]))
        in_use = {name for names in self.columns.values() for name in names}
        self.ignored = [name for name in dict.fromkeys([*self.ignored, *ignored]) if name not in in_use]

    def pass_over(self, role: str) -> None:
        """For a column that was found by its name, and turned out to hold something else."""
        self.chose(role, [], self.columns.pop(role, []))

    def decisions(self) -> dict[str, Any]:
        internal = "dropped", "names", "conventions", "graph", "may_have_other_days"
        return {key: value for key, value in vars(self).items() if key not in internal}

    def warn(self) -> None:
        for warning in dict.fromkeys(self.warnings):
            log.warning("Warning: %s", warning)

    def announce(self) -> None:
        files = [
            a_few(names) if split == "all" else f"{a_few(names)} as {split}" for split, names in self.files.items()
        ]
        roles = [
            f"{role} from {a_few(list(map(repr, names)))}"
            + (f", such as {self.examples[role][0][:40]!r}" if role in self.examples else "")
            for role, names in self.columns.items()
        ]
        log.info("Read %s: %s.", "; ".join(files) or ("a graph" if self.graph else "a table"), "; ".join(roles))
        if self.graph:
            log.info(
                "The users are its nodes of type %r, and the items those of %r.", *(x for x, _ in self.graph.values())
            )
        types = {name[:40]: each["taken_for"] for name, each in self.types.items()}
        lists = {"event types": types, "items' features": self.features, "users' attributes": self.attributes}
        for what, kinds in lists.items():
            if kinds:
                log.info("Read the %s: %s.", what, a_few([f"{name!r} as {kind}" for name, kind in kinds.items()], 12))
        self.warn()
