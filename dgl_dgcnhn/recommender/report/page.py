"""Gathers runs into one page that needs no network and no script."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from importlib import resources

import pyarrow as pa
import pyarrow.compute as pc
from jinja2 import Environment, StrictUndefined

from dgl_dgcnhn.common.settings import in_short
from dgl_dgcnhn.data.catalogue import read_titles, title_column
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.jobs.settings import with_tables_found
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.records.runs import RunFolder
from dgl_dgcnhn.recommender.records.search import FitFolder, Plan
from dgl_dgcnhn.recommender.report import charts
from dgl_dgcnhn.recommender.report.examples import examples, similar_items
from dgl_dgcnhn.recommender.search.presets.baselines import EASE, POPULAR
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locations import Location, location

log = logging.getLogger(__name__)


def _notes(run: FinishedRun, plan: Plan | None) -> list[str]:
    if plan:
        return plan.notes
    compared = run.metrics()["comparison"]["baselines"] if "comparison" in run.metrics() else {}
    note = "EASE is left out, and the other baselines are tuned only briefly. `fit` tunes them in full."
    return [note] if POPULAR in compared and EASE not in compared else []


def _read(number: int, path: Location) -> charts.Run:
    run = FinishedRun(path)
    plan = FitFolder(run).plan() if RunFolder(path).info().fingerprint == run.info().fingerprint else None
    if plan and plan.sample_pairs and (sample := FitFolder(run).of_the_sample.plan()):  # which has the trials
        plan.trials = sample.trials
        plan.results["winner"] = sample.results["winner"]
    return charts.Run(
        number,
        str(path),
        run.config,
        run.summary,
        run.info().fingerprint,
        run.history(),
        run.metrics(),
        plan,
        examples(run),
        similar_items(run),
        _notes(run, plan),
    )


def _titles(run: FinishedRun, items: list[str], file: Location | None, column: str | None) -> dict[str, str]:
    """By default they are those of the run's catalogue; without its file, in the lower case that the model has."""
    if file:
        if not (named := read_titles(file, items, run.ids("item"), run.config.data, column)):
            log.warning("Warning: %s has no title for any item shown, such as %r.", file, items[0])
        return named
    if not run.config.data.item_features:
        return {}
    with suppress(UserError):
        catalogue = location(with_tables_found(run.config.settings(), run.path)["data.item_features"])
        return read_titles(catalogue, items, run.ids("item"), run.config.data, column)
    values = run.model.feature_values()
    name = title_column(values["column"].unique().cast(pa.string()).to_pylist(), column)
    rows = values.filter(pc.equal(values["column"], name or ""))
    ids = run.ids("item").take(rows["item"]).cast(pa.large_string())
    shown = pc.is_in(ids, pa.array(items, pa.large_string()))
    # Of a title that commas part, the whole comes last.
    return dict(zip(ids.filter(shown).to_pylist(), rows["value"].filter(shown).to_pylist(), strict=True))


def write_report(
    paths: Sequence[Location], out: Location, force: bool, titles: Location | None, column: str | None
) -> None:
    files.refuse_to_overwrite(out, force)
    runs = [_read(number, path) for number, path in enumerate(paths, 1)]
    k = runs[0].config.eval.monitor_k
    tested = [run for run in runs if f"recall@{k}" in run.metrics["test"]]
    settings = [run.config.settings() for run in runs]
    differing = [key for key in settings[0] if any(other[key] != settings[0][key] for other in settings)]
    shown = [item for run in runs for example in run.examples for item in example.history + example.listed]
    shown += [item for run in runs for query, others in run.similar.items() for item in (query, *others)]
    named = _titles(FinishedRun(paths[0]), shown, titles, column)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    page = template.render(
        runs=runs,
        titles=named,
        tested=tested,
        k=k,
        charts=charts,
        mixed_data=len({run.fingerprint for run in runs}) > 1,
        settings={key: [in_short(each[key]) for each in settings] for key in settings[0]},
        differing=differing,
    )
    files.write_text(out, page)
