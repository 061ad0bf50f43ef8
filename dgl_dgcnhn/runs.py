"""The files of a run folder."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, vstack

from dgl_dgcnhn import storage
from dgl_dgcnhn.config import Config, make_config
from dgl_dgcnhn.errors import UserError


def rank_file(folder: Path, rank: int, stem: str = "rows") -> Path:
    return folder / f"{stem}-{rank}.arrow"


class RankFiles:
    """Rows that several ranks wrote under their global ids, read back by id at any rank count."""

    def __init__(self, folder: Path, ranks: int, stem: str = "rows") -> None:
        self.files = [storage.ArrayFile(rank_file(folder, rank, stem)) for rank in range(ranks)]
        self._sorted: dict[tuple[int, str], tuple[np.ndarray, np.ndarray]] = {}

    def _locate(self, ntype: str, ids: np.ndarray) -> list[tuple[storage.ArrayFile, np.ndarray, np.ndarray]]:
        """For each file that holds some of `ids`: which of them, and in which rows."""
        found = []
        for rank, file in enumerate(self.files):
            if (rank, ntype) not in self._sorted:
                order = np.argsort(file[f"{ntype}.ids"]).astype(np.int32)
                self._sorted[rank, ntype] = file[f"{ntype}.ids"][order], order
            held, order = self._sorted[rank, ntype]
            if len(held):
                at = np.searchsorted(held, ids.astype(held.dtype)).clip(max=len(held) - 1)
                mine = np.flatnonzero(held[at] == ids)
                found += [(file, mine, order[at[mine]])] if len(mine) else []
        if sum(len(mine) for _, mine, _ in found) != len(ids):
            raise storage.DamagedFile(f"The files in {self.files[0].path.parent} don't belong together. Restore them.")
        return found

    def take(self, ntype: str, field: str, ids: np.ndarray) -> np.ndarray:
        name, found = f"{ntype}.{field}", self._locate(ntype, ids)
        sample = (found[0][0] if found else self.files[0])[name]
        out = np.empty((len(ids), *sample.shape[1:]), sample.dtype)
        for file, mine, rows in found:
            for start in range(0, len(mine), 2**16):  # in blocks, to spare a second copy of the table
                out[mine[start : start + 2**16]] = file[name][rows[start : start + 2**16]]
        return out

    def seen(self, users: np.ndarray, items: int) -> csr_array:
        """users x items: each user's train and validation items."""
        pieces, places = [csr_array((0, items), dtype=bool)], [np.empty(0, np.int64)]
        for file, mine, rows in self._locate("user", users):
            indptr, indices = file["user.seen_indptr"], file["user.seen_items"]
            counts = indptr[rows + 1] - indptr[rows]
            ends = np.cumsum(counts)
            entries = np.repeat(indptr[rows] - ends + counts, counts) + np.arange(ends[-1])
            arrays = np.ones(len(entries), bool), indices[entries], np.concatenate([[0], ends])
            pieces.append(csr_array(arrays, shape=(len(rows), items)))
            places.append(mine)
        return vstack(pieces, format="csr")[np.argsort(np.concatenate(places))]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.info_file = self.path / "run.json"
        self.config_file = self.path / "config.yaml"
        self.history_file = self.path / "history.jsonl"
        self.metrics_file = self.path / "metrics.json"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"

    def exists(self) -> bool:
        return self.info_file.exists()

    def check_unused(self) -> None:
        if self.exists():
            raise UserError(f"{self.path} already holds a run. Choose another --out, or continue it with --resume.")
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give --out a folder.")
        ours = self.config_file, self.history_file, self.metrics_file, self.checkpoints, self.model
        for path in (*ours, self.path / "parts.json"):
            if path.exists():
                raise UserError(
                    f"{self.path} already holds {path.name}, which a run can't share. Choose another --out."
                )

    def info(self) -> dict[str, Any]:
        if not self.exists():
            raise UserError(f"{self.path} holds no run. Give the --out folder of `dgcnhn train`.")
        with storage.reading(self.info_file):
            info = storage.read_json(self.info_file)
            return {key: info[key] for key in ("fingerprint", "summary", "settings")}

    def describe(self, config: Config, fingerprint: str, summary: dict[str, Any]) -> None:
        storage.write_json(
            self.info_file, {"fingerprint": fingerprint, "summary": summary, "settings": config.settings()}
        )
        storage.write_text(self.config_file, config.to_yaml())

    def ids(self, ntype: str) -> pa.Array:
        return storage.read_ids(storage.ids_path(self.path, ntype))

    def write_history(self, records: Iterable[dict[str, Any]], mode: str = "w") -> None:
        with storage.writing(self.history_file), open(self.history_file, mode) as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    def history(self) -> list[dict[str, Any]]:
        with storage.reading(self.history_file):
            return [json.loads(line) for line in self.history_file.read_text().splitlines()]


class FinishedRun(RunFolder):
    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.summary = self.info()["summary"]
        self._require(self.model)
        with storage.reading(self.model / "model.json"):
            stored = storage.read_json(self.model / "model.json")
            self.ranks, self.config = stored["ranks"], make_config(stored["settings"])

    def _require(self, path: Path) -> None:
        if not path.exists():
            raise UserError(f"The run in {self.path} has not finished. Continue it with `dgcnhn train --resume`.")

    @cached_property
    def rows(self) -> RankFiles:
        return RankFiles(self.model, self.ranks)

    def metrics(self) -> dict[str, Any]:
        self._require(self.metrics_file)
        return storage.read_json(self.metrics_file)
