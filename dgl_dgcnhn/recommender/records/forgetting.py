"""Writes a model again without some of its users."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.data.summary import write_ids
from dgl_dgcnhn.recommender.records.model import INFO_FILE, ModelInfo
from dgl_dgcnhn.recommender.records.published import PUBLISHED_MARK
from dgl_dgcnhn.recommender.records.runs import Metrics, RunFolder
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.arrays import ArrayFile, write_arrays
from dgl_dgcnhn.storage.contents import contents_of
from dgl_dgcnhn.trainer.rows import ROWS, Arrays, rank_file
from dgl_dgcnhn.trainer.run_folder import RunInfo

FORGOTTEN = "data.forgotten"


def _without_users(arrays: Arrays, gone: np.ndarray) -> Arrays:
    """Returns one rank's arrays. `gone` is a mask by global id, and the other users move up."""
    kept = ~gone[arrays["user.ids"]]
    sizes = {name.removesuffix("indptr"): np.diff(x) for name, x in arrays.items() if name.endswith("_indptr")}
    result = dict(arrays)
    for name in (name for name in arrays if name.startswith("user.")):
        sparse = max((prefix for prefix in sizes if name.startswith(prefix)), key=len, default=None)
        if sparse is None:
            result[name] = arrays[name][kept]
        elif name.endswith("_indptr"):
            result[name] = np.concatenate([[0], np.cumsum(sizes[sparse][kept])]).astype(arrays[name].dtype)
        else:
            result[name] = arrays[name][np.repeat(kept, sizes[sparse])]
    result["user.ids"] = (np.cumsum(~gone) - 1).astype(arrays["user.ids"].dtype)[result["user.ids"]]
    return result


def without_ids(run: RunFolder, gone: np.ndarray, digests: list[str]) -> RunInfo:
    """Takes those users out of the folder's ids, and returns the description that then fits."""
    info = run.info()
    ids = run.ids("user").filter(pa.array(~gone))
    write_ids(run.path, {"user": ids})
    settings = info.settings | {FORGOTTEN: sorted({*info.settings.get(FORGOTTEN, ()), *digests})}
    return replace(info, summary={**info.summary, "users": len(ids)}, settings=settings)


def remove_users(folder: Path, gone: np.ndarray, digests: list[str], metrics: Metrics) -> str:
    """Changes a staged copy of a model, which has its own ids and description. Returns its new id."""
    model = RunFolder(folder)
    before = files.read_record(folder / INFO_FILE, ModelInfo)
    for path in (rank_file(folder, rank, ROWS) for rank in range(before.ranks)) if gone.any() else ():
        stored = ArrayFile(path)
        with files.staged(path) as staging:
            write_arrays(staging, _without_users({name: stored[name] for name in stored.layout}, gone))
    info = without_ids(model, gone, digests)
    model.write_info(info)
    apart = INFO_FILE, PUBLISHED_MARK, model.info_file.name, model.history_file.name, model.metrics_file.name
    contents = contents_of(path for path in folder.iterdir() if path.name not in apart)
    after = ModelInfo(
        before.ranks, before.settings | {FORGOTTEN: info.settings[FORGOTTEN]}, None, contents, info.data_digest()
    )
    files.write_record(folder / INFO_FILE, replace(after, id=after.own_id()))
    files.write_record(model.metrics_file, {**metrics, "model": after.own_id()})
    return after.own_id()
