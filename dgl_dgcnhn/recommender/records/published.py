"""A run's finished model: how it is replaced in one step, and how a reader gets exactly one.

metrics.json is the pointer. It names its model by id, and replacing it is the step. The model that it names is whole by
then, either in model/ or still in the staging folder, from where it moves to model/ next.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.summary import NODE_TYPES, ids_file, same_data, write_ids
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.records.model import INFO_FILE, ModelFiles, ModelInfo
from dgl_dgcnhn.recommender.records.runs import Metrics, RunFolder
from dgl_dgcnhn.storage import files, upgrade
from dgl_dgcnhn.storage.contents import contents_of
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.storage.settings_files import store_texts
from dgl_dgcnhn.trainer.embeddings import EarlierRun
from dgl_dgcnhn.trainer.run_folder import Epoch, RunInfo

PUBLISHED_MARK = "published"  # an empty file in a model that `publish` brought from another folder
AMENDS_MARK = "amends"  # one in a model that is the one before it with fewer users, or the very same


def _folder_of(run: RunFolder, metrics: Metrics) -> Location:
    for folder in (run.model_folder, files.staging_path(run.model_folder)):
        with suppress(files.DamagedFile):
            if folder.exists() and files.read_record(folder / INFO_FILE, ModelInfo).id == metrics.get("model"):
                return folder
    return run.model_folder


def previous_folder(run: RunFolder) -> Location:
    folder = run.model_folder.resolve()
    return folder.with_name(f".{folder.name}.previous")


def _move_in(run: RunFolder) -> None:
    folder = run.model_folder.resolve()
    if (files.staging_path(folder) / AMENDS_MARK).exists():  # the model to go back to stays the same
        files.publish(files.staging_path(folder), folder, replacing=True)
        return
    if folder.exists():
        # Kept to go back to, and since on NFS a removed file vanishes even under a reader that has it open.
        files.remove(previous := previous_folder(run))
        files.rename_folder(folder, previous)
    files.rename_folder(files.staging_path(folder), folder)


def publish_staged(run: RunFolder, staging: Location, metrics: Metrics) -> None:
    files.write_record(RunFolder(staging).metrics_file, metrics)
    files.sync(staging)
    files.write_record(run.metrics_file, metrics)
    if staging != run.model_folder:
        _move_in(run)


def seal_model(run: RunFolder, folder: Location, ranks: int, settings: Settings) -> str:
    """Gives the model in the staging folder its own copy of all else that its readers need. Returns its id."""
    staging = RunFolder(folder)
    with files.writing(run.model_folder):
        for ntype in NODE_TYPES:
            files.copy_file(ids_file(run.path, ntype), ids_file(staging.path, ntype))
        settings = store_texts(settings, staging.path)
        info = ModelInfo(ranks, settings, None, contents_of(staging.path.iterdir()), run.info().data_digest())
        files.copy_file(run.info_file, staging.info_file)
        files.copy_file(run.history_file, staging.history_file)
        files.write_record(staging.path / INFO_FILE, replace(info, id=info.own_id()))
    return info.own_id()


def check_own_model(run: RunFolder) -> None:
    """Refuses to continue a run whose model was published into it, since the run's own would take its place."""
    with suppress(files.DamagedFile):
        copy = RunFolder(run.model_folder)
        of_other_data = run.exists() and copy.exists() and not same_data(copy.info(), run.info())
        if of_other_data or (run.model_folder / PUBLISHED_MARK).exists():
            raise UserError(
                f"{run.path} serves a published model, which resuming would replace with an older one. "
                "Resume the run that it came from and publish again, or train with --init-from and a new --out."
            )


def settle(run: RunFolder) -> None:
    """Ends the move of a writer that was killed after the step. The caller holds the lock."""
    with suppress(files.DamagedFile), files.writing(run.model_folder):
        if _folder_of(run, files.read_record(run.metrics_file, Metrics)) != run.model_folder:
            _move_in(run)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        return (status := path.stat()).st_ino, status.st_ctime_ns
    except OSError:
        return None


def _content(path: Location) -> bytes | None:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return None


def published_state(run: RunFolder) -> list[object]:
    """It changes whenever a model is published."""
    if isinstance(run.metrics_file, Path) and isinstance(run.model_folder, Path):
        return [_identity(run.metrics_file), _identity(run.model_folder)]
    return [_content(run.metrics_file), _content(run.model_folder / INFO_FILE), run.model_folder.exists()]


class FinishedRun(RunFolder):
    """One whole model, as it was when this was made."""

    def __init__(self, path: str | Location, mapped_above: int = 0) -> None:
        """`path` is a run, or a model's own folder."""
        super().__init__(path)
        self._mapped_above = mapped_above
        if (self.path / INFO_FILE).exists():
            self.model_folder = self.path
        while True:
            self.state = published_state(self)
            opened = files.read_now(self._open)
            if published_state(self) == self.state:
                return opened()

    def _read_metrics(self) -> Metrics:
        self._require(self.metrics_file)
        return files.read_record(self.metrics_file, Metrics)

    def _require(self, path: Location) -> None:
        if not path.exists():
            command = "fit" if self.plan_file.exists() else "train"
            raise UserError(f"The run in {self.path} has not finished. Continue it with `dgcnhn {command} --resume`.")

    def _open(self) -> None:
        super().info()
        self._metrics = files.read_now(self._read_metrics)
        folder = self.model_folder
        with suppress(UserError):  # without metrics, the last model is served
            folder = _folder_of(self, self._metrics())
        self._require(folder)
        self.opened_folder = folder
        with files.reading(folder / INFO_FILE):
            self._written_at = files.modified_at(folder / INFO_FILE)
        self.model = ModelFiles(folder, self._mapped_above)
        own = RunFolder(upgrade.companions_folder(folder, self.path))
        self._info = own.info()
        self._history = files.read_now(own.history)
        self._ids = {ntype: own.ids(ntype) for ntype in NODE_TYPES}
        self.summary = self._info.summary
        self.config = self.model.config
        counts_fit = [len(self._ids["user"]), len(self._ids["item"])] == [self.summary["users"], self.summary["items"]]
        if not counts_fit or self.model.data_digest not in (None, self._info.data_digest()):
            raise files.DamagedFile(f"The files in {own.path} don't belong together. Restore them from a copy.")

    def info(self) -> RunInfo:
        return self._info

    def ids(self, ntype: str) -> pa.Array:
        return self._ids[ntype]

    def history(self) -> list[Epoch]:
        return self._history()

    def metrics(self) -> Metrics:
        return self._metrics()

    @property
    def version(self) -> str:
        """The model's id."""
        return upgrade.model_id(self.model.id, self._info.fingerprint)

    @cached_property
    def trained_at(self) -> float:
        """In Unix seconds."""
        return upgrade.trained_at(self.metrics().get("trained_at"), self._written_at)

    def as_a_start(self) -> EarlierRun:
        return EarlierRun(self.path, self._info.fingerprint, self._ids, self.model.embeddings)

    def write_companions(self, folder: RunFolder) -> None:
        """All that readers need beside the model's own files. The last file tells them that the rest is there."""
        if not (folder.exists() and (folder.path / INFO_FILE).exists()):  # or its ids are covered byte by byte
            write_ids(folder.path, self._ids)
        folder.write_history(self.history())
        folder.write_info(self._info)
