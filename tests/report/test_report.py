import html
import re

from support import QUICK

import dgl_dgcnhn
from dgl_dgcnhn.store.published import FinishedRun


def test_the_report_is_self_contained_and_keeps_names_as_text(cli, events, run, tmp_path):
    odd = tmp_path / "<script>$x$&"
    dgl_dgcnhn.train(events, odd, settings=QUICK | {"model.layers": 0, "data.validation": 0, "data.test": 0})
    cli("report", run, odd, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;$x$&amp;" in page and "<script" not in page
    assert not re.search(r'(src|href)="(?!#|data:)', page) and page.count("<svg") == 7
    assert all(f"{FinishedRun(run).metrics()[row]['recall@20']:.4f}" in page for row in ("test", "popular"))
    cli("report", odd, "--out", tmp_path / "page.html", fails="--force")
    cli("report", odd, "--out", tmp_path / "page.html", "--force")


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
