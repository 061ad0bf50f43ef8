import shutil

import pyarrow as pa
import pytest
from support import QUICK, TESTS

import dgl_dgcnhn
from dgl_dgcnhn.data.summary import write_ids
from dgl_dgcnhn.recommender.records import published
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locks import locked_folder


def whole(run):
    recommender = dgl_dgcnhn.load(run, preload=True)
    return recommender.version, recommender.recommend(), recommender.metrics["test"]


def test_a_published_model_is_a_copy_and_the_one_before_can_come_back(cli, run, shop_run, tmp_path):
    live, source = tmp_path / "live", shutil.copytree(shop_run, tmp_path / "source")
    assert cli("publish", run, "--to", live).out.strip() == dgl_dgcnhn.load(run).version
    cli("rollback", live, fails="no earlier model")
    for _ in range(2):  # a job that is run again doesn't push out the model to go back to
        cli("publish", source, "--to", live)
    shutil.rmtree(source)
    assert (
        whole(live) == whole(shop_run) and (live / "config.yaml").read_text() == (shop_run / "config.yaml").read_text()
    )
    for expected in (run, shop_run):
        cli("rollback", live)
        assert whole(live) == whole(expected)


def test_a_run_of_version_1_can_be_published_and_gone_back_to(run, fitted, cli, tmp_path):
    first = TESTS / "stored/v1/run"
    for source, folder in ((run, first), (first, fitted)):
        live = shutil.copytree(folder, tmp_path / folder.name)
        dgl_dgcnhn.publish(source, live, force=True)
        assert whole(live) == whole(source)
        cli("report", live, "--out", tmp_path / "page.html", "--force")
        assert "The search" not in (tmp_path / "page.html").read_text()
        dgl_dgcnhn.rollback(live)
        assert whole(live) == whole(folder)


@pytest.mark.parametrize("step", [(files, "sync"), (published, "_move_in")], ids=["before", "after"])
def test_a_publisher_that_dies_leaves_one_whole_model(run, shop_run, step, tmp_path, monkeypatch):
    live = shutil.copytree(run, tmp_path / "live")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(*step, lambda _: 1 / 0)
        dgl_dgcnhn.publish(shop_run, live)
    assert whole(live) == whole(run if step[1] == "sync" else shop_run)
    dgl_dgcnhn.publish(shop_run, live)
    dgl_dgcnhn.rollback(live)
    assert whole(live) == whole(run)


def test_what_is_not_published(cli, run, shop_run, tmp_path):
    live, damaged = shutil.copytree(run, tmp_path / "live"), shutil.copytree(shop_run, tmp_path / "damaged")
    content = bytearray((damaged / "model/layer1-0.arrow").read_bytes())
    content[len(content) // 2] ^= 1
    (damaged / "model/layer1-0.arrow").write_bytes(content)
    cli("publish", damaged, "--to", live, fails="layer1-0.arrow is damaged")
    cli("publish", tmp_path, "--to", live, fails="holds no run")
    cli("publish", run, "--to", TESTS / "support.py", fails="is a file")
    with locked_folder(live):
        cli("publish", shop_run, "--to", live, fails="being written")
    assert whole(live) == whole(run)


def test_a_model_that_has_lost_most_users_or_items_needs_force(cli, events, run, tmp_path):
    live, rows = shutil.copytree(run, tmp_path / "live"), events.read_text().splitlines(keepends=True)
    for name, kept in (("users", rows[1:200]), ("items", [row.replace(",i", ",j") for row in rows[1:]])):
        (tmp_path / "log.csv").write_text("".join([rows[0], *kept]))
        dgl_dgcnhn.train(tmp_path / "log.csv", tmp_path / name, settings=QUICK | {"train.epochs": 1})
        cli("publish", tmp_path / name, "--to", live, fails=[f"{name} that", "--force"])
        assert whole(live) == whole(run)
    cli("publish", tmp_path / "users", "--to", live, "--force")
    assert whole(live) == whole(tmp_path / "users")


def test_a_models_id_and_checks_cover_all_that_it_holds(cli, events, run, shop_run, tmp_path):
    (tmp_path / "log.csv").write_text(events.read_text().replace(",i", ",j").replace("jtem", "item"))
    renamed = dgl_dgcnhn.train(tmp_path / "log.csv", other := tmp_path / "other", settings=QUICK)
    assert renamed.recommend()["score"] == dgl_dgcnhn.load(run).recommend()["score"]
    live = shutil.copytree(run, tmp_path / "live")
    assert dgl_dgcnhn.publish(other, live, force=True) != dgl_dgcnhn.load(run).version and whole(live) == whole(other)
    for source, name in ((other, "item-ids.parquet"), (other, "run.json"), (shop_run, "layer1-0.arrow")):
        mixed = shutil.copytree(run, tmp_path / name)
        shutil.copyfile(source / "model" / name, mixed / "model" / name)
        cli("recommend", mixed, "--user", "u1", fails="belong")
    (live / "model/model.json").write_text((live / "model/model.json").read_text().replace('ity": 0.0', 'ity": 1.0'))
    cli("recommend", live, "--user", "u1", fails="model.json is damaged")
    cli("partition", events, "--parts", 1, "--out", tmp_path / "parts")
    shutil.copyfile(other / "item-ids.parquet", tmp_path / "parts/item-ids.parquet")
    cli("train", tmp_path / "parts", "--out", tmp_path / "run", fails="belongs with other files")


def test_models_of_version_2_that_differ_only_in_their_raw_ids_are_two(tmp_path):
    live, renamed = (shutil.copytree(TESTS / "stored/v2/run", tmp_path / name) for name in ("live", "renamed"))
    write_ids(renamed / "model", {"item": pa.array(["a", "b", "c", "d", "e"])})
    dgl_dgcnhn.publish(renamed, live, force=True)
    assert dgl_dgcnhn.load(live).items.to_pylist() == list("abcde")


def test_resuming_never_replaces_a_published_model(cli, events, timed_events, run, fitted, tmp_path):
    dgl_dgcnhn.train(events, tmp_path / "newer", settings=QUICK | {"train.epochs": 5})
    for command, data, source in (("train", events, run), ("fit", timed_events, fitted)):
        live = shutil.copytree(source, tmp_path / command)
        dgl_dgcnhn.publish(tmp_path / "newer", live, force=True)
        cli(command, data, "--out", live, "--resume", fails="serves a published model")
        assert whole(live) == whole(tmp_path / "newer")
        dgl_dgcnhn.rollback(live)
        cli(command, data, "--out", live, "--resume")


def test_stored_settings_find_the_catalogue_from_any_folder_and_a_resumed_run_may_move_it(shop, tmp_path, monkeypatch):
    monkeypatch.chdir(shop.items.parent)
    first = dgl_dgcnhn.train(shop.log, tmp_path / "first", settings=QUICK | {"data.item_features": "items.csv"})
    monkeypatch.chdir(tmp_path)
    assert dgl_dgcnhn.train(shop.log, "second", config="first/config.yaml").recommend() == first.recommend()
    moved = {"data.item_features": shutil.copy(shop.items, "moved.csv")}
    assert dgl_dgcnhn.train(shop.log, "second", settings=moved, resume=True).recommend() == first.recommend()
