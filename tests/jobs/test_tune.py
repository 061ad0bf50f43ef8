import re

import pytest
import yaml
from support import QUICK, flags

import dgl_dgcnhn
from dgl_dgcnhn.store.runs import FinishedRun


def test_tune_resumes_picks_on_validation_and_refits(cli, events, tmp_path):
    pytest.importorskip("optuna")
    tune = (
        "tune",
        events,
        "--out",
        tmp_path,
        *flags(QUICK),
        "--search",
        "train.l2=0.001:1:log",
        "--search",
        "model.layers=1,2",
    )
    first, second = cli(*tune, "--trials", 2).err, cli(*tune, "--trials", 4).err
    assert "Trial 2 of" not in second
    trials = re.findall(r"Trial \d of \d: ([\d.]+) at epoch (\d+) with train.l2=([\d.e-]+)", first + second)
    assert len({l2 for _, _, l2 in trials}) == 4
    _, epoch, l2 = max(trials)
    best = yaml.safe_load((tmp_path / "best.yaml").read_text())
    assert best["train"]["l2"] == pytest.approx(float(l2), rel=1e-3) and best["train"]["epochs"] == int(epoch)
    refit, splits = FinishedRun(re.search(r"their run is (\S+)\.", second)[1]), dgl_dgcnhn.inspect(events)["splits"]
    assert refit.summary["splits"] == {"train": splits["train"] + splits["valid"], "valid": 0, "test": splits["test"]}
    cli(*tune, "--set", "model.dim=4", fails="other data, settings or ranges")
    cli(*tune, "--search", "train.lr=1:0", fails="no range")
