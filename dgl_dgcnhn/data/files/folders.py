"""Which files of a folder, a glob or several paths hold interactions, and of which split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dgl_dgcnhn.data.files.layout import UNREADABLE, plain_suffix
from dgl_dgcnhn.data.reading import Reading, a_few
from dgl_dgcnhn.errors import StoreError, UserError
from dgl_dgcnhn.storage.locations import Location, location

ALL = "all"  # in place of a split, for files that are still to be split

_EXACT = {"train": ("train",), "valid": ("valid", "validation", "val"), "test": ("test",)}
_WORDS = {"train": "train training", "valid": "valid validation val dev", "test": "test testing eval holdout heldout"}
_SPLIT_OF = {w + end: split for split, words in _WORDS.items() for w in words.split() for end in ("", "set", "data")}
_ONLY_BESIDE_TRAIN = {"val", "dev", "eval"}  # alone, they may mean anything
_SPLIT_KEYS = {"split", "set", "subset", "dataset", "fold", "partition"}  # as in split=train/
_SHARD = r"[-_.]?(\d+-of-\d+(-[0-9a-f]{8,})?|(part|shard|chunk)[-_.]?\d+|(?<!\d)0\d\d+)"
_PART_SUFFIXES = (".parquet", ".pq", ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".inter")
_TABLE_FORMATS = {"Delta Lake": "_delta_log", "Iceberg": "metadata/*.metadata.json*", "Hudi": ".hoodie"}
_WILDCARD = re.compile(r"[*?[]")
_NO_DATA = r"(?i)^(readme|licen[cs]e)|\.(md|py|sh|ipynb|ya?ml|toml|log|html|pdf|png|crc|md5)$"


def _names_in(data: Any) -> list[str | Location]:
    names = list(data) if isinstance(data, list | tuple) else [data]
    return names if all(isinstance(name, str | Location) for name in names) else []


def paths_in(data: Any) -> list[Location]:
    """Returns the paths and globs that DATA names, which is none for `demo` or a table in memory."""
    return [] if (names := _names_in(data)) == ["demo"] else list(map(location, names))


def name_of(data: Any) -> str:
    """Returns DATA as a message names it, or nothing for a table in memory."""
    return a_few([str(location(name)) for name in _names_in(data)])


def path_keys(path: Location) -> dict[str, str | None]:
    """Hive-style folders keep some columns in the path: date=2024-01-31/part-0.parquet."""
    pairs = (part.split("=", 1) for part in path.parent.parts if "=" in part)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def _is_bookkeeping(folder: str) -> bool:
    """Names that start with a dot or an underscore are other tools'."""
    return folder.startswith(("_", ".")) and "=" not in folder


def _walk(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not _is_bookkeeping(name)]
        yield from (file.relative_to(folder) for name in names if (file := Path(root, name)).is_file())


def _visible(folder: Location) -> list[Path]:
    """Relative paths."""
    found = _walk(folder) if isinstance(folder, Path) else map(Path, folder.listing())
    found = (file for file in found if not (file.name.startswith(".") or any(map(_is_bookkeeping, file.parts[:-1]))))
    return sorted(file for file in found if file.name[0] != "_" or plain_suffix(file) in _PART_SUFFIXES)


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


def _part_files(folder: Location, files: list[Path]) -> list[Path]:
    """Files of one table: those with a table's suffix, or else all, if only numbers tell them apart."""
    parts = [file for file in files if plain_suffix(file) in _PART_SUFFIXES or file.name.startswith("part-")]
    if not parts and len({re.sub(r"\d+", "", file.name) for file in files}) != 1:
        raise UserError(f"{folder} holds neither train.* and test.* nor the files of one table. Name the file to read.")
    return parts or files


def _one_of(folder: Location, split: str, rivals: dict[str, list[Path]], suffix: str | None) -> list[Path]:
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


def _by_split(folder: Location, files: list[Path]) -> dict[str, list[Path]]:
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


def _table_format(folder: Location) -> str | None:
    """Returns the name of the format whose table has its top in that folder."""

    def has(pattern: str) -> bool:
        if isinstance(folder, Path):
            return any(folder.glob(pattern))
        inner, _, name = pattern.partition("/")
        try:
            return bool((folder / inner).glob(name or "*"))
        except StoreError:  # the credentials may be for the data's own prefix alone
            return False

    return next((name for name, pattern in _TABLE_FORMATS.items() if has(pattern)), None)


def _folders_in(path: Location) -> Iterator[Location]:
    """Yields those that may be the top of a table."""
    if isinstance(path, Path):
        return (Path(root) for root, _, _ in os.walk(path, followlinks=True))
    tops = {pattern.partition("/")[0] for pattern in _TABLE_FORMATS.values()}
    return iter({path / inner.parent for name in path.listing() for inner in name.parents if inner.name in tops})


def refuse_table_formats(path: Location) -> None:
    """Such a table keeps its superseded files, with the rows that were deleted. Only its log tells which they are."""
    if not path.is_dir():
        return
    for folder in chain(path.resolve().parents, _folders_in(path)):
        if name := _table_format(folder):
            raise UserError(
                f"{folder} is a table in the {name} format, whose files include rows that were deleted or replaced. "
                "Export its current version as Parquet or CSV."
            )


def _in_folder(folder: Location, reading: Reading) -> dict[str, list[Location]]:
    refuse_table_formats(folder)
    visible = _visible(folder)
    data = [file for file in visible if not re.search(_NO_DATA, file.name)]
    found = _by_split(folder, [file for file in data if not file.name.startswith("_")])
    read = {file for files in found.values() for file in files}
    reading.skipped += [str(file) for file in visible if file not in read]
    if unread := [str(file) for file in data if file not in read]:
        reading.warnings.append(f"in {folder}, these files are not read: {a_few(unread, 8)}.")
    return {split: [folder / file for file in files] for split, files in found.items()}


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not (parts and pattern):
        return not (parts or pattern) or tuple(pattern) == ("**",)
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


def _matches(glob: Location) -> list[Location]:
    """Returns the files that it names, and those of one table in each folder that it names."""
    root = next(folder for folder in glob.parents if not _WILDCARD.search(str(folder)))
    pattern = glob.parts[len(root.parts) :]
    found: dict[Path, list[Path]] = defaultdict(list)  # by the match
    for file in _visible(root):
        match = next((each for each in (file, *file.parents[:-1]) if _fits(each.parts, pattern)), None)
        if match and not re.search(_NO_DATA, file.name) and not file.name.startswith("_"):
            found[match].append(file)
    if not found:
        raise UserError(f"No file matches {glob}. Check the pattern.")
    for folder in {root / match.parent for match in found}:
        refuse_table_formats(folder)
    tables = (files if files == [match] else _part_files(root / match, files) for match, files in found.items())
    return [root / file for files in tables for file in files]


def _by_their_names(files: Sequence[Location]) -> dict[str, list[Location]]:
    """For files that the user has chosen, all of which are read. Only what differs between their paths counts."""
    levels = zip(*(file.parent.parts for file in files), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    words = [(_split_word(Path(*file.parts[shared:])) or ("",))[0] for file in files]
    splits = [_SPLIT_OF.get(word) for word in words]
    if "train" in splits and all(splits):
        return {split: [x for x, own in zip(files, splits, strict=True) if own == split] for split in _EXACT}
    if len(set(words)) > 1 and (odd := set(words) - _ONLY_BESIDE_TRAIN - {""}):
        raise UserError(
            f"{files[words.index(min(odd))]} is named like a split. Name a train file and the others for their splits, "
            "or none of them."
        )
    return {ALL: list(files)}


def _named_by(path: Location, reading: Reading) -> list[Location]:
    if path.is_file():
        return [path]
    if path.is_dir():
        return list(chain(*_in_folder(path, reading).values()))
    if isinstance(path, Path) and path.exists():
        raise UserError(f"{path} is a pipe or a device, which can be read only once. Save the data to a file first.")
    if _WILDCARD.search(str(path)):
        return _matches(path)
    raise UserError(f"{path} does not exist. Give a file, a folder with train.* and test.*, or `demo`.")


def find_files(paths: Sequence[Location], reading: Reading) -> dict[str, list[Location]]:
    """By the split that they fix, or under ALL. A file that is named twice counts once."""
    if len(paths) == 1 and paths[0].is_dir():
        return _in_folder(paths[0], reading)
    files = {file.resolve(): file for path in paths for file in _named_by(path, reading)}
    found = _by_their_names(list(files.values())) if len(files) > 1 else {ALL: list(files.values())}
    return {split: some for split, some in found.items() if some}
