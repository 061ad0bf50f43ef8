"""A resumable search over settings, scored on validation data only."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dgl_dgcnhn.config import Config, Settings, check_key, make_config
from dgl_dgcnhn.data.dataset import describe
from dgl_dgcnhn.distributed.world import join
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.jobs.source import Source, open_source
from dgl_dgcnhn.jobs.train import train
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.checkpoints import Progress
from dgl_dgcnhn.store.parts import holds_parts
from dgl_dgcnhn.store.runs import Metrics, RunFolder
from dgl_dgcnhn.store.search import Identity, SearchFolder
from dgl_dgcnhn.training import memory
from dgl_dgcnhn.training.local_model import Diverged, LocalModel
from dgl_dgcnhn.training.loop import Loop
from dgl_dgcnhn.training.trainer import Trainer

log = logging.getLogger(__name__)


def _distribution(optuna: Any, key: str, text: str | None, stated: Settings) -> Any:
    check_key(key)
    if not key.startswith(("model.", "train.")):
        raise UserError(f"{key} can't be searched, since trials must share data and metric. Search model.* or train.*")
    text = text or "null"
    if ":" not in text:
        choices = text.split(";" if ";" in text else ",")  # `;` separates choices that are lists themselves
        for choice in choices:
            make_config(stated | {key: choice})
        return optuna.distributions.CategoricalDistribution(choices)
    low, high, *scale = text.split(":")
    bounds = [make_config(stated | {key: bound}).settings()[key] for bound in (low, high)]
    kind = {int: optuna.distributions.IntDistribution, float: optuna.distributions.FloatDistribution}.get(
        type(bounds[0])
    )
    if kind is None or scale not in ([], ["log"]) or bounds[0] > bounds[1] or (scale and bounds[0] <= 0):
        raise UserError(f"{key}={text} is no range. Write LOW:HIGH, or LOW:HIGH:log with LOW above 0, or A,B,C.")
    return kind(*bounds, log=bool(scale))


def _open_study(optuna: Any, folder: SearchFolder, identity: Identity) -> Any:
    out, marker = folder.path, folder.identity_file
    if marker.exists():
        if files.read_record(marker, Identity) != identity:
            raise UserError(
                f"{out} holds a search with other data, settings or ranges. Repeat those, or choose another --out."
            )
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and holds no search. Choose another --out.")
    else:
        files.write_record(marker, identity)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    journal = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(folder.journal_file)))
    return optuna.create_study(study_name="tune", storage=journal, direction="maximize", load_if_exists=True)


def _search(
    optuna: Any, study: Any, space: dict[str, Any], trials: int, seed: int, fit: Callable[[Settings], Progress]
) -> None:
    states = optuna.trial.TrialState
    while (done := len(study.get_trials(states=(states.COMPLETE, states.PRUNED)))) < trials:
        # Seeded by the trial, so that a resumed search doesn't draw its first settings again.
        study.sampler = optuna.samplers.TPESampler(seed=(seed + done) % 2**32, n_startup_trials=5)
        trial = study.ask(space)
        shown = ", ".join(
            f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
            for key, value in trial.params.items()
        )
        try:
            progress = fit(trial.params)
        except Diverged:
            study.tell(trial, state=states.PRUNED)
            log.info("Trial %d of %d diverged: %s", done + 1, trials, shown)
            continue
        trial.set_user_attr("epochs", progress.best_epoch)
        study.tell(trial, progress.best_score)
        log.info(
            "Trial %d of %d: %.4f at epoch %d with %s",
            done + 1,
            trials,
            progress.best_score,
            progress.best_epoch,
            shown,
        )
    if not study.get_trials(states=(states.COMPLETE,)):
        raise UserError("Every trial diverged. Search lower values of train.lr, with another --out.")


def _fit(source: Source, config: Config) -> Progress:
    world = join(config.runtime)
    memory.check(config, source.part.sizes(), source.summary, world)
    loop = Loop(Trainer(LocalModel(source.part, config, world), source.summary["splits"]["train"]), None)
    loop.fit()
    return loop.progress


def tune(data: Any, out: Path, stated: Settings, search: Settings, trials: int) -> Metrics:
    """Writes best.yaml, trains it on train plus validation into refit-N, and returns that run's metrics."""
    try:
        import optuna
    except ImportError:
        raise UserError('`tune` needs Optuna. Install the tune extra: pip install ".[tune]" in a checkout.') from None
    if holds_parts(data) or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`tune` runs in one process on raw data. Start it without torchrun, on the original DATA.")
    config = make_config(stated)
    if config.data.validation == 0:
        raise UserError("`tune` needs validation data. Add --set data.validation=0.1")
    l2, lr = config.l2 or 1e-4, config.train.lr or 1e-3
    search = search or {"train.l2": f"{l2 / 10}:{l2 * 30}:log", "train.lr": f"{lr / 5}:{lr * 3}:log"}
    space = {key: _distribution(optuna, key, text, stated) for key, text in search.items()}

    source = open_source(data, config, join(config.runtime), out)
    describe(source.summary)
    if not source.summary["splits"]["valid"]:
        raise UserError("No interaction could be held out for validation. Raise data.validation, or add data.")
    fixed = {key: value for key, value in config.settings().items() if not key.startswith("runtime.")}
    folder = SearchFolder(out)
    study = _open_study(optuna, folder, Identity(source.fingerprint, fixed, search))
    _search(optuna, study, space, trials, config.train.seed, lambda chosen: _fit(source, make_config(stated | chosen)))

    best = study.best_trial
    winner = make_config(
        stated | best.params | {"data.validation": 0, "train.epochs": best.user_attrs["epochs"]}
    ).resolved()
    files.write_text(folder.best_file, winner.to_yaml())
    refit = RunFolder(folder.refit(best.number))
    log.info("The best settings are in %s, and their run is %s.", folder.best_file, refit.path)
    if refit.finished():  # the test split is scored once
        return files.read_record(refit.metrics_file, Metrics)
    return train(data, refit.path, winner.settings(), resume=refit.exists())
