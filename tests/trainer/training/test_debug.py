import json
import re

import pytest
from support import QUICK, assert_same_run, flags

from dgl_dgcnhn.recommender.records.published import FinishedRun


class TestDebug:
    def test_it_checks_describes_and_traces_the_same_each_time(self, cli, events, tmp_path):
        debug = "train", events, "--debug", *flags(QUICK), "--out"
        first = cli(*debug, tmp_path / "a", "--trace", tmp_path / "trace.json").out.splitlines()
        assert first[0].startswith("fused against stock") and first[1].startswith("after 5 steps")
        assert [line.split()[0] for line in first[2:6]] == ["layer", "0", "1", "2"]
        assert sum(map(float, first[5].split()[3:])) == pytest.approx(1, abs=2e-4)
        assert cli(*debug, tmp_path / "b").out.splitlines()[:6] == first[:6]
        assert any(
            "Hybrid" in event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        )

    def test_its_run_can_be_continued(self, cli, events, run, tmp_path):
        cli("train", events, "--debug", "--out", tmp_path, *flags(QUICK))
        assert FinishedRun(tmp_path).config == FinishedRun(run).config
        cli("train", events, "--resume", "--out", tmp_path)
        assert_same_run(tmp_path, run)

    def test_it_names_the_layer_that_overflows(self, cli, events, tmp_path):
        settings = flags(QUICK | {"model.layers": 140, "model.norms": "left", "train.l2": 0})
        error = cli("train", events, "--debug", "--out", tmp_path, *settings, fails="non-finite").err
        # Left normalization and the residual double the rows' mean, which starts near 2^-5, at each layer.
        assert 128 < int(re.search(r"output of layer (\d+)", error)[1]) < 138

    def test_it_catches_a_wrong_kernel(self, cli, events, tmp_path, wrong_gradient):
        cli("train", events, "--debug", "--out", tmp_path, *flags(QUICK), fails="kernels differ")
