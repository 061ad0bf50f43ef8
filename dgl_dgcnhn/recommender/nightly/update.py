"""One `update` command: fine-tune the served model, compare the two on events that neither has seen, and publish."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import Dataset
from dgl_dgcnhn.data.summary import SPLITS
from dgl_dgcnhn.errors import NoEvents, UserError
from dgl_dgcnhn.recommender.evaluation.compare import untested
from dgl_dgcnhn.recommender.jobs.settings import runtime_of, with_tables_found
from dgl_dgcnhn.recommender.jobs.train import train_and_store
from dgl_dgcnhn.recommender.model.stored import StoredModel
from dgl_dgcnhn.recommender.nightly.candidate import Judgement, judge
from dgl_dgcnhn.recommender.nightly.newer_data import NewerData, read_newer
from dgl_dgcnhn.recommender.nightly.publish import replace_model
from dgl_dgcnhn.recommender.records.published import FinishedRun, settle
from dgl_dgcnhn.recommender.records.runs import RunFolder, Tested
from dgl_dgcnhn.recommender.records.updates import CHECKS, Faults, Update, record, refused_events
from dgl_dgcnhn.recommender.settings import Config, make_config
from dgl_dgcnhn.recommender.terms.log import Context
from dgl_dgcnhn.recommender.terms.term import Table
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.trainer.distributed.folder import claimed
from dgl_dgcnhn.trainer.distributed.joining import joined
from dgl_dgcnhn.trainer.distributed.leader import Leader
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.job import Start
from dgl_dgcnhn.trainer.settings import RuntimeConfig
from dgl_dgcnhn.trainer.training.local_model import Diverged
from dgl_dgcnhn.trainer.training.source import agree_on_settings
from dgl_dgcnhn.trainer.training.trainer import fine_tuning

log = logging.getLogger(__name__)

# The shares of a full training's steps: for the candidate, and then for all the data.
_FIRST_SHARE = 0.03
_SECOND_SHARE = 0.08
_CHANGED = 0.1  # an item whose degree has changed by this share gets its neighbours anew,
_OTHERS = 0.1  # and so does this share of the others
_OF_A_MACHINE = tuple(f"runtime.{name}" for name in RuntimeConfig.model_fields if name not in ("kernel", "precision"))
_LEARNED_LITTLE = 0.5  # of an item's events, if the served model had no more than that share


@dataclass(frozen=True)
class _Decision:
    publish: bool
    why: str
    faults: Faults = field(default_factory=dict)
    new_events: int = 0
    judgement: Judgement | None = None


def _decided(newer: NewerData, skipped: set[str], judgement: Judgement | None = None) -> _Decision:
    """Without a `judgement` of the candidate, it goes by the data alone."""
    faults = newer.faults | ({"model": judgement.why} if judgement and not judgement.is_sound else {})
    if refused := [check for check in faults if check not in skipped]:
        causes = "; ".join(f"check {check}: {faults[check].rstrip('.')}" for check in refused)
        why = f"{causes}. To publish all the same, pass {' '.join(f'--skip {check}' for check in refused)}"
    else:
        overridden = f" It failed {' and '.join(faults)}, which you skipped." if faults else ""
        why = (judgement.why if judgement else "") + overridden
    return _Decision(not refused, why, faults, newer.judged_events, judgement)


def _config(served: FinishedRun, stated: Settings) -> Config:
    """Returns the served model's settings, for all the data and as many epochs as it was kept at."""
    own = {key: value for key, value in served.config.settings().items() if not key.startswith(_OF_A_MACHINE)}
    if served.summary["splits"]["valid"]:
        own["train.epochs"] = served.metrics()["kept_epoch"]
    always = {"data.validation": 0, "data.test": 0, "data.forgotten": own["data.forgotten"]}
    return make_config(with_tables_found(own, served.path) | {"data.until": None} | stated | always)


def _renumbered(table: Table, old: np.ndarray) -> Table:
    """Returns the rows of the items that were numbered `old`, which is -1 for a new one."""
    if np.array_equal(old, np.arange(table.shape[0])):
        return table
    known = np.flatnonzero(old >= 0)
    moved = csr_array((np.ones(len(known), np.float32), (known, old[known])), (len(old), table.shape[0]))
    return (moved @ table)[:, old.clip(min=0)].multiply(old >= 0).tocsr() if issparse(table) else moved @ table


def _carried(served: StoredModel, dataset: Dataset, config: Config) -> Context:
    """Returns the terms' warm start. One whose settings have changed starts anew."""
    old = served.lookup["item"].numbers(dataset.ids["item"])
    learned = {}
    for term, as_served in zip(config.blend.terms, served.config.blend.terms, strict=True):
        if term.warm_starts and term.fitted_by == as_served.fitted_by:
            for name in served.items.learned.keys() & {*term.stores, *term.stores_whole}:
                table = served.items.learned[name]
                learned[name] = _renumbered(table, old) if name in term.stores else table
    before = _renumbered(served.items.degree, old)
    after = dataset.training_on(*SPLITS).degrees("train")["item"]
    stale = (before == 0) | (np.abs(after - before) > np.maximum(_CHANGED * before, 1))
    stale |= np.random.default_rng(after.sum()).random(len(old)) < _OTHERS
    return Context(learned=learned, fine_tuning=_SECOND_SHARE, stale=stale, unlearned=before < _LEARNED_LITTLE * after)


def _train_twice(data: Any, live: RunFolder, config: Config, world: World, skipped: set[str], force: bool) -> _Decision:
    """Leaves the new model in the scratch folder's `final`, if it is to be published."""
    served = StoredModel(FinishedRun(live.path), world.device)
    newer: NewerData | None = None  # on rank 0

    def read() -> _Decision | None:
        nonlocal newer
        try:
            newer = read_newer(data, served, config.data, refused_events(live, served.run.version))
        except NoEvents:
            return _Decision(False, "the data hold no events.")
        if not (by_the_data := _decided(newer, skipped)).publish:
            return by_the_data
        return None if newer.new_events or force else _Decision(False, "the data hold no event that it has not seen.")

    def decide() -> _Decision:
        assert newer is not None
        return _decided(newer, skipped, judge(served, StoredModel(candidate, world.device), newer))

    def train(name: str, splits: tuple[str, ...], start: Start, context: Context, found: Tested) -> FinishedRun:
        dataset = newer.dataset.training_on(*splits) if newer else None
        run = RunFolder(live.scratch_update / name)
        of_the_run = config if name == "final" else config.changed({"eval.index_items": 0})
        train_and_store(dataset, run, of_the_run, world, False, start, context, tested=found)
        return FinishedRun(run.path)

    if early := Leader(world).lead(read):
        return early
    terms = Leader(world).lead(lambda: _carried(served, newer.dataset, config))  # type: ignore[union-attr]
    as_they_are = replace(terms, fine_tuning=_FIRST_SHARE, stale=np.zeros_like(terms.stale, bool), unlearned=None)
    candidate = train(
        "candidate", ("train",), Start(fine_tuning(_FIRST_SHARE), served.run.as_a_start()), as_they_are, untested()
    )
    decision = Leader(world).lead(decide)
    if decision.publish:
        found = decision.judgement and decision.judgement.tested
        train("final", SPLITS, Start(fine_tuning(_SECOND_SHARE), candidate.as_a_start()), terms, found or untested())
    return decision


def update(path: Path, data: Any, stated: Settings, force: bool, skip: Collection[str]) -> Update:
    """Every rank calls it, and gets the record."""
    started = time.perf_counter()
    if unknown := [check for check in skip if check not in CHECKS]:
        raise UserError(f"There is no check {unknown[0]!r} to skip. Name one of {', '.join(CHECKS)}.")
    skipped = set(CHECKS if force else skip)
    live = RunFolder(path)
    FinishedRun(path)
    with joined(runtime_of(stated)) as world, claimed(path, world):
        world.from_leader(lambda: settle(live))
        world.from_leader(lambda: files.remove(live.scratch_update))
        with world.together():
            served = FinishedRun(path)
            config = _config(served, stated)
            served.as_a_start().check_compatible(config)
        world.agree({"the served model": served.version}, "Run the command again, once every machine sees the same")
        agree_on_settings(config, world)

        def end(decision: _Decision) -> Update:
            after = (
                replace_model(FinishedRun(live.scratch_update / "final"), live) if decision.publish else served.version
            )
            why = f"{f'Published model {after}' if decision.publish else f'Kept model {after}'}: {decision.why}"
            now = datetime.now().astimezone().isoformat(timespec="seconds")
            done = Update(decision.publish, why, now, round(time.perf_counter() - started, 1), served.version, after)
            done = replace(done, failed=list(decision.faults), new_events=decision.new_events)
            if found := decision.judgement:
                done = replace(done, users=found.users, served=found.served, candidate=found.candidate)
            record(live, done)
            return done

        try:
            try:
                decision = _train_twice(data, live, config, world, skipped, force)
            except Diverged as error:
                decision = _Decision(False, f"the new one diverged. {error}")
            return Leader(world).lead(lambda: end(decision))
        finally:
            if world.leads:
                files.remove(live.scratch_update)
