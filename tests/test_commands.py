import functools
import hashlib
import http.server
import json
import re
import shutil
import threading
import zipfile
from dataclasses import replace

import pytest
import yaml
from support import INPUTS, QUICK, ROOT, assert_same_run, flags

import dgl_dgcnhn
from dgl_dgcnhn.config import Config, gather_settings, make_config
from dgl_dgcnhn.data import download
from dgl_dgcnhn.kernels import cpu
from dgl_dgcnhn.runs import FinishedRun


def test_the_defaults_clearly_beat_popularity_on_the_demo(cli, tmp_path):
    cli("train", "demo", "--out", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["test"]["recall@20"] > 2 * metrics["popular"]["recall@20"]
    assert metrics["test"]["coverage@20"] > 10 * metrics["popular"]["coverage@20"]


def test_the_best_epoch_is_the_one_that_is_kept(events, tmp_path):
    settings = QUICK | {"train.schedule": "constant", "train.lr": 0.05, "train.eval_every": 1, "train.patience": 3}
    long = dgl_dgcnhn.train(events, tmp_path / "long", settings=settings | {"train.epochs": 99})
    scores = [record["validation"]["recall@20"] for record in FinishedRun(tmp_path / "long").history()]
    best = scores.index(max(scores)) + 1
    assert len(scores) == best + 3
    short = dgl_dgcnhn.train(events, tmp_path / "short", settings=settings | {"train.epochs": best})
    assert long.recommend() == short.recommend()


def test_the_stored_config_repeats_the_run(cli, events, run, tmp_path):
    cli("train", events, "--config", run / "config.yaml", "--out", tmp_path)
    assert_same_run(tmp_path, run, 0)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.layer=3", "Did you mean model.layers?"),
        ("lr=0.1", "Did you mean train.lr?"),
        ("train.lr=fast", "train.lr can't be 'fast'"),
        ("train.lr=nan", "finite"),
        ("model.dim=0", "model.dim can't be"),
        ("model.norms=left,up", "'symmetric'"),
        ("data.test=1", "less than 1"),
        ("epochs", "KEY=VALUE"),
        ("data.split=time", "no time column"),
        ("train.lr=1e30", "not finite"),
        ("model.dim=1000000000", "It would fit with --set model.dim=256"),
    ],
)
def test_bad_settings(cli, events, tmp_path, setting, words):
    cli("train", events, "--out", tmp_path, *flags(QUICK), "--set", setting, fails=words)
    assert not (tmp_path / "metrics.json").exists()


def test_a_last_step_that_overflows_leaves_no_model(cli, events, tmp_path):
    cli(
        "train",
        events,
        "--out",
        tmp_path,
        *flags({"train.epochs": 1, "train.lr": 1e30, "data.validation": 0}),
        fails="not finite",
    )
    cli("recommend", tmp_path, "--all-users", fails="has not finished")


def test_bad_paths_and_arguments(cli, events, run, tmp_path):
    before = (run / "metrics.json").stat().st_mtime_ns
    cli("train", events, "--out", run, fails=["already holds a run", "--resume"])
    assert (run / "metrics.json").stat().st_mtime_ns == before
    cli("train", tmp_path / "nothing.csv", "--out", tmp_path / "run", fails="does not exist")
    cli("train", events, fails="--out")
    cli("recommend", tmp_path, "--all-users", fails="holds no run")
    cli("recommend", run, "--all-users", "-k", 0, fails="at least 1")
    for text, words in (
        ("train: {epoch: 3}", "train.epochs"),
        ("a: [", "not valid YAML"),
        ("!!python/name:os.system", "not valid YAML"),
    ):
        (tmp_path / "c.yaml").write_text(text)
        cli("train", events, "--out", tmp_path / "run", "--config", tmp_path / "c.yaml", fails=words)
    assert not (tmp_path / "run").exists()
    shutil.copytree(run, tmp_path / "run")
    (tmp_path / "run/model/rows-0.arrow").write_bytes(b"")
    cli("recommend", tmp_path / "run", "--all-users", fails="rows-0.arrow is damaged")


def test_the_way_out_of_a_memory_refusal_works(cli, tmp_path):
    settings = {
        "model.layers": 40,
        "model.dim": 512,
        "train.epochs": 1,
        "train.batch_size": 20_000,
        "model.residual": False,
    }
    train = "train", "demo", "--out", tmp_path, *flags(settings | {"runtime.memory_limit_gib": 0.2})
    cli(*train, fails=["--set runtime.recompute=true", "ranks"])
    assert not list(tmp_path.iterdir())
    cli(*train, "--set", "runtime.recompute=true")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_ready_configs_train(path, events, tmp_path):
    dgl_dgcnhn.train(events, tmp_path, config=path, settings={"train.epochs": 3, "train.batch_size": 1024})
    first, *_, last = FinishedRun(tmp_path).history()
    assert (
        last["loss"] != first["loss"] and FinishedRun(tmp_path).config.model == make_config(gather_settings(path)).model
    )


def test_every_setting_is_documented():
    documented = re.findall(r"^\| `([a-z]+\.(?!yaml)\w+)`", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(Config().settings())


def test_tensorboard_holds_the_history(events, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    dgl_dgcnhn.train(events, tmp_path, settings=QUICK | {"runtime.tensorboard": True})
    logged = accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx([r["loss"] for r in FinishedRun(tmp_path).history()])


@pytest.fixture
def wrong_gradient(monkeypatch):
    backward = cpu.hybrid_backward
    monkeypatch.setattr(cpu, "hybrid_backward", lambda *arguments: [1.01 * grad for grad in backward(*arguments)])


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
        cli("train", events, "--resume", "--out", tmp_path)
        assert_same_run(tmp_path, run)

    def test_it_names_the_layer_that_overflows(self, cli, events, tmp_path):
        settings = flags(QUICK | {"model.layers": 140, "model.norms": "left", "train.l2": 0})
        error = cli("train", events, "--debug", "--out", tmp_path, *settings, fails="non-finite").err
        # Left normalization and the residual double the rows' mean, which starts near 2^-5, at each layer.
        assert 128 < int(re.search(r"output of layer (\d+)", error)[1]) < 138

    def test_it_catches_a_wrong_kernel(self, cli, events, tmp_path, wrong_gradient):
        cli("train", events, "--debug", "--out", tmp_path, *flags(QUICK), fails="kernels differ")


def test_doctor(cli, request):
    findings = dict(line.split(maxsplit=1) for line in cli("doctor", "--set", "runtime.device=cpu").out.splitlines())
    assert findings["kernel"].startswith("fused (Numba), because") and findings["backend"].startswith("gloo")
    assert findings["self-check"].startswith("ok") and findings["dgl"] == dgl_dgcnhn.dgl.__version__
    request.getfixturevalue("wrong_gradient")
    cli("doctor", "--set", "runtime.device=cpu", fails="self-check failed")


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


class TestDownload:
    @pytest.fixture
    def mirror(self, tmp_path, monkeypatch):
        served = tmp_path / "served"
        (served / "gowalla").mkdir(parents=True)
        (served / "gowalla/train.txt").write_text("0 1 2\n1 2\n")
        (served / "gowalla/test.txt").write_text("1 1\n")
        with zipfile.ZipFile(served / "ml-1m.zip", "w") as archive:
            archive.write(INPUTS / "double-colon.dat", "ml-1m/ratings.dat")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
        with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            yield "--out", tmp_path / "cache", "--mirror", f"http://127.0.0.1:{server.server_port}"
            server.shutdown()

    def test_an_archive_is_unpacked_and_cached(self, cli, mirror, tmp_path):
        first = cli("download", "ml-1m", *mirror)
        assert "GroupLens" in first.err and dgl_dgcnhn.inspect(first.out.strip())["interactions"] == 12
        (tmp_path / "served/ml-1m.zip").unlink()
        assert cli("download", "ml-1m", *mirror).out == first.out
        cli("download", "ml-100k", *mirror, fails="404")

    def test_checksums(self, cli, mirror, tmp_path, monkeypatch):
        cli("download", "gowalla", *mirror, fails="MD5")
        assert not list((tmp_path / "cache/gowalla").iterdir())
        source = download.SOURCES["gowalla"]
        sums = {f: "md5:" + hashlib.md5((tmp_path / "served" / f).read_bytes()).hexdigest() for f in source.checksums}
        monkeypatch.setitem(download.SOURCES, "gowalla", replace(source, checksums=sums))
        assert dgl_dgcnhn.inspect(cli("download", "gowalla", *mirror).out.strip())["interactions"] == 4
