"""Results as text."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from dgl_dgcnhn.data.reading import a_few

if TYPE_CHECKING:
    from dgl_dgcnhn.data.summary import Summary
    from dgl_dgcnhn.recommender.jobs.plan import Forecast
    from dgl_dgcnhn.recommender.records.runs import Metrics
    from dgl_dgcnhn.trainer.doctor_report import CheckResult
    from dgl_dgcnhn.trainer.parts import Manifest


_KINDS = {"new": "New to the user", "repeated": "Repeated", "reminded": "Known to the user"}
_RATES = {"columns_per_second": "arithmetic", "bytes_per_second": "bandwidth", "delay_seconds": "delay"}


def _print_reading(reading: dict[str, Any]) -> None:
    def quoted(names: list[str]) -> str:
        return a_few([repr(name[:80]) for name in names], 20)

    lines = {
        "files" if split == "all" else f"{split} files": a_few(names, 20) for split, names in reading["files"].items()
    }
    lines |= {"skipped files": a_few(reading["skipped"], 20)} if reading["files"] else {}
    lines |= {
        f"{'event type' if role == 'event' else role} column": quoted(names)
        for role, names in reading["columns"].items()
    }
    lines |= {"ignored columns": quoted(reading["ignored"])}
    lines |= {f"some {ntype} ids": quoted(ids) for ntype, ids in reading["examples"].items()}
    for what in ("feature", "attribute"):
        if kinds := reading[f"{what}s"]:
            lines[f"{what} columns"] = a_few([f"{name!r} as {kind}" for name, kind in kinds.items()], 20)
    types = sorted(reading["types"].items(), key=lambda entry: -entry[1]["rows"])
    if types:
        lines["event types"] = a_few([f"{name[:80]!r} {x['rows']:,} as {x['taken_for']}" for name, x in types], 30)
    if ties := reading["ties"]:
        lines["tied events"] = (
            f"{ties['events']:,} share their user and time with another, and are taken {ties['taken']}"
        )
    for name, text in lines.items():
        print(f"{name:<20}{text or 'none'}")


def print_summary(summary: dict[str, Any]) -> None:
    if "reading" in summary:
        _print_reading(summary.pop("reading"))
    degrees = summary.pop("degrees")
    of_fit = summary.pop("fit", None)
    for name in (
        "conventions",
        "last_second",
        "stray_seconds",
        "given_splits",
        "target_event",
        "graph",
    ):  # the lines above and the log have told them
        summary.pop(name, None)
    for name, value in (summary | {f"{kind[:-1]} degrees": row for kind, row in degrees.items()}).items():
        text = ", ".join(f"{key} {n:,}" for key, n in value.items()) if isinstance(value, dict) else f"{value:,}"
        print(f"{name.replace('_', ' '):<20}{text or 'none'}")
    if of_fit:
        split = of_fit["split"]
        sizes = ", ".join(f"{name} {count:,}" for name, count in of_fit["splits"].items())
        print(f"{'split of fit':<20}{f'{split}: {sizes}. ' if split else ''}{of_fit['why']}")
        if target := of_fit.get("target_event"):
            print(
                f"{'target of fit':<20}{target[:80]!r}. The other types are evidence; data.target_event changes that."
            )


def print_parts(manifest: "Manifest") -> None:
    columns = ("users", "items", "edges", "halo_users", "halo_items")
    print("part" + "".join(f"{name.replace('_', ' '):>13}" for name in columns))
    for number, part in enumerate(map(dict, manifest.parts)):
        print(f"{number:>4}" + "".join(f"{part[name]:>13,}" for name in columns))
    cut = sum(part["cut"] for part in manifest.parts)
    edges = manifest.summary["splits"]["train"]
    print(f"cut: {cut:,} of {edges:,} training interactions ({cut / edges:.1%}), by {manifest.method}")


def print_plan(forecast: "Forecast") -> None:
    fastest = min(option.seconds for option in forecast.options)
    width = max(len(name) for name in (*(str(option.layout) for option in forecast.options), *forecast.refused))
    print(f"{'a rank of':<{width}}{'memory, GiB':>14}{'sent a step, MiB':>19}{'relative time':>16}{'fits':>7}")
    for option in forecast.options:
        costs = f"{option.memory / 2**30:>14,.2f}{option.traffic / 2**20:>19,.1f}{option.seconds / fastest:>16.2f}"
        print(f"{option.layout!s:<{width}}{costs}{'yes' if option.fits else 'no':>7}")
    for layout, obstacle in forecast.refused.items():
        print(f"{layout:<{width}}   {obstacle}")
    print(
        f"A {forecast.device} rank has {forecast.limit / 2**30:.3g} GiB; runtime.memory_limit_gib states another size."
    )
    print(f"Halos are {forecast.halos}.")
    if measured := [_RATES[name] for name in _RATES if getattr(forecast.measured, name)]:
        best = forecast.options[0]
        step = f"a step of {best.layout} takes {1e3 * best.seconds:,.1f} ms"
        print(f"Measured rates: {', '.join(measured)}. By them, {step}.")
    taken = next(option for option in forecast.options if option.layout == forecast.taken)
    if taken.fits:
        print(f"`train` would take {taken.layout}.")
    else:
        print(f"`train` would refuse this job, since {taken.layout} doesn't fit.")
    print(f"It has {forecast.recipe}.")
    print(
        f"Expect about {_duration(taken.training_hours)} for the steps, and {_duration(taken.ranking_hours)} for "
        "ranking all items in validation and the test."
    )
    print(
        f"Main memory: {taken.host_memory / 2**30:,.2f} GiB a rank, and {forecast.preparing / 2**30:,.2f} GiB to read "
        f"and partition the log. A checkpoint takes {forecast.checkpoint / 2**30:,.2f} GiB."
    )


def _duration(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"


def _print_kinds(by_kind: dict[str, dict[str, Any]], names: Iterable[str], indent: str = "") -> None:
    for kind, scores in by_kind.items():
        found = "".join(f", {name} {scores[name]:.4f}" for name in names if name in scores)
        print(f"{indent}{_KINDS[kind]}: {scores['pairs']:,} pairs of {scores['users']:,} users{found}.")


def print_test(metrics: "Metrics") -> None:
    comparison = metrics.get("comparison")
    columns = {"model": metrics["test"], "popular": metrics["popular"]}
    if comparison:
        columns |= {name: each["test"] for name, each in list(comparison["baselines"].items())[1:]}  # past the popular
    widths = {title: max(9, len(title) + 2) for title in columns}
    if metrics.get("ranked") == "by index":
        print("The model's lists came from its approximate index, and the baselines' are exact.")
    if metrics["test"]:
        print(f"{'test':<14}" + "".join(f"{title:>{width}}" for title, width in widths.items()))
        for name in sorted(metrics["test"], key=lambda name: int(name.partition("@")[2])):
            print(f"{name:<14}" + "".join(f"{columns[title][name]:>{width}.4f}" for title, width in widths.items()))
    _print_kinds(metrics.get("by_kind", {}), comparison["interval"] if comparison else metrics["test"])
    if new := metrics.get("new_items"):
        scores = ", ".join(f"{name} {new['test'][name]:.4f}" for name in new["interval"])
        print(f"From features alone, among {new['items']:,} items held out whole: {scores}. {new['verdict']}")
    if unmet := metrics.get("new_users"):
        print(f"From attributes alone, for {unmet['users']:,} users held out whole: {unmet['verdict']}")
    if ranker := metrics.get("ranker"):
        fate = "is kept" if ranker["kept"] else "is left out"
        whom = f"{ranker['users']:,} validation users that it did not learn from"
        print(f"The ranker {fate}. On {whom}: {ranker['verdict']}")
    if comparison:
        print(f"Verdict, on {comparison['users']:,} users' test items: {comparison['verdict']}")


def print_training(metrics: "Metrics") -> None:
    print(f"kept epoch {metrics['kept_epoch']} of {metrics['epochs']}, {metrics['training_seconds']:.1f} s of training")
    print_test(metrics)
    comparison = metrics.get("comparison")
    ours = metrics["test"]
    rivals = [each["test"] for each in comparison["baselines"].values()] if comparison else [metrics["popular"]]
    names = comparison["interval"] if comparison else [name for name in ours if name.startswith(("recall", "ndcg"))]
    if any(theirs[name] > ours[name] for theirs in rivals for name in names):
        print("A baseline does better than these settings. `dgcnhn fit DATA --out RUN` searches for better ones.")


def print_share_trained(summary: "Summary") -> None:
    sizes = summary["splits"]
    total = sizes["train"] + sizes["valid"] + sizes["test"]
    if sizes["train"] == total:
        print(f"Trained on all {total:,} interactions.")
    else:
        print(
            f"Trained on {sizes['train'] / total:.0%} of the {total:,} interactions, and held out the rest. To train "
            "on all, add --set data.validation=0 --set data.test=0 where the data is read."
        )


def print_evaluation(results: dict[str, Any]) -> None:
    print(f"{results['users']:,} users, {results['items']:,} items, {results['pairs']:,} pairs; [95% interval]")
    rows = [(row["run"], row) for row in results["runs"]] + [(row["name"], row) for row in results["baselines"]]
    width = max(len(label) for label, _ in rows)
    names = list(rows[0][1]["interval"])
    print(" " * width + "".join(f"  {name:<23}" for name in names).rstrip())
    for label, row in rows:
        print(
            f"{label:<{width}}"
            + "".join("  {:.4f} [{:.4f}, {:.4f}]".format(row[n], *row["interval"][n]) for n in names)
        )
    first = results["runs"][0]
    for row in results["runs"]:
        print(f"{row['run']}: {row['verdict']}")
        _print_kinds(row.get("by_kind", {}), names, "  ")
        if row is not first:
            gains = (
                "{} {:+.4f} [{:+.4f}, {:+.4f}]".format(n, row[n] - first[n], *row["gain_over_first"][n]) for n in names
            )
            print(f"  Against {first['run']}: {', '.join(gains)}.")
        users = row["unknown_users"]
        items = row["unknown_items"]
        print(f"  It doesn't know {users:,} of the users and {items:,} of the items, which count.")
    if results["seen_events"]:
        print(f"{results['seen_events']:,} events of the log are left out, since a run has seen them.")


def print_findings(findings: Iterable[tuple[str, str]]) -> None:
    for name, finding in findings:
        print(f"{name:<12}{finding}", flush=True)


def print_check(check: "CheckResult") -> None:
    print(f"{check.status:<9}{check.on:<9}{check.name:<27}{check.finding}", flush=True)
