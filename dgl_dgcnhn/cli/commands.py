"""The commands that read data, train and report. Imports wait until they are needed, since torch takes seconds."""

import json
import os
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from dgl_dgcnhn import api
from dgl_dgcnhn.cli import printing
from dgl_dgcnhn.cli.lists import write_lists
from dgl_dgcnhn.cli.options import (
    CountOption,
    Data,
    Force,
    Json,
    LocalRun,
    OptionalPlace,
    Place,
    RunArgument,
    Several,
    Spreadsheet,
    Stated,
)
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.jobs.stated import config_of, parse_assignments, shipped_folder
from dgl_dgcnhn.recommender.records.runs import RunFolder
from dgl_dgcnhn.storage.locations import location
from dgl_dgcnhn.storage.locks import new_folder


def leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def inspect(data: Data, /, *, as_json: Json = False, stated: Stated = Stated()) -> None:
    """Show how some data is read: its sizes, its splits, the dropped rows and the degrees."""
    summary = api.inspect(data, settings=stated.settings())
    print(json.dumps(summary)) if as_json else printing.print_summary(summary)


def fit(
    data: Data,
    /,
    *,
    out: Place,
    minutes: float | None = None,
    trials: CountOption | None = None,
    resume: bool = False,
    stated: Stated = Stated(),
) -> None:
    """Find the best model for a log within a time budget, and compare it with the baselines.

    Args:
        out: the run's folder
        minutes: for the whole job; by default it follows the data's size. Too few are refused
        trials: at most; without --minutes, however long they take
        resume: continue the fit in --out
    """
    started = time.perf_counter()
    settings = stated.settings()
    from dgl_dgcnhn.recommender.jobs import fit as job

    metrics = job.fit(data, out, settings, minutes, trials, resume, started)
    if leads():
        printing.print_test(metrics)


def train(
    data: Data,
    /,
    *,
    out: Place,
    init_from: OptionalPlace = None,
    resume: bool = False,
    debug: bool = False,
    steps: CountOption | None = None,
    trace: OptionalPlace = None,
    stated: Stated = Stated(),
) -> None:
    """Train and evaluate on data or its parts, alone or under torchrun.

    Args:
        out: the run's folder
        init_from: start from that run's rows, matched by id
        resume: continue from the newest checkpoint in --out
        debug: a few checked, deterministic steps in one process
        steps: with --debug or --trace: how many, by default 5
        trace: write a torch profiler trace of some steps, on all ranks, to this file
    """
    settings = stated.settings()
    if steps and not (debug or trace):
        raise UserError("--steps belongs to --debug or --trace. Add one of them, or set train.epochs.")
    if resume and debug:
        raise UserError("--debug starts a run of its own, so it can't --resume one. Choose another --out.")
    from dgl_dgcnhn.recommender.jobs import train as job
    from dgl_dgcnhn.trainer.training.watching import Watchers

    metrics = job.train(data, out, settings, resume, init_from, Watchers(None, trace, debug, steps or Watchers.steps))
    if leads():
        printing.print_training(metrics)
        printing.print_share_trained(RunFolder(out).info().summary)


def partition(
    data: Data, /, *, parts: CountOption, out: Place, method: str = "auto", stated: Stated = Stated()
) -> None:
    """Split the data, and cut its graph into parts for the ranks.

    Args:
        parts: best the ranks, or a divisor of them; parts run on any number
        out: the parts' folder
        method: metis, balanced (quick), or auto, which goes by the size
    """
    config = config_of(stated.settings())
    from dgl_dgcnhn.trainer import partition as job

    printing.print_parts(job.partition(data, parts, out, config.data, method))


def plan(
    data: Data | None = None,
    /,
    *,
    ranks: CountOption,
    users: CountOption | None = None,
    items: CountOption | None = None,
    interactions: CountOption | None = None,
    rates: Path | None = None,
    as_json: Json = False,
    stated: Stated = Stated(),
) -> None:
    """Show each layout's memory and traffic on that many ranks, and whether it fits.

    Args:
        users: with --items and --interactions, in place of DATA or its parts
        rates: the folder of `doctor --full`, to use the rates that it measured
    """
    settings = stated.settings()
    sizes = [size for size in (users, items, interactions) if size]
    if len(sizes) != (0 if data else 3):
        raise UserError("`plan` needs either DATA, or all of --users, --items and --interactions. Give one of the two.")
    from dgl_dgcnhn.recommender.jobs import plan as job

    forecast = job.plan(data or job.Counts(*sizes), ranks, settings, rates)
    print(json.dumps(asdict(forecast))) if as_json else printing.print_plan(forecast)


def evaluate(
    runs: list[str],
    /,
    *,
    on: Annotated[list[str], Parameter(consume_multiple=1, metavar="DATA")],
    next_event: Annotated[bool, Parameter(name="--next")] = False,
    minutes: float | None = None,
    as_json: Json = False,
    stated: Stated = Stated(),
) -> None:
    """Score finished runs on a later log, beside the baselines.

    Args:
        on: what the users did after the runs' data ends
        next_event: score each user's last event, from the events before it
        minutes: for the baselines, by default 0.5
    """
    results = api.evaluate(runs, on, next_event=next_event, minutes=minutes, settings=stated.settings())
    print(json.dumps(results)) if as_json else printing.print_evaluation(results)


def split(
    data: Data,
    /,
    *,
    out: Place,
    format: Literal["parquet", "csv"] = "parquet",
    spreadsheet: Spreadsheet = None,
    stated: Stated = Stated(),
) -> None:
    """Write the train, validation and test pairs into a folder, for other tools."""
    from dgl_dgcnhn.recommender.jobs import split as job

    config = config_of(stated.settings())
    job.split(
        data, out, config.data, lambda tables, stem: write_lists(tables, stem.with_suffix(f".{format}"), spreadsheet)
    )


def tune(
    data: Data,
    /,
    *,
    out: Place,
    trials: CountOption = 20,
    search: Annotated[list[str] | None, Parameter(metavar="KEY=RANGE")] = None,
    stated: Stated = Stated(),
) -> None:
    """Search settings on validation data, write the winner, and refit it on train plus validation.

    Args:
        out: the search's folder; give the same one again to continue
        trials: in all
        search: LOW:HIGH, LOW:HIGH:log or A,B,C; may be repeated. By default, train.l2 and train.lr are searched
    """
    settings = stated.settings()
    from dgl_dgcnhn.recommender.jobs import tune as job

    printing.print_training(job.tune(data, out, settings, parse_assignments(search or ()), trials))


def publish(run: RunArgument, /, *, to: Path, force: bool = False) -> None:
    """Copy a finished run's model into a served folder, in one step, and print its version.

    Args:
        to: the folder that is served
        force: even if it lacks most of the served users or items
    """
    print(api.publish(run, to, force=force))


def update(
    live: LocalRun,
    data: Data,
    /,
    *,
    skip: Annotated[list[str] | None, Parameter(metavar="CHECK")] = None,
    force: bool = False,
    stated: Stated = Stated(),
) -> int:
    """Train on from the served model, and publish if all checks pass. The status is 3 if it was not published.

    Args:
        live: the folder that is served
        data: the whole log, with its newest events
        skip: publish although this check fails; may be repeated
        force: publish whatever the checks say
    """
    done = api.update(live, data, force=force, skip=skip or (), settings=stated.settings())
    if not leads():
        return 0
    print(done["why"])
    return 0 if done["published"] else 3


def forget(run: LocalRun, /, *, user: Several) -> None:
    """Remove users from all that a folder holds, keep them out of its later models, and print its new version."""
    print(api.forget(run, user))


def rollback(run: LocalRun, /) -> None:
    """Bring back the model that a folder had before, and print its version."""
    print(api.rollback(run))


def report(
    runs: list[str],
    /,
    *,
    out: Place = Path("report.html"),
    titles: OptionalPlace = None,
    title_column: str | None = None,
    force: Force = False,
) -> None:
    """Write one self-contained HTML page about some runs.

    Args:
        titles: a table of the items' ids and titles, by default the run's catalogue
        title_column: if it has no usual name, such as title
    """
    from dgl_dgcnhn.recommender.report.page import write_report

    write_report(list(map(location, runs)), out, force, titles, title_column)
    print(out)


def download(name: str, /, *, out: Path | None = None, mirror: str | None = None) -> None:
    """Fetch a public data set, and print the path to pass as DATA.

    Args:
        name: gowalla, yelp2018, amazon-book, ml-100k, ml-1m or ml-25m
        out: by default, your cache folder
        mirror: another address that holds the same files
    """
    from dgl_dgcnhn.data.download import download

    print(download(name, out, mirror))


def scripts(*, out: Path = Path("launch")) -> None:
    """Write the launch scripts for one machine, several, Slurm and Kubernetes into a new folder."""
    with new_folder(out) as staging:
        staging.mkdir()
        for file in (file for file in shipped_folder("launch").iterdir() if file.is_file()):
            (staging / file.name).write_bytes(content := file.read_bytes())
            if content.startswith(b"#!"):  # which a wheel doesn't keep executable
                (staging / file.name).chmod(0o755)
    print(out)


def _doctor_in_full(settings: Settings, out: Path | None, force: bool, timeout: int) -> None:
    from dgl_dgcnhn.trainer.doctor.full import prove, versions

    printing.print_findings(versions().items())
    found, file = prove(
        "dgl_dgcnhn.recommender.jobs.doctor_worker", settings, out, force, timeout, printing.print_check
    )
    counts = Counter(check.status for check in found.checks)
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['not run']} not run. The report is {file}")
    if failed := [check for check in found.checks if check.status == "failed"]:
        first = failed[0]
        others = f" So did {len(failed) - 1} more." if len(failed) > 1 else ""
        cause = f"The check {first.name!r} failed on {first.on}: {first.finding.rstrip('.')}."
        raise UserError(f"{cause}{others} The logs are in {file.parent}")


def doctor(
    *,
    full: bool = False,
    out: Path | None = None,
    timeout: CountOption | None = None,
    force: Force = False,
    stated: Stated = Stated(),
) -> None:
    """Show versions, devices and what a run would use, and check the kernels' numbers.

    Args:
        full: prove every kernel, layout and device, in a few minutes
        out: with --full: the report's folder, by default a temporary one
        timeout: with --full: the seconds for each check, by default 90
    """
    settings = stated.settings()
    config = config_of(settings)
    if full:
        _doctor_in_full(settings, out, force, timeout or 90)
    elif out or timeout or force:
        raise UserError("--out, --timeout and --force belong to --full. Add it.")
    else:
        from dgl_dgcnhn.trainer.doctor.overview import examine

        printing.print_findings(examine(config))
