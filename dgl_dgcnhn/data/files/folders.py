"""Which files of a folder hold interactions, and of which split."""

import os
import re
from collections import defaultdict
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

from dgl_dgcnhn.data.files.layout import UNREADABLE, plain_suffix
from dgl_dgcnhn.data.reading import Reading, a_few
from dgl_dgcnhn.errors import UserError

ALL = "all"  # in place of a split, for files that are still to be split

_EXACT = {"train": ("train",), "valid": ("valid", "validation", "val"), "test": ("test",)}
_WORDS = {"train": "train training", "valid": "valid validation val dev", "test": "test testing eval holdout heldout"}
_SPLIT_OF = {w + end: split for split, words in _WORDS.items() for w in words.split() for end in ("", "set", "data")}
_ONLY_BESIDE_TRAIN = {"val", "dev", "eval"}  # alone, they may mean anything
_SPLIT_KEYS = {"split", "set", "subset", "dataset", "fold", "partition"}  # as in split=train/
_SHARD = r"[-_.]?(\d+-of-\d+(-[0-9a-f]{8,})?|(part|shard|chunk)[-_.]?\d+|(?<!\d)0\d\d+)"
_PART_SUFFIXES = (".parquet", ".pq", ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".inter")
_TABLE_FORMATS = {"Delta Lake": "_delta_log", "Iceberg": "metadata/*.metadata.json*", "Hudi": ".hoodie"}
_NO_DATA = r"(?i)^(readme|licen[cs]e)|\.(md|py|sh|ipynb|ya?ml|toml|log|html|pdf|png|crc|md5)$"


def path_keys(path: Path) -> dict[str, str | None]:
    """Hive-style folders keep some columns in the path: date=2024-01-31/part-0.parquet."""
    pairs = (part.split("=", 1) for part in path.parent.parts if "=" in part)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def _visible(folder: Path) -> list[Path]:
    """Relative paths. Names that start with a dot or an underscore are other tools' bookkeeping."""
    found = []
    for root, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(("_", ".")) or "=" in name]
        files = (Path(root, name) for name in names if not name.startswith("."))
        found += [f for f in files if f.is_file() and (f.name[0] != "_" or plain_suffix(f) in _PART_SUFFIXES)]
    return sorted(file.relative_to(folder) for file in found)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _split_word(file: Path) -> tuple[str, str] | None:
    """The word that names its split, and the file, set of shards or folder that bears it."""
    for depth, name in enumerate(file.parts, 1):
        key, equals, value = name.rpartition("=")
        if name.startswith("part-") or (equals and not _SPLIT_KEYS & set(_words(key))):
            continue
        if words := [word for word in _words(re.sub(r"\.base$", ".train", value)) if word in _SPLIT_OF]:
            bearer = re.sub(_SHARD, "", str(file)) if depth == len(file.parts) else str(Path(*file.parts[:depth]))
            return words[-1], name if equals else bearer
    return None


def _part_files(folder: Path, files: list[Path]) -> list[Path]:
    """Files of one table: those with a table's suffix, or else all, if only numbers tell them apart."""
    parts = [file for file in files if plain_suffix(file) in _PART_SUFFIXES or file.name.startswith("part-")]
    if not parts and len({re.sub(r"\d+", "", file.name) for file in files}) != 1:
        raise UserError(f"{folder} holds neither train.* and test.* nor the files of one table. Name the file to read.")
    return parts or files


def _one_of(folder: Path, split: str, rivals: dict[str, list[Path]], suffix: str | None) -> list[Path]:
    """`suffix` is that of the training files."""
    suffixes = {name: plain_suffix(files[0]) for name, files in rivals.items()}
    for preferred in (
        {name for name in rivals if name.lower().partition(".")[0] in _EXACT[split]},
        {name for name in rivals if suffixes[name] not in UNREADABLE},
        {name for name in rivals if suffixes[name] == suffix},
    ):
        rivals = {name: files for name, files in rivals.items() if name in preferred} or rivals
    (first, *_), *others = rivals.values()
    if others:
        raise UserError(
            f"{folder} holds both {first} and {others[0][0]}. Keep one, or put both into a folder named {split}."
        )
    return _part_files(folder, *rivals.values())


def _by_split(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    named = {file: label for file in files if (label := _split_word(file))}
    rivals: dict[str, dict[str, list[Path]]] = {split: defaultdict(list) for split in _EXACT}
    for file, (word, bearer) in named.items():
        rivals[_SPLIT_OF[word]][bearer].append(file)
    if rivals["train"]:
        found = {"train": _one_of(folder, "train", rivals.pop("train"), None)}
        suffix = plain_suffix(found["train"][0])
        return found | {split: _one_of(folder, split, some, suffix) for split, some in rivals.items() if some}
    parts = _part_files(folder, files)
    held = [file for file in named if named[file][0] not in _ONLY_BESIDE_TRAIN or file.stem == "val"]
    if held and not (held == parts and len({named[file][0] for file in held}) == 1):
        raise UserError(f"{folder} holds {held[0]} but no train file. Add one or rename it, or name the file to read.")
    return {ALL: parts}


def _table_format(folder: Path) -> str | None:
    """Returns the name of the format whose table has its top in that folder."""
    return next((name for name, pattern in _TABLE_FORMATS.items() if any(folder.glob(pattern))), None)


def refuse_table_formats(path: Path) -> None:
    """Such a table keeps its superseded files, with the rows that were deleted. Only its log tells which they are."""
    if not path.is_dir():
        return
    below = (Path(root) for root, _, _ in os.walk(path, followlinks=True))
    for folder in chain(path.resolve().parents, below):
        if name := _table_format(folder):
            raise UserError(
                f"{folder} is a table in the {name} format, whose files include rows that were deleted or replaced. "
                "Export its current version as Parquet or CSV."
            )


def find_files(path: Path, reading: Reading) -> dict[str, list[Path]]:
    """By the split that they fix, or under ALL."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a file, a folder with train.* and test.*, or `demo`.")
    if path.is_file():
        reading.files = {ALL: [str(path)]}
        return {ALL: [path]}
    if not path.is_dir():
        raise UserError(f"{path} is a pipe or a device, which can be read only once. Save the data to a file first.")
    refuse_table_formats(path)
    visible = _visible(path)
    data = [file for file in visible if not re.search(_NO_DATA, file.name)]
    found = _by_split(path, [file for file in data if not file.name.startswith("_")])
    read = {file for files in found.values() for file in files}
    reading.files = {split: list(map(str, files)) for split, files in found.items()}
    reading.skipped = [str(file) for file in visible if file not in read]
    if unread := [str(file) for file in data if file not in read]:
        reading.warnings.append(f"in {path}, these files are not read: {a_few(unread, 8)}.")
    return {split: [path / file for file in files] for split, files in found.items()}
