"""What each command calls and prints. Imports wait until they are needed, since torch and DGL take seconds to load."""

import json
import logging
import os
import time
from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from dgl_dgcnhn import api
from dgl_dgcnhn.cli.printing import print_evaluation, print_parts, print_plan, print_summary, print_test, print_training
from dgl_dgcnhn.config import Settings, make_config
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.jobs.settings import gather_settings, parse_assignments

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

    forecast = job.plan(options.data or job.Counts(*sizes), options.ranks, stated)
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


def fit(options: Namespace) -> None:
    """Find the best model for a log within a time budget, and compare it with the baselines."""
    started, stated = time.perf_counter(), _stated(options)
    from dgl_dgcnhn.jobs.fit import job

    metrics = job.fit(options.data, options.out, stated, options.minutes, options.trials, options.resume, started)
    if leads():
        print_test(metrics)


def evaluate(options: Namespace) -> None:
    """Score finished runs on a later log, beside the baselines."""
    results = api.evaluate(options.runs, options.on, settings=_stated(options))
    print(json.dumps(results)) if options.json else print_evaluation(results)


def split(options: Namespace) -> None:
    """Write the train, validation and test pairs, for other tools."""
    from dgl_dgcnhn.cli.lists import write_lists
    from dgl_dgcnhn.data.dataset import describe, read_dataset
    from dgl_dgcnhn.data.events import SPLITS
    from dgl_dgcnhn.jobs.split import split_tables
    from dgl_dgcnhn.store.locks import new_folder

    config = make_config(_stated(options))
    with new_folder(options.out) as staging:
        dataset = read_dataset(options.data, config.data)
        describe(dataset.summary())
        staging.mkdir()
        for name in (name for name in SPLITS if getattr(dataset, name).nnz):
            write_lists(split_tables(dataset, name), staging / f"{name}.{options.format}", options.spreadsheet)


def _list_filters(options: Namespace) -> dict[str, Any]:
    from dgl_dgcnhn.cli.lists import read_id_list
    from dgl_dgcnhn.store.files import refuse_to_overwrite

    if options.out:
        if options.out.suffix.lower() not in (".csv", ".parquet"):
            raise UserError(f"Can't tell the format of {options.out}. End its name in .csv or .parquet.")
        refuse_to_overwrite(options.out, options.force)
    return {"k": options.k, "items": read_id_list(options.items), "exclude_items": read_id_list(options.exclude_items)}


def _loaded(options: Namespace, device: str) -> "Recommender":
    recommender = api.load(options.run, device)
    return recommender.with_items(options.new_items) if options.new_items else recommender


def recommend(options: Namespace) -> None:
    """List the best items for known users, unknown ones, or a new user's history."""
    from dgl_dgcnhn.cli.lists import read_id_list, write_lists

    filters, recommender = _list_filters(options) | {"new_only": options.new_only}, _loaded(options, options.device)
    if options.history:
        write_lists([recommender.fold_in(options.history, **filters)], options.out, options.spreadsheet)
        return
    users = options.user or read_id_list(options.users)
    if cold := recommender.cold_users(users).to_pylist():
        log.warning("Users unknown to training get popular items: %d, such as %r.", len(cold), cold[0])
    marked = options.source
    if marked is None:
        marked = (
            bool(cold)
            or recommender.has_features
            or (options.out is not None and options.out.suffix.lower() == ".parquet")
        )
    tables = recommender.recommend_batches(users, **filters)
    write_lists((t if marked else t.drop_columns("source") for t in tables), options.out, options.spreadsheet)


def similar(options: Namespace) -> None:
    """List the items nearest to some items, by cosine."""
    from dgl_dgcnhn.cli.lists import write_lists

    filters = _list_filters(options)
    write_lists([_loaded(options, options.device).similar(options.item, **filters)], options.out, options.spreadsheet)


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


def doctor(options: Namespace) -> None:
    """Show versions, devices and what a run would use, and check the kernels' numbers."""
    config = make_config(_stated(options))
    from dgl_dgcnhn.jobs.doctor import examine

    for name, finding in examine(config):
        print(f"{name:<12}{finding}")
