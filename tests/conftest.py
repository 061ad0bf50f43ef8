import gc
import os
import socket
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock
from support import COLOURS, LOOPBACK, ORDERED, QUICK, QUICK_FIT, TESTS, error_lines

import dgl_dgcnhn
from dgl_dgcnhn.cli import main
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.demo import planted_pairs
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.jobs import finish
from dgl_dgcnhn.trainer.kernels import cpu


def pytest_configure(config):
    # A fork can't use CUDA once its parent has.
    if "WARM_PARENT" in os.environ or sys.platform != "linux" or torch.cuda.is_available():
        return
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    with socket.create_server(f"{folder.name}/socket", family=socket.AF_UNIX) as listener:
        command = [sys.executable, TESTS / "startup/warm_parent.py", str(listener.fileno())]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        parent = subprocess.Popen(command, env=LOOPBACK, pass_fds=[listener.fileno()], **pipes)
        os.environ["WARM_PARENT"] = LOOPBACK["WARM_PARENT"] = listener.getsockname()
    config.add_cleanup(parent.communicate)


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left alone with one at the end."""
    longest = (
        "ranks",
        "pretend_gpu",
        "failures",
        "doctor",
        "http",
        "docs",
        "fit",
        "publishing",
        "train",
        "object_stores",
        "large_logs",
        "nightly",
        "contract",
        "index",
        "next_item",
        "ranker",
        "triton",
    )
    places = {f"test_{name}": place for place, name in enumerate(longest)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(autouse=True)
def _baselines_only_where_marked(request, monkeypatch):
    """They take most of a tiny training's time. The shared runs are made before this, and have them."""
    if not request.node.get_closest_marker("baselines"):
        monkeypatch.setattr(finish, "MAX_PAIRS_FOR_BASELINES", 0)


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    """Tiny tensors gain nothing from threads, and spinning ones would starve the tests' child processes."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _libraries_out_of_the_collectors_way():
    gc.freeze()


@pytest.fixture(scope="session")
def events(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "events.csv"
    pairs = zip(*planted_pairs(users=100, items=120, draws=1500, tastes=4), strict=True)
    path.write_text("user,item\n" + "".join(f"u{user},i{item}\n" for user, item in pairs))
    return path


@pytest.fixture(scope="session")
def run(events, tmp_path_factory):
    """An unbroken run on one rank. Tests don't change it."""
    path = tmp_path_factory.mktemp("runs") / "run"
    dgl_dgcnhn.train(events, path, settings=QUICK)
    return path


@pytest.fixture(scope="session")
def given_run(events, tmp_path_factory):
    """The same model from split files, so that its lists may hold its test items."""
    folder = tmp_path_factory.mktemp("runs")
    assert main(["split", str(events), "--out", str(folder / "split")]) == 0
    dgl_dgcnhn.train(folder / "split", folder / "run", settings=QUICK)
    return folder / "run"


@pytest.fixture(scope="session")
def timed_events(tmp_path_factory):
    """Users keep their tastes, while a few items come into fashion near the end."""
    path, rng = tmp_path_factory.mktemp("data") / "timed.csv", np.random.default_rng(0)
    users, items = planted_pairs(users=300, items=200, draws=6000, tastes=4)
    times = np.where(items < 20, rng.integers(7000, 10_000, len(users)), rng.integers(10_000, size=len(users)))
    path.write_text(
        "user,item,time\n" + "".join(f"u{u},i{i},{t}\n" for u, i, t in zip(users, items, times, strict=True))
    )
    return path


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A log with times, repeats and quantities, and settings that use them and the items' features.

    A user keeps to one of four colours, of which the item's number is the remainder. Nobody has items 100 to 119.
    The table of users, which the settings don't name, lacks user 0 and has four more than the log.
    """
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    users = rng.integers(300, size=5000)
    items = 4 * rng.integers(25, size=5000) + np.where(rng.random(5000) < 0.9, users % 4, rng.integers(4, size=5000))
    again = np.flatnonzero(rng.random(5000) < 0.4)
    items[again] = (4 * (users[again] % 25 + rng.integers(2, size=len(again))) + users[again] % 4) % 100
    rows = zip(users, items, rng.permutation(5000), rng.integers(1, 9, 5000), strict=True)
    (folder / "log.csv").write_text("user,item,time,amount\n" + "".join("u{},i{},{},{}\n".format(*row) for row in rows))
    tags = (f"i{item},{COLOURS[item % 4]}|size{item % 7}\n" for item in range(1, 120))
    (folder / "items.csv").write_text("item,tags\n" + "".join(tags))
    settings = {"data.split": "time", "data.weight_column": "amount", "data.item_features": str(folder / "items.csv")}
    blend = {"repeats": True, "neighbours": 2, "trend": 0.1, "history_half_life": 0.3, "profile": 0.5, "new_bias": -1}
    blend["strength"] = settings["train.strength"] = 0.5
    settings |= {f"blend.{key}": value for key, value in (blend | {"feature_prior": 2}).items()}
    people = (f"u{user},{COLOURS[user % 4]},{20 + user % 9}\n" for user in range(1, 304))
    (folder / "users.csv").write_text("user,likes,age\n" + "".join(people))
    files = {name: folder / f"{name}.csv" for name in ("log", "items", "users")}
    return SimpleNamespace(**files, settings=settings)


@pytest.fixture(scope="session")
def shop_run(shop, tmp_path_factory):
    """Tests don't change it."""
    path = tmp_path_factory.mktemp("runs") / "shop"
    dgl_dgcnhn.train(shop.log, path, settings=QUICK | shop.settings)
    return path


@pytest.fixture(scope="session")
def described_run(shop, tmp_path_factory):
    """The shop's log with its users' attributes, and nothing held out. Tests don't change it."""
    path = tmp_path_factory.mktemp("runs") / "described"
    settings = {"data.user_features": shop.users, "data.validation": 0, "data.test": 0}
    dgl_dgcnhn.train(shop.log, path, settings=QUICK | settings)
    return path


@pytest.fixture(scope="session")
def ordered_run(shop, tmp_path_factory):
    """The same with the terms that read the order of events. Tests don't change it."""
    path = tmp_path_factory.mktemp("runs") / "ordered"
    dgl_dgcnhn.train(shop.log, path, settings=QUICK | shop.settings | ORDERED)
    return path


@pytest.fixture(scope="session")
def fitted(timed_events, tmp_path_factory):
    """An unbroken fit of three trials, which the workers share. Tests don't change it."""
    own = tmp_path_factory.getbasetemp()
    path = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "fitted"
    with FileLock(path.with_suffix(".turn")):
        if not path.exists():
            dgl_dgcnhn.fit(timed_events, path, trials=3, settings=QUICK_FIT)
    return path


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. With `fails`, checks that it ends in a one-line error holding those words."""

    def call(*arguments, fails=None):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        if fails is None:
            assert status == 0, err
        else:
            assert status == 1
            assert error_lines(err) == err.splitlines()[-1:] != []
            for words in [fails] if isinstance(fails, str) else fails:
                assert words in err.splitlines()[-1]
        return SimpleNamespace(out=out, err=err)

    return call


@pytest.fixture
def wrong_gradient(monkeypatch):
    emit = cpu.emit
    monkeypatch.setattr(cpu, "emit", lambda *arguments: 1.01 * emit(*arguments))


@pytest.fixture(scope="session")
def data(events):
    return read_dataset(events, DataConfig())
