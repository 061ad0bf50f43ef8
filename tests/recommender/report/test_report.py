import html
import re

from matplotlib.figure import Figure
from support import QUICK, QUICK_FIT

import dgl_dgcnhn
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.search.presets import term_settings


def test_the_report_is_self_contained_and_keeps_names_as_text(cli, events, run, tmp_path):
    odd = tmp_path / "<script>$x$&"
    dgl_dgcnhn.train(events, odd, settings=QUICK | {"model.layers": 0, "data.validation": 0, "data.test": 0})
    cli("report", run, odd, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;$x$&amp;" in page and "<script" not in page
    assert not re.search(r'(src|href)="(?!#|data:)', page)
    assert all(f"{FinishedRun(run).metrics()[row]['recall@20']:.4f}" in page for row in ("test", "popular"))
    cli("report", odd, "--out", tmp_path / "page.html", fails="--force")
    cli("report", odd, "--out", tmp_path / "page.html", "--force")


def test_the_charts_draw_the_runs_own_figures(cli, run, tmp_path, monkeypatch):
    drawn, save = {}, Figure.savefig

    def note(figure, *arguments, **options):
        (axes,) = figure.axes
        points = [line.get_xydata().tolist() for line in axes.lines]
        drawn[axes.get_xlabel(), axes.get_ylabel()] = points or [bar.get_height() for bar in axes.patches]
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", note)
    cli("report", run, "--out", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text(encoding="utf-8").count("<svg") == len(drawn)
    history, metrics = FinishedRun(run).history(), FinishedRun(run).metrics()
    assert drawn["epoch", "training loss"] == [[[epoch, history[epoch - 1]["loss"]] for epoch in (1, 2, 3, 4)]]
    validated = [[epoch, history[epoch - 1]["validation"]["recall@20"]] for epoch in (2, 4)]
    assert drawn["epoch", "validation recall@20"] == [validated]
    everyone = [metrics["test"], *(each["test"] for each in metrics["comparison"]["baselines"].values())]
    points = [[[scores["coverage@20"], scores["recall@20"]]] for scores in everyone]
    assert drawn["coverage@20", "recall@20"] == points
    by_degree = [group.get("recall@20", 0) for group in metrics["by_degree"].values()]
    assert drawn["training interactions of the user", "recall@20"] == by_degree
    intervals = drawn["the model's recall@20 less the baseline's", ""][:-1:2]
    gains = [list(each["gain"]["recall@20"]) for each in metrics["comparison"]["baselines"].values()]
    assert [[x for x, _ in line] for line in intervals] == gains
    weights = [layer["left"] for layer in next(iter(metrics["attention"]["user"].values()))]
    assert [y for _, y in drawn["layer", "mean weight of left normalization"][0]] == weights


def test_a_fits_report_goes_from_the_verdict_to_titled_lists(cli, fitted, tmp_path):
    (tmp_path / "items.csv").write_text(
        "sku,colour,name\n" + "".join(f'i{n},red,"<b>No. {n}, boxed"\n' for n in range(200))
    )
    cli("report", fitted, "--out", tmp_path / "page.html", "--titles", tmp_path / "items.csv")
    page = html.unescape((tmp_path / "page.html").read_text(encoding="utf-8").replace("<b>", ""))
    user = re.search(r"<h3>User (\w+)", page)[1]
    titles = [f"<b>No. {item[1:]}, boxed" for item in dgl_dgcnhn.load(fitted).recommend(user, 10)["item"].to_pylist()]
    verdict = FinishedRun(fitted).metrics()["comparison"]["verdict"]
    assert re.search(
        ".*".join(map(re.escape, [verdict, "<h2>Baselines", "<h2>The search", "<ol>", *titles])), page, re.DOTALL
    )
    options = "--titles", tmp_path / "items.csv", "--title-column", "label"
    cli("report", fitted, "--out", tmp_path / "other.html", *options, fails="--title-column")


def test_titles_come_from_the_catalogue_and_notes_from_the_search(cli, timed_events, tmp_path, monkeypatch):
    (items := tmp_path / "items.csv").write_text("item,name\n" + "".join(f"i{n},Big Hat {n}\n" for n in range(200)))
    monkeypatch.setattr(term_settings, "has_room", lambda needed: False)
    settings = QUICK_FIT | {"data.item_features": items}
    model = dgl_dgcnhn.fit(timed_events, tmp_path / "run", trials=1, settings=settings)
    for spelled in ("Big Hat", "big hat"):
        cli("report", tmp_path / "run", "--out", tmp_path / "page.html", "--force")
        page = (tmp_path / "page.html").read_text(encoding="utf-8")
        query, first = re.search(
            rf"Similar items.*?<h3>{spelled} (\d+)</h3><ol><li>{spelled} (\d+)", page, re.DOTALL
        ).groups()
        assert model.similar(f"i{query}", 1)["item"].to_pylist() == [f"i{first}"]
        assert "EASE is left out" in page
        items.unlink(missing_ok=True)
