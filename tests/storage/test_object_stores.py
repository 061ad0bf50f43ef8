"""Data, parts and runs in a bucket, on an S3 server on loopback."""

import itertools
import json
import shutil
import sys
import threading
import time
from contextlib import suppress

import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from support import QUICK, QUICK_FIT, ROOT, TESTS, assert_same_run, execute, flags, torchrun

import dgl_dgcnhn
from dgl_dgcnhn.errors import StoreError
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.storage import files, leases, locations
from dgl_dgcnhn.storage.locations import location
from dgl_dgcnhn.storage.locks import locked_folder

server = pytest.importorskip("bucket")
EVERY_EPOCH = QUICK | {"train.checkpoint_every": 1}


@pytest.fixture(scope="module")
def _bucket():
    bucket = server.Bucket()
    threading.Thread(target=bucket.server.serve_forever, daemon=True).start()
    yield bucket
    bucket.server.shutdown()


@pytest.fixture
def bucket(_bucket, tmp_path, monkeypatch):
    """Its `url` is the test's own prefix. `put` and `get` copy as any other program would."""
    for name, value in server.environment(_bucket.endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(locations, "ATTEMPTS", 2)
    monkeypatch.setattr(locations, "SILENT_SECONDS", 1)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.2)
    monkeypatch.setattr(leases, "_RENEWALS", 0.01)
    monkeypatch.chdir(tmp_path)
    client = pyarrow.fs.S3FileSystem(endpoint_override=_bucket.endpoint, region="us-east-1")
    root = f"{server.NAME}/{tmp_path.name}"
    _bucket.url = f"s3://{root}"

    def put(path, name):
        pyarrow.fs.copy_files(str(path), f"{root}/{name}", destination_filesystem=client)
        return f"{_bucket.url}/{name}"

    def get(name):
        for info in client.get_file_info(pyarrow.fs.FileSelector(f"{root}/{name}", recursive=True)):
            if info.is_file:
                (file := tmp_path / "fetched" / info.path.removeprefix(f"{root}/")).parent.mkdir(0o777, True, True)
                file.write_bytes(client.open_input_file(info.path).read())
        return tmp_path / "fetched" / name

    vars(_bucket).update(put=put, get=get, fault=None)
    _bucket.requests.clear()
    yield _bucket
    assert not list(tmp_path.glob("s3:*"))


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_a_run_in_a_bucket_is_the_run_on_a_disk(cli, bucket, events, run, tmp_path):
    data, url = bucket.put(events, "a log é.csv"), f"{bucket.url}/run"
    assert json.loads(cli("inspect", data, "--json").out)["splits"] == dgl_dgcnhn.inspect(events)["splits"]
    cli("partition", data, "--parts", 2, "--out", f"{bucket.url}/parts")
    cli("partition", data, "--parts", 2, "--out", f"{bucket.url}/parts", fails="already exists")
    cli("train", f"{bucket.url}/parts/", "--out", url, *flags(QUICK | {"runtime.tensorboard": True}))
    copy = bucket.get("run")
    assert_same_run(copy, run)
    assert [name for name in names_in(copy) if "tensorboard" not in name] == names_in(run) != names_in(copy)
    cli("train", data, "--out", url, fails=f"{url} already holds a run")

    lists = dgl_dgcnhn.load(copy).recommend()
    assert dgl_dgcnhn.load(url).recommend() == lists
    cli("recommend", url, "--all-users", "--out", f"{bucket.url}/out/lists.parquet")
    cli("recommend", url, "--all-users", "--out", f"{bucket.url}/out/lists.parquet", fails="--force")
    for force in ((), ("--force",)):
        cli("recommend", url, "--all-users", "--out", f"{bucket.url}/out/folder", *force)
        cli("export", url, "--out", f"{bucket.url}/out/export", *force)
    out = bucket.get("out")
    assert pq.read_table(out / "lists.parquet") == lists == pq.read_table(out / "folder")
    cli("export", copy, "--out", tmp_path / "export")
    assert pq.read_table(out / "export/items.parquet") == pq.read_table(tmp_path / "export/items.parquet")
    assert not [name for name in names_in(out) if "/." in f"/{name}"]
    cli("publish", url, "--to", tmp_path / "live")
    assert dgl_dgcnhn.load(tmp_path / "live").recommend() == lists


def test_a_copied_run_is_extended_and_started_from(bucket, events, run, tmp_path):
    url = bucket.put(run, "run")
    for out in (url, shutil.copytree(run, tmp_path / "run")):
        dgl_dgcnhn.train(events, out, settings={"train.epochs": 5}, resume=True)
        dgl_dgcnhn.train(events, f"{out}-warm", settings=QUICK | {"data.seed": 1}, init_from=out)
    for name in ("run", "run-warm"):
        assert_same_run(bucket.get(name), tmp_path / name, 0)
        assert names_in(bucket.get(name)) == names_in(tmp_path / name)


def test_fit_takes_its_days_and_its_catalogue_from_a_bucket(bucket, timed_events, tmp_path):
    header, *rows = timed_events.read_text().splitlines()
    for day in (1, 2, 3):
        (file := tmp_path / f"log/date=2024-01-0{day}/part-0.csv").parent.mkdir(parents=True)
        file.write_text("\n".join([header, *rows[day::3]]))
    (tmp_path / "items.csv").write_text("item,tags\n" + "".join(f"i{n},t{n % 4}\n" for n in range(200)))
    for name in ("log", "items.csv"):
        bucket.put(tmp_path / name, name)
    bucket.requests.clear()
    for root in (bucket.url, tmp_path):
        settings = QUICK_FIT | {"data.since": "2024-01-02", "data.item_features": f"{root}/items.csv"}
        dgl_dgcnhn.fit(
            f"{root}/log/date=*/*.csv", f"{root}/run", trials=1, settings=settings | {"ranker.candidates": 0}
        )
    assert {each.key[-23:-11] for each in bucket.requests if "part-0.csv" in each.key} == {
        "e=2024-01-02",
        "e=2024-01-03",
    }
    assert_same_run(bucket.get("run"), tmp_path / "run", 0)


def test_ranks_without_a_common_disk_stop_and_resume(cli, bucket, events, run, tmp_path):
    # METIS doesn't always repeat its parts, and a rank with other rows would need both files.
    (without_metis := tmp_path / "without_metis.py").write_text(
        "import runpy, sys\n"
        "from dgl_dgcnhn.trainer.graph import assignment\n"
        "assignment.METIS_AUTO_EDGES = 0\n"
        "del sys.argv[0]\n"
        "runpy.run_path(sys.argv[0], run_name='__main__')\n"
    )
    script = without_metis, TESTS / "recommender/jobs/faulty.py", "SIGTERM", 1, 7, tmp_path
    train = "train", bucket.put(events, "log.csv"), "--out", f"{bucket.url}/run"
    settings = flags(EVERY_EPOCH | {"runtime.parallel": "sharded"})
    env = server.environment(bucket.endpoint)
    assert "Stopped after step 8" in execute(torchrun(2, *script, *train, *settings), False, env).stderr
    bucket.requests.clear()
    execute(torchrun(2, without_metis, ROOT / "dgl_dgcnhn/__main__.py", *train, "--resume"), env=env)
    fetched = [each.key.rpartition("/run/")[2] for each in bucket.requests if each.method == "GET"]
    assert [fetched.count(f"checkpoints/step-000000008/rows-{rank}.arrow") for rank in (0, 1)] == [1, 1]
    assert [fetched.count(f".parts/part-{rank}.arrow") >= 1 for rank in (0, 1)] == [True, True]
    assert_same_run(bucket.get("run"), run)
    assert not list(bucket.get("run").rglob(".*"))


@pytest.mark.parametrize("fault", ["failing", "silent", "cut short"])
def test_a_fault_that_passes_is_tried_again(bucket, events, fault):
    url, requests = bucket.put(events, "log.csv"), itertools.count()
    bucket.fault = lambda x: x.method == "GET" and x.key.endswith("log.csv") and not next(requests) and fault
    assert dgl_dgcnhn.inspect(url)["splits"] == dgl_dgcnhn.inspect(events)["splits"] and next(requests) > 1


@pytest.mark.parametrize(("fault", "way_out"), [("refused", "credentials"), ("failing", "--resume")])
def test_a_fault_that_lasts_is_one_line_and_loses_no_checkpoint(cli, bucket, events, run, fault, way_out):
    url = f"{bucket.url}/run"
    train = "train", events, "--out", url, *flags(EVERY_EPOCH), "--resume"
    bucket.fault = lambda x: x.method == "PUT" and x.key.endswith("12/state.json") and fault
    cli(*train, fails=[f"Can't write {url}/checkpoints/step-000000012", way_out])
    bucket.fault = lambda x: x.method == "GET" and "08/rows" in x.key and fault
    assert "passing over" not in cli(*train, fails=f"Can't read {url}/checkpoints/step-000000008").err
    bucket.fault = None
    assert "Resuming after step 8." in cli(*train).err
    assert_same_run(bucket.get("run"), run, 0)


def test_a_large_file_that_fails_midway_leaves_the_old_one(bucket):
    file, parts = location(f"{bucket.url}/lists.csv"), itertools.count()
    files.write_text(file, "old")
    bucket.fault = lambda x: x.method == "PUT" and next(parts) == 1 and "refused"
    with pytest.raises(StoreError, match="ACCESS_DENIED"):
        files.write_text(file, 25 * 2**20 * "x")
    assert file.read_text() == "old"
    files.write_text(file, 25 * 2**20 * "x")
    assert len(file.read_text()) == 25 * 2**20 and file.parent.iterdir() == [file]


def test_a_reader_gets_one_whole_model_wherever_a_writer_is_cut_off(bucket, events, run, monkeypatch):
    """Before each of the writer's changes, a reader sees what a kill just then would leave."""
    url, seen, request = bucket.put(run, "run"), [], locations.StorePath._request

    def look_first(path, verb):
        is_of_the_model = "/model" in str(path) or "/.model" in str(path) or path.name == "metrics.json"
        if verb in ("write", "remove") and is_of_the_model and path.suffix != ".parquet":
            found = FinishedRun(url)
            found.model.verify()
            seen.append((found.version, found.metrics()["model"], len(found.history())))
        return request(path, verb)

    monkeypatch.setattr(locations.StorePath, "_request", look_first)
    after = dgl_dgcnhn.train(events, url, settings={"train.epochs": 5}, resume=True).version
    before = FinishedRun(run).version
    assert [state for state, _ in itertools.groupby(seen)] == [(before, before, 4), (after, after, 5)]


def test_parts_that_were_cut_off_are_not_there_and_can_be_made_again(cli, bucket, events):
    partition = "partition", events, "--parts", 2, "--out", f"{bucket.url}/parts"
    bucket.fault = lambda x: x.method == "PUT" and x.key.endswith("part-1.arrow") and "refused"
    cli(*partition, fails="part-1.arrow")
    bucket.fault = None
    cli("inspect", f"{bucket.url}/parts", fails="parts.json is missing")
    cli(*partition)
    assert "users" in cli("inspect", f"{bucket.url}/parts").out


def test_a_second_writer_is_refused_while_the_first_lives(cli, bucket, events, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 10)
    monkeypatch.setattr(leases, "_RENEWALS", 30)
    with locked_folder(location(f"{bucket.url}/run")) as holder:
        cli("train", events, "--out", f"{bucket.url}/run", fails=f"being written by process {holder.process}")
        files.write_text(location(f"{bucket.url}/run/still-mine"), "")


def test_of_writers_that_come_at_once_one_writes_at_a_time(bucket, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 6)
    monkeypatch.setattr(leases, "_RENEWALS", 30)
    inside, company = [], []

    def write():
        with suppress(dgl_dgcnhn.UserError), locked_folder(location(f"{bucket.url}/run")) as holder:
            inside.append(holder)
            time.sleep(0.5)
            company.append(len(inside))
            inside.remove(holder)

    threads = [threading.Thread(target=write) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert set(company) == {1}


def test_a_stalled_writer_is_taken_over_and_then_changes_nothing(bucket):
    folder = location(f"{bucket.url}/run")
    successor = (
        "from dgl_dgcnhn.storage import files, leases, locations, locks; leases.LEASE_SECONDS = 0.2\n"
        f"with locks.locked_folder(run := locations.location('{folder}')): files.write_text(run / 'file', 'second')"
    )
    with locked_folder(folder):
        files.write_text(folder / "file", "first")
        execute([sys.executable, "-c", successor], env=server.environment(bucket.endpoint))
        for change in (lambda: files.write_text(folder / "file", "first"), lambda: files.remove(folder / "file")):
            with pytest.raises(StoreError, match="Another job has taken"):
                change()
    assert (folder / "file").read_text() == "second"


def test_errors_name_the_url_and_the_way_out(cli, bucket, tmp_path):
    (tmp_path / "odd.csv").write_text("a,b\n1,2\n")
    cli("inspect", bucket.put(tmp_path / "odd.csv", "odd.csv"), fails=f"Error: {bucket.url}/odd.csv has no header")
    cli("inspect", f"{bucket.url}/none.csv", fails=f"{bucket.url}/none.csv does not exist")
    cli("recommend", f"{bucket.url}/none", fails=f"{bucket.url}/none holds no run")
    cli("train", "demo", "--out", "s3://no-such-bucket/run", fails="Create the bucket")
    for name in ("table/part-0.csv", "table/_delta_log/0.json"):
        bucket.put(tmp_path / "odd.csv", name)
    for data in ("table", "table/*.csv"):
        cli("inspect", f"{bucket.url}/{data}", fails="Delta Lake")
