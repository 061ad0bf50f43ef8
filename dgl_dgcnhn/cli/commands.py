"""What each command calls and prints. Imports wait until they are needed, since torch and DGL take seconds to load."""

import json
import logging
import os
import time
from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dgl_dgcnhn import api
from dgl_dgcnhn.cli.printing import (
    print_check,
    print_evaluation,
    print_findings,
    print_parts,
    print_plan,
    print_share_trained,
    print_summary,
    print_test,
    print_training,
)
from dgl_dgcnhn.config import RuntimeConfig, Settings, make_config
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.jobs.settings import gather_settings, parse_assignments
from dgl_dgcnhn.store.runs import RunFolder

if TYPE_CHECKING:
    from dgl_dgcnhn.serving.recommender import Recommender

log = logging.getLogger(__name__)


def leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _stated(options: Namespace) -> Settings:
    return gather_settings(options.config, parse_assignments(options.set))


def inspect(options: Namespace) -> None:
    """Show the sizes, the dropped rows and the degrees of some data."""
    summary = api.inspect(options.data, settings=_stated(options))
    if options.json:
        print(json.dumps(summary))
    else:
        print_summary(summary)


def partition(options: Namespace) -> None:
    """Split the data, and cut its graph into parts for the ranks."""
    config = make_config(_stated(options))
    from dgl_dgcnhn.jobs.partition import partition

    print_parts(partition(options.data, options.parts, options.out, config.data, options.method))


def plan(options: Namespace) -> None:
    """Show each layout's memory and traffic on that many ranks, and whether it fits."""
    stated, sizes = _stated(options), (options.users, options.items, options.interactions)
    if any(sizes) if options.data else not all(sizes):
        raise UserError("`plan` needs either DATA, or all of --users, --items and --interactions. Give one of the two.")
    from dgl_dgcnhn.jobs import plan as job

    forecast = job.plan(options.data or job.Counts(*sizes), options.ranks, stated, options.rates)
    print(json.dumps(asdict(forecast))) if options.json else print_plan(forecast)


def train(options: Namespace) -> None:
    """Train and evaluate, alone or under torchrun."""
    stated = _stated(options)
    if (options.steps or options.trace) and not options.debug:
        raise UserError("--steps and --trace belong to --debug. Add it, or set train.epochs.")
    from dgl_dgcnhn.jobs import train as job
    from dgl_dgcnhn.training.debug import Debug

    debug = Debug(options.steps or 5, options.trace) if options.debug else None
    metrics = job.train(options.data, options.out, stated, options.resume, options.init_from, debug)
    if leads():
        print_training(metrics)
        print_share_trained(RunFolder(options.out).info().summary)


def fit(options: Namespace) -> None:
    """Find the best model for a log within a time budget, and compare it with the baselines."""
    started, stated = time.perf_counter(), _stated(options)
    from dgl_dgcnhn.jobs.fit import job

    metrics = job.fit(options.data, options.out, stated, options.minutes, options.trials, options.resume, started)
    if leads():
        print_test(metrics)


def evaluate(options: Namespace) -> None:
    """Score finished runs on a later log, beside the baselines."""
    results = api.evaluate(options.runs, options.on, minutes=options.minutes, settings=_stated(options))
    print(json.dumps(results)) if options.json else print_evaluation(results)


def split(options: Namespace) -> None:
    """Write the train, validation and test pairs, for other tools."""
    from dgl_dgcnhn.cli.lists import write_lists
    from dgl_dgcnhn.data.dataset import describe, read_dataset
    from dgl_dgcnhn.jobs.split import dislikes_table, split_tables
    from dgl_dgcnhn.store.dataset import SPLITS
    from dgl_dgcnhn.store.locks import new_folder

    config = make_config(_stated(options))
    with new_folder(options.out) as staging:
        dataset = read_dataset(options.data, config.data)
        describe(dataset.summary())
        staging.mkdir()
        for name in (name for name in SPLITS if getattr(dataset, name).nnz):
            write_lists(split_tables(dataset, name), staging / f"{name}.{options.format}", options.spreadsheet)
        if dataset.dislikes:
            write_lists([dislikes_table(dataset)], staging / f"dislikes.{options.format}", options.spreadsheet)


def _check_output(options: Namespace) -> None:
    from dgl_dgcnhn.store.files import refuse_to_overwrite

    if options.out:
        if options.out.suffix.lower() not in (".csv", ".parquet"):
            raise UserError(f"Can't tell the format of {options.out}. End its name in .csv or .parquet.")
        refuse_to_overwrite(options.out, options.force)


def _list_filters(options: Namespace) -> dict[str, Any]:
    from dgl_dgcnhn.cli.lists import read_id_list
    from dgl_dgcnhn.serving.filters import parse_where

    lists = {"items": read_id_list(options.items), "exclude_items": read_id_list(options.exclude_items)}
    return {"k": options.k, "where": parse_where(options.where), **lists}


def _loaded(options: Namespace, device: str) -> "Recommender":
    recommender = api.load(options.run, device)
    return recommender.with_items(options.new_items) if options.new_items else recommender


def _write_recommended(options: Namespace, recommender: "Recommender", users: Any, out: Path | None) -> None:
    from dgl_dgcnhn.cli.lists import write_lists

    asked = _list_filters(options) | {"new_only": options.new_only, "explain": options.explain}
    if options.history and not users:
        table = recommender.fold_in(options.history, **asked)
        if options.source and "source" not in table.column_names:  # which is left out where all rows are the model's
            table = table.add_column(table.column_names.index("score") + 1, "source", pa.repeat("model", len(table)))
        elif options.source is False and "source" in table.column_names:
            table = table.drop_columns("source")
        write_lists([table], out, options.spreadsheet)
        return
    fresh = {users[0]: options.history} if options.history else options.fresh
    if cold := recommender.cold_users(users).to_pylist():
        unless = " unless they have fresh events" * bool(fresh)
        log.warning("Users unknown to training get popular items%s: %d, such as %r.", unless, len(cold), cold[0])
    marked = options.source
    if marked is None:
        marked = bool(cold) or recommender.has_features or (out is not None and out.suffix.lower() == ".parquet")
    tables = recommender.recommend_batches(users, fresh=fresh, exclude=options.exclude, **asked)
    write_lists((t if marked else t.drop_columns("source") for t in tables), out, options.spreadsheet)


def recommend(options: Namespace) -> None:
    """List the best items for known users, unknown ones, or a new user's history."""
    from dgl_dgcnhn.cli.lists import read_id_list

    if not (options.user or options.users or options.all_users or options.history):
        raise UserError("One of --user, --users, --all-users and --history is required. See `dgcnhn recommend --help`.")
    if options.history and (options.users or options.all_users or options.fresh or len(options.user or ()) > 1):
        raise UserError("--history is that of a new user, or of one --user. For several users, give --fresh alone.")
    if options.history and options.exclude and not options.user:
        raise UserError("--exclude needs to know the user. Name it with --user, or use --exclude-items.")
    if options.all_users and (int(os.environ.get("WORLD_SIZE", 1)) > 1 or (options.out and not options.out.suffix)):
        if options.out is None or options.out.suffix.lower() == ".csv":
            raise UserError("Each rank writes a Parquet file. Name their folder, as in --out lists")
        from dgl_dgcnhn.jobs.all_users import list_in_parts

        load, write = partial(_loaded, options, options.device), partial(_write_recommended, options)
        list_in_parts(load, write, options.out, RuntimeConfig(device=options.device), options.force)
    else:
        _check_output(options)
        users = options.user or read_id_list(options.users)
        _write_recommended(options, _loaded(options, options.device), users, options.out)


def similar(options: Namespace) -> None:
    """List the items nearest to some items, by cosine."""
    from dgl_dgcnhn.cli.lists import write_lists

    _check_output(options)
    table = _loaded(options, options.device).similar(options.item, **_list_filters(options))
    write_lists([table], options.out, options.spreadsheet)


def score(options: Namespace) -> None:
    """Score given pairs of a user and an item, to re-rank candidates."""
    from dgl_dgcnhn.cli.lists import write_lists

    _check_output(options)
    table = _loaded(options, options.device).score(options.pairs, fresh=options.fresh, explain=options.explain)
    write_lists([table], options.out, options.spreadsheet)


def serve(options: Namespace) -> None:
    """Answer over HTTP, always from the newest sound model in the folder."""
    from dgl_dgcnhn.jobs.serve import serve

    serve(options.run, options.host, options.port, options.no_auth, options.device, options.threads, options.new_items)


def publish(options: Namespace) -> None:
    """Copy a finished run's model into a served folder, in one step, and print its version."""
    print(api.publish(options.run, options.to, force=options.force))


def rollback(options: Namespace) -> None:
    """Bring back the model that a folder had before, and print its version."""
    print(api.rollback(options.run))


def export(options: Namespace) -> None:
    """Write users.parquet and items.parquet: the vectors, and all else that repeats the ranking."""
    _loaded(options, "cpu").export(options.out, force=options.force)


def tune(options: Namespace) -> None:
    """Search settings on validation data, write the winner, and refit it on train plus validation."""
    stated = _stated(options)
    from dgl_dgcnhn.jobs.tune import tune

    print_training(tune(options.data, options.out, stated, parse_assignments(options.search), options.trials))


def report(options: Namespace) -> None:
    """Write one self-contained HTML page about some runs."""
    from dgl_dgcnhn.report.page import write_report

    write_report(options.runs, options.out, options.force, options.titles, options.title_column)
    print(options.out)


def download(options: Namespace) -> None:
    """Fetch a public data set, and print the path to pass as DATA."""
    from dgl_dgcnhn.data.download import download

    print(download(options.name, options.out, options.mirror))


def _doctor_in_full(options: Namespace, stated: Settings) -> None:
    from dgl_dgcnhn.jobs.doctor.full import prove, versions

    print_findings(versions().items())
    report, file = prove(stated, options.out, options.force, options.timeout or 90, print_check)
    counts = Counter(check.status for check in report.checks)
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['not run']} not run. The report is {file}")
    if failed := [check for check in report.checks if check.status == "failed"]:
        first = failed[0]
        others = f" So did {len(failed) - 1} more." * (len(failed) > 1)
        cause = f"The check {first.name!r} failed on {first.on}: {first.finding.rstrip('.')}."
        raise UserError(f"{cause}{others} The logs are in {file.parent}")


def doctor(options: Namespace) -> None:
    """Show versions, devices and what a run would use, and check the kernels' numbers."""
    stated = _stated(options)
    config = make_config(stated)
    if options.full:
        _doctor_in_full(options, stated)
    elif options.out or options.timeout or options.force:
        raise UserError("--out, --timeout and --force belong to --full. Add it.")
    else:
        from dgl_dgcnhn.jobs.doctor.overview import examine

        print_findings(examine(config))
