"""Puts another finished model into a served folder, or the one before back."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.ids import is_forgotten
from dgl_dgcnhn.data.summary import NODE_TYPES
from dgl_dgcnhn.data.values import canonical_ids
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.records.forgetting import FORGOTTEN, remove_users
from dgl_dgcnhn.recommender.records.model import INDEX_FILE, INFO_FILE, ModelInfo
from dgl_dgcnhn.recommender.records.published import (
    AMENDS_MARK,
    PUBLISHED_MARK,
    FinishedRun,
    previous_folder,
    publish_staged,
    settle,
)
from dgl_dgcnhn.recommender.records.runs import Metrics, RunFolder
from dgl_dgcnhn.storage import files, upgrade
from dgl_dgcnhn.storage.locations import Location, local_path
from dgl_dgcnhn.storage.locks import locked_folder


def copy_model(source: FinishedRun, staging: Path, forgotten: Sequence[str]) -> Metrics:
    """Makes a whole and checked copy, without the users of those digests. Returns its metrics, with its version."""
    metrics = source.metrics().copy()
    metrics["model"] = source.version
    files.remove(staging)
    try:
        files.copy_folder(source.opened_folder, staging)
        staging.chmod(staging.stat().st_mode | 0o700)  # the source may be read-only
        files.remove(staging / AMENDS_MARK)
        if source.model.index is None:  # another model's, or one that is being added just now
            files.remove(staging / INDEX_FILE)
        info = files.read_record(staging / INFO_FILE, ModelInfo)
        if info.id != source.model.id:
            raise UserError(f"The model in {source.path} was replaced while it was copied. Publish it again.")
        files.write_record(staging / INFO_FILE, replace(info, id=source.version))
        source.write_companions(RunFolder(staging))
        if not set(forgotten) <= set(source.config.data.forgotten):
            gone = is_forgotten(source.ids("user"), forgotten).to_numpy(False)
            metrics["model"] = remove_users(staging, gone, list(forgotten), metrics)
        files.write_record(RunFolder(staging).metrics_file, metrics)
        FinishedRun(staging).model.verify()
    except BaseException:
        files.remove(staging)
        raise
    return metrics


def _forgotten_by(live: RunFolder) -> Sequence[str]:
    with suppress(UserError):  # nothing is served yet
        return [*live.info().settings.get(FORGOTTEN, ()), *FinishedRun(live.path).config.data.forgotten]
    return live.info().settings.get(FORGOTTEN, ()) if live.exists() else ()


def _is_served(version: str, live: RunFolder) -> bool:
    with suppress(UserError):
        info = files.read_record(live.model_folder / INFO_FILE, ModelInfo)
        return upgrade.id_covers_files(info.contents) and info.id == version
    return False


def replace_model(source: FinishedRun, live: RunFolder, is_foreign: bool = True) -> str:
    """The caller holds the folder's lock. Users that the folder has forgotten don't come back."""
    staging = files.staging_path(local_path(live.model_folder))
    with files.writing(live.model_folder):
        make_self_contained(live)
        metrics = copy_model(source, staging, _forgotten_by(live))
        if _is_served(metrics["model"], live):  # as a source is that only differed by forgotten users
            (staging / AMENDS_MARK).touch()
        if is_foreign:
            (staging / PUBLISHED_MARK).touch()
        if not (live.checkpoints.exists() or live.plan_file.exists()):  # or these are those of its own training
            (copy := FinishedRun(staging)).write_companions(live)
            live.describe(copy.info())
        publish_staged(live, staging, metrics)
    return metrics["model"]


def make_self_contained(live: RunFolder) -> None:
    """A model that leans on the files beside its folder couldn't be gone back to."""
    own = RunFolder(live.model_folder)
    with suppress(UserError):  # there is none, or it is damaged
        if not own.finished():
            (current := FinishedRun(live.path)).write_companions(own)
            files.write_record(own.metrics_file, current.metrics())


def _refuse_a_great_loss(source: FinishedRun, to: Path) -> None:
    """Such a model comes from an export that was cut short, or whose ids have changed their form."""
    try:
        served = FinishedRun(to)
    except UserError:  # nothing is served, or what is served is damaged
        return
    for ntype in NODE_TYPES:
        before, now = (canonical_ids(run.ids(ntype).cast(pa.large_string())) for run in (served, source))
        kept = pc.sum(pc.is_in(before, now)).as_py()
        if kept < len(before) / 2:
            raise UserError(
                f"{source.path} knows only {kept:,} of the {len(before):,} {ntype}s that {to} serves. "
                "Check its data, or pass --force to publish it."
            )


def publish(run: Location, to: Path, force: bool = False) -> str:
    """Gives the version that is served from then on."""
    source = FinishedRun(run)
    live = RunFolder(to)
    source.model.verify()
    with locked_folder(to):
        if not live.exists():
            live.check_unused()
        settle(live)
        with suppress(UserError):  # again, it would push out the model to go back to
            current = FinishedRun(to)
            if current.model.id == source.version and all(current.ids(t).equals(source.ids(t)) for t in NODE_TYPES):
                current.model.verify()
                return source.version
        if not force:
            _refuse_a_great_loss(source, to)
        return replace_model(source, live, is_foreign=run.resolve() != to.resolve())


def roll_back(to: Path) -> str:
    (live := RunFolder(to)).info()
    with locked_folder(to):
        settle(live)
        if not RunFolder(previous_folder(live)).finished():
            raise UserError(f"{to} holds no earlier model to go back to. Use `dgcnhn publish RUN --to {to}`.")
        (source := FinishedRun(previous_folder(live))).model.verify()
        return replace_model(source, live, is_foreign=False)
