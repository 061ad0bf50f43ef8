"""Gathers runs into one page that needs no network and no script."""

import logging
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from dgl_dgcnhn.data.catalogue import read_titles
from dgl_dgcnhn.report import charts
from dgl_dgcnhn.report.examples import examples
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.published import FinishedRun
from dgl_dgcnhn.store.runs import RunFolder
from dgl_dgcnhn.store.search import FitFolder

log = logging.getLogger(__name__)


def _read(number: int, path: Path) -> charts.Run:
    run = FinishedRun(path)
    return charts.Run(
        number,
        str(path),
        run.config,
        run.summary,
        run.info().fingerprint,
        run.history(),
        run.metrics(),
        FitFolder(run).plan() if RunFolder(path).info().fingerprint == run.info().fingerprint else None,
        examples(run),
    )


def write_report(paths: Sequence[Path], out: Path, force: bool, titles: Path | None, title_column: str | None) -> None:
    files.refuse_to_overwrite(out, force)
    runs = [_read(number, path) for number, path in enumerate(paths, 1)]
    k = runs[0].config.eval.monitor_k
    tested = [run for run in runs if f"recall@{k}" in run.metrics["test"]]
    settings = [run.config.settings() for run in runs]
    differing = [key for key in settings[0] if any(other[key] != settings[0][key] for other in settings)]
    shown = [item for run in runs for example in run.examples for item in example.history + example.listed]
    named = (
        read_titles(titles, shown, FinishedRun(paths[0]).ids("item"), runs[0].config.data, title_column)
        if titles
        else {}
    )
    if titles and not named:
        log.warning("Warning: %s has no title for any item shown, such as %r.", titles, shown[0])
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(
        resources.files("dgl_dgcnhn.report").joinpath("page.html").read_text(encoding="utf-8")
    )
    page = template.render(
        runs=runs,
        titles=named,
        tested=tested,
        k=k,
        charts=charts,
        mixed_data=len({run.fingerprint for run in runs}) > 1,
        settings={key: [each[key] for each in settings] for key in settings[0]},
        differing=differing,
    )
    files.write_text(out, page)
