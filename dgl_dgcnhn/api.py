"""The commands as functions. Each imports only what it needs, since torch and DGL take seconds to load."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from dgl_dgcnhn.common.progress import shown_in_a_notebook
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.settings import IN_MEMORY, TABLES
from dgl_dgcnhn.recommender.jobs.stated import config_of, gather_settings
from dgl_dgcnhn.storage.locations import Location, local_path, location

if TYPE_CHECKING:
    from dgl_dgcnhn.recommender.lists.recommender import Recommender

PathLike = str | Location


@contextmanager
def _stated(config: PathLike | None, settings: Mapping[str, Any] | None) -> Iterator[Settings]:
    """Yields the settings. They are stored as text, so a table among them is at hand only for that long."""
    from dgl_dgcnhn.data.item_table import in_memory

    stated = gather_settings(config, settings)
    tables = {key: stated[key] for key in TABLES if not isinstance(stated.get(key), str | None)}
    token = in_memory.set(tables)
    try:
        with shown_in_a_notebook():
            yield stated | dict.fromkeys(tables, IN_MEMORY)
    finally:
        in_memory.reset(token)


def inspect(data: Any, *, config: PathLike | None = None, settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Sizes, dropped rows by reason, degrees, and how raw data was read. The arguments are those of `train`."""
    with _stated(config, settings) as stated:
        from dgl_dgcnhn.recommender.jobs import inspect as job

        return job.inspect(data, stated)


def partition(
    data: Any,
    out: PathLike,
    *,
    parts: int,
    method: str = "auto",
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Splits the data, and cuts its graph into that many parts in the folder `out`. One process makes the call.

    `method` is "metis", "balanced" or "auto". The other arguments are those of `train`.
    """
    with _stated(config, settings) as stated:
        from dgl_dgcnhn.trainer import partition as job

        job.partition(data, parts, location(out), config_of(stated).data, method)


def _trained(out: PathLike, stated: Settings) -> "Recommender":
    """Returns the run on the device that the job took, which a resumed one has from its stored settings."""
    from dgl_dgcnhn.recommender.jobs.settings import runtime_of
    from dgl_dgcnhn.recommender.records.runs import RunFolder

    return load(out, runtime_of(stated, RunFolder(location(out)).info().settings).device)


def train(
    data: Any,
    out: PathLike,
    *,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    init_from: PathLike | None = None,
    callback: Callable[[Any], object] | None = None,
) -> "Recommender":
    """Trains into the folder `out`. Under torchrun, every rank makes the same call.

    `data` is a path, a URL, a glob, a list of those, "demo", a DGL heterograph, an Arrow table, a DataFrame, or a SciPy
    sparse matrix of users x items. `config` is a YAML file or a ready config's name, and `settings` override it, as in
    `{"train.epochs": 50}`. On rank 0, `callback` gets each epoch's line of history.jsonl as a dict.
    """
    with _stated(config, settings) as stated:
        from dgl_dgcnhn.recommender.jobs import train as job
        from dgl_dgcnhn.trainer.training.watching import Watchers

        job.train(
            data, location(out), stated, resume, None if init_from is None else location(init_from), Watchers(callback)
        )
    return _trained(out, stated)


def fit(
    data: Any,
    out: PathLike,
    *,
    minutes: float | None = None,
    trials: int | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> "Recommender":
    """Searches the settings that are not given, tests the winner beside the baselines, and refits it on all of `data`.

    It takes about `minutes`, by default a time that suits the data. With `trials` alone it makes that many, whatever
    they take, and so gives the same model each time. The other arguments are those of `train`.
    """
    started = time.perf_counter()
    with _stated(config, settings) as stated:
        from dgl_dgcnhn.recommender.jobs import fit as job

        job.fit(data, location(out), stated, minutes, trials, resume, started)
    return _trained(out, stated)


def evaluate(
    runs: PathLike | Iterable[PathLike],
    on: Any,
    *,
    next_event: bool = False,
    minutes: float | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Scores finished runs and the baselines on a later log, which may be anything that `train` takes as raw data.

    The baselines take about `minutes`, by default half of one. With `next_event`, each user's last event is to be
    told from those before it.
    """
    stated = gather_settings(config, settings)
    from dgl_dgcnhn.recommender.jobs import evaluate as job

    return job.evaluate(
        [location(runs)] if isinstance(runs, PathLike) else list(map(location, runs)),
        on,
        stated,
        minutes,
        next_event,
    )


def load(run: PathLike, device: str = "auto", *, preload: bool = False) -> "Recommender":
    """With `preload`, all of it is read and checked now, and not when a call first needs it."""
    from dgl_dgcnhn.recommender.lists.recommender import Recommender

    return Recommender(run, device, preload)


def publish(run: PathLike, to: PathLike, *, force: bool = False) -> str:
    """Makes a copy of a finished run's model the one of the folder `to`, in one step. Gives its version.

    One that lacks most of the served users or items needs `force`.
    """
    from dgl_dgcnhn.recommender.nightly import publish as job

    return job.publish(location(run), local_path(to), force)


def update(
    live: PathLike,
    data: Any,
    *,
    force: bool = False,
    skip: str | Iterable[str] = (),
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Trains on from the model that `live` serves, on all of a longer log, and publishes if all checks pass.

    Returns the record, in which `published` tells which it was, and `why` the reason. `skip` names checks that may
    fail, and `force` lets all fail.
    """
    with _stated(None, settings) as stated:
        from dgl_dgcnhn.recommender.nightly import update as job

        return asdict(
            job.update(local_path(live), data, stated, force, [skip] if isinstance(skip, str) else list(skip))
        )


def forget(run: PathLike, users: Any) -> str:
    """Removes those users from all that the folder holds, and keeps them out of its later models. Gives the version."""
    from dgl_dgcnhn.recommender.nightly import forget as job

    return job.forget(local_path(run), users)


def rollback(run: PathLike) -> str:
    """Brings back the model that the folder had before. Gives its version."""
    from dgl_dgcnhn.recommender.nightly import publish as job

    return job.roll_back(local_path(run))
