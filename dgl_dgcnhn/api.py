"""The commands as functions. Each imports only what it needs, since torch and DGL take seconds to load."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgl_dgcnhn.config import make_config
from dgl_dgcnhn.jobs.settings import gather_settings

if TYPE_CHECKING:
    from dgl_dgcnhn.serving.recommender import Recommender

PathLike = str | Path


def inspect(data: Any, *, config: PathLike | None = None, settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Sizes, dropped rows by reason, and degrees. The arguments are those of `train`."""
    from dgl_dgcnhn.data.dataset import read_dataset
    from dgl_dgcnhn.store.parts import holds_parts, read_manifest

    checked = make_config(gather_settings(config, settings))
    return dict(read_manifest(Path(data)).summary if holds_parts(data) else read_dataset(data, checked.data).summary())


def train(
    data: Any,
    out: PathLike,
    *,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    init_from: PathLike | None = None,
) -> "Recommender":
    """Trains into the folder `out`. Under torchrun, every rank makes the same call.

    `data` is a path, "demo", an Arrow table, a DataFrame, or a SciPy sparse matrix of users x items. `config` is a
    YAML file or a ready config's name, and `settings` override it, as in `{"train.epochs": 50}`.
    """
    stated = gather_settings(config, settings)
    from dgl_dgcnhn.jobs import train as job

    job.train(data, Path(out), stated, resume, None if init_from is None else Path(init_from))
    return load(out, stated.get("runtime.device", "auto"))


def load(run: PathLike, device: str = "auto") -> "Recommender":
    from dgl_dgcnhn.serving.recommender import Recommender

    return Recommender(run, device)
