import re

from support import QUICK

import dgl_dgcnhn
from dgl_dgcnhn.store.runs import FinishedRun


def test_the_report_is_self_contained_and_keeps_names_as_text(cli, events, run, tmp_path):
    odd = tmp_path / "<script>$x$&"
    dgl_dgcnhn.train(events, odd, settings=QUICK | {"model.layers": 0, "data.validation": 0, "data.test": 0})
    cli("report", run, odd, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;$x$&amp;" in page and "<script" not in page
    assert not re.search(r'(src|href)="(?!#|data:)', page) and page.count("<svg") == 6
    assert all(f"{FinishedRun(run).metrics()[row]['recall@20']:.4f}" in page for row in ("test", "popular"))
    cli("report", odd, "--out", tmp_path / "page.html", fails="--force")
    cli("report", odd, "--out", tmp_path / "page.html", "--force")
