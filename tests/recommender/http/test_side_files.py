"""A service's model and files, each taken up by itself. The watcher runs in a thread, without a server."""

import os
import threading
import time

import pytest

import dgl_dgcnhn
from dgl_dgcnhn.recommender.http import live as following
from dgl_dgcnhn.recommender.http.side_files import Beside

STOCK = "item,stock,shelf\n" + "".join(f"i{item},1,a\n" for item in range(100))
HEADER = "user,item,time,amount\n"


def comes_to(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)


def saved(path, text):
    path.with_suffix(".new").write_text(text)
    os.replace(path.with_suffix(".new"), path)


@pytest.fixture
def beside(tmp_path):
    beside = Beside(tmp_path / "new.csv", tmp_path / "stock.csv", tmp_path / "since.csv")
    for path, text in zip(beside, ("item,tags\nhat,red\n", STOCK, f"{HEADER}ann,i1,9000,1"), strict=True):
        path.write_text(text)
    return beside


@pytest.fixture
def live(shop_run, beside, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "_SECONDS_BETWEEN_LOOKS", 0.02)
    dgl_dgcnhn.publish(shop_run, tmp_path / "live")
    served = following.Live(tmp_path / "live", "cpu", beside, tmp_path / "copies")
    stop = threading.Event()
    watcher = threading.Thread(target=served.watch, args=[stop])
    watcher.start()
    yield served
    stop.set()
    watcher.join()


def knows(live, user):
    return live.model.recommend(user, 1)["source"][0].as_py() != "popular"


def has_all_three_files(live):
    return knows(live, "ann") and "hat" in live.model.items.to_pylist() and len(live.model.trending(999)) == 100


def test_bad_files_keep_their_sound_versions_and_hold_up_no_model_and_no_new_worker(live, beside, tmp_path):
    assert has_all_three_files(live) and knows(live, "u7")
    for path in beside:
        saved(path, "\0\1\2\n")
    assert comes_to(lambda: live.faults.keys() == set(Beside._fields))
    assert all(str(tmp_path / "copies") not in fault for fault in live.faults.values())
    version = dgl_dgcnhn.forget(tmp_path / "live", "u7")
    assert comes_to(lambda: live.model.version == version)
    assert has_all_three_files(live) and not knows(live, "u7")
    saved(beside.catalogue, STOCK)
    assert comes_to(lambda: live.faults.keys() == {"new_items", "fresh"})
    assert has_all_three_files(following.Live(tmp_path / "live", "cpu", beside, tmp_path / "copies"))


def test_a_growing_logs_half_line_waits_for_its_end(live, beside):
    with open(beside.fresh, "a") as log:
        print("\nbob,i2,9001,1\ncy,i3,9002,1", end="", file=log, flush=True)
        assert comes_to(lambda: knows(live, "bob")) and not knows(live, "cy")
        print("5\ndee,i", end="", file=log, flush=True)
        assert comes_to(lambda: knows(live, "cy")) and not live.failed_reloads


@pytest.mark.parametrize(
    ("text", "words", "items"),
    [(STOCK[: STOCK.index("i2,")], "only 2 of", 2), (STOCK.replace(",shelf", "").replace(",a", ""), "'shelf'", 100)],
    ids=["rows", "a column"],
)
def test_a_catalogue_that_has_lost_much_is_served_only_once_it_is_accepted(live, beside, text, words, items):
    mark = beside.catalogue.with_name("stock.csv.accept")
    mark.touch()  # of an earlier occasion
    time.sleep(0.02)
    saved(beside.catalogue, text)
    assert comes_to(lambda: words in live.faults.get("catalogue", ""))
    assert len(live.model.trending(999, where="shelf=a")) == 100
    mark.touch()
    assert comes_to(lambda: not live.faults) and len(live.model.trending(999)) == items
