"""One `forget` command: some users leave all that a run's folder holds. If cut short, it can be run again."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dgl_dgcnhn.data.ids import digests, is_forgotten
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.model.lookup import IdIndex
from dgl_dgcnhn.recommender.nightly.publish import copy_model, make_self_contained
from dgl_dgcnhn.recommender.records.forgetting import without_ids
from dgl_dgcnhn.recommender.records.published import AMENDS_MARK, FinishedRun, previous_folder, publish_staged, settle
from dgl_dgcnhn.recommender.records.runs import RunFolder
from dgl_dgcnhn.recommender.records.updates import remove_names
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locations import local_path
from dgl_dgcnhn.storage.locks import locked_folder

log = logging.getLogger(__name__)


def _clean_the_previous(run: RunFolder, forgotten: list[str]) -> None:
    folder = previous_folder(run)
    try:
        (previous := FinishedRun(folder)).model.verify()
        previous.metrics()
    except UserError:  # there is none, or it is damaged
        files.remove(folder)
        return
    with files.staged(folder, replacing=True) as staging:
        copy_model(previous, staging, forgotten)


def forget(path: Path, users: Iterable[Any] | str | int) -> str:
    """Returns the version that the folder then serves."""
    run = RunFolder(path)
    known = FinishedRun(path).ids("user")
    ids, numbers = IdIndex(known, in_order=True).find(users)
    if not len(ids):
        raise UserError("There is no user to forget. Give at least one id.")
    if len(known) == len(set(numbers) - {-1}):
        raise UserError(f"That would leave {path} no user. Delete the folder instead.")
    if len(unknown := ids.filter(numbers < 0)):
        log.warning(f"Warning: the model lacks {len(unknown):,} of these users, such as {unknown[0].as_py()!r}.")
    wanted = digests(ids)
    with locked_folder(path), files.writing(path):
        settle(run)
        make_self_contained(run)
        _clean_the_previous(run, wanted)
        staging = files.staging_path(local_path(run.model_folder))
        metrics = copy_model(FinishedRun(path), staging, wanted)
        (staging / AMENDS_MARK).touch()
        publish_staged(run, staging, metrics)
        remove_names(run, ids.to_pylist())
        for leftover in [*run.of_training(), *files.unfinished_in(path)]:
            files.remove(leftover)
        run.describe(without_ids(run, is_forgotten(run.ids("user"), wanted).to_numpy(False), wanted))
    return metrics["model"]
