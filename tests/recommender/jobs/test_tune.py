import json
import re

import pytest
import yaml
from support import QUICK, assert_same_run, flags

import dgl_dgcnhn
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.recommender.records.search import TuneFolder


def test_tune_resumes_picks_on_validation_and_refits(cli, events, run, tmp_path):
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
    trials = TuneFolder(tmp_path).trials()
    found = [(x.score, *(x.settings[key] for key in ("train.l2", "model.layers", "train.epochs"))) for x in trials]
    assert all(f"Trial {n} of" in first + second for n in (1, 2, 3, 4)) and f"train.l2={found[1][1]:.4g}" in first
    assert len({trial[1:3] for trial in found}) == 4
    given = FinishedRun(run)
    assert list(map(float, found[0][:3])) == pytest.approx(
        [given.metrics()["validation"]["recall@20"], given.config.train.l2, 2], abs=1e-4
    )
    _, l2, _, epoch = max(found, key=lambda trial: trial[0])
    best = yaml.safe_load((tmp_path / "best.yaml").read_text())["train"]
    assert (best["l2"], best["epochs"], best["schedule_epochs"]) == (pytest.approx(float(l2), rel=1e-3), int(epoch), 4)
    refit, splits = FinishedRun(re.search(r"their run is (\S+)\.", second)[1]), dgl_dgcnhn.inspect(events)["splits"]
    assert refit.summary["splits"] == {"train": splits["train"] + splits["valid"], "valid": 0, "test": splits["test"]}
    for number, (score, l2, layers, kept) in enumerate(found):  # each trial is the training that it says it is
        assert 0.001 <= float(l2) <= 1
        point = json.loads((tmp_path / "trials.json").read_text())["trials"][number]["point"]
        assert point == {"train.l2": pytest.approx(float(l2), rel=1e-3), "model.layers": int(layers)}
        again = dgl_dgcnhn.train(events, tmp_path / f"again-{number}", settings=QUICK | point).metrics
        assert again["validation"]["recall@20"] == pytest.approx(float(score), abs=1e-4)
        assert again["kept_epoch"] == int(kept)
    dgl_dgcnhn.train(events, tmp_path / "best", config=tmp_path / "best.yaml")
    assert_same_run(refit.path, tmp_path / "best", 0)
    cli(*tune, "--set", "model.dim=4", fails="other data, settings or ranges")
    cli(*tune, "--search", "train.lr=1:0", fails="no range")
