"""Runs the paper's experiments, and sets our figures beside the published ones. Run it again to continue."""

import argparse
import fnmatch
import logging
from collections.abc import Sequence
from pathlib import Path

import dgl_dgcnhn
from benchmarks.paper import pictures, tables
from benchmarks.paper.experiments import Experiment, experiments
from dgl_dgcnhn.common.progress import log, logging_to_stderr
from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.recommender.jobs.stated import parse_assignments


def run(experiment: Experiment, seed: int, datasets: Path, out: Path, stated: Settings) -> None:
    folder = experiment.folder(out, seed)
    if not (folder / "metrics.json").exists():
        log.info("== %s, seed %d", experiment.key, seed)
        settings, data = experiment.settings | {"train.seed": seed} | stated, datasets / experiment.data
        dgl_dgcnhn.train(data, folder, config=experiment.config, settings=settings, resume=folder.exists())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__)
    parser.add_argument(
        "datasets", type=Path, help="holds gowalla/, yelp2018/ or amazon-book/; absent ones are skipped"
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--only", nargs="*", default=["*"], metavar="PATTERN", help="as in 'gowalla/*'; none: only report"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args(arguments)
    present = [e for e in experiments() if (options.datasets / e.data).exists()]
    chosen = [e for pattern in options.only for e in present if fnmatch.fnmatch(e.key, pattern)]
    if options.only and not chosen:
        parser.error(f"no experiment matches --only and has its data in {options.datasets}")
    with logging_to_stderr(logging.INFO):
        for experiment in chosen:
            for seed in options.seeds:
                run(experiment, seed, options.datasets, options.out, parse_assignments(options.set))
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.md").write_text(page := tables.page(options.datasets, options.out))
    pictures.recall_against_coverage(options.out)
    pictures.recall_by_depth(options.out)
    print(page)


if __name__ == "__main__":
    main()
