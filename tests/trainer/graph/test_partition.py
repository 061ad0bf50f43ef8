import json
import shutil
import sys

import numpy as np
import pytest
from support import ORDERED, QUICK, ROOT, assert_same_run, awkward_matrix, dataset_of, execute, flags

import dgl_dgcnhn
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.trainer.graph import assignment, recut
from dgl_dgcnhn.trainer.graph.partition import Partitioner


@pytest.mark.parametrize("method", ["metis", "balanced"])
@pytest.mark.parametrize(("stored", "count"), [(1, 1), (2, 2), (5, 5), (100, 100), (4, 1), (4, 3), (2, 5), (100, 7)])
def test_the_parts_put_together_are_the_graph(stored, count, method):
    matrix = awkward_matrix()
    partitioner = Partitioner(dataset_of(matrix), stored, method)
    sizes = [partitioner.part(index).sizes() for index in range(stored)]
    parts = [recut.recut_part(index, count, sizes, partitioner.part) for index in range(count)]
    for index, part in enumerate(parts):
        foreseen, found = recut.sizes_of(index, count, sizes), part.sizes()
        assert all(foreseen[t] == found[t] and foreseen[f"halo_{t}"] >= found[f"halo_{t}"] for t in ("users", "items"))
    for dst, src, expected in (("user", "item", matrix), ("item", "user", matrix.T)):
        rebuilt, by_position = np.zeros(expected.shape, int), np.concatenate([p.nodes[src].owned_ids for p in parts])
        assert sorted(by_position) == list(range(expected.shape[1]))
        for part in parts:
            nodes, sources = part.nodes[dst], part.nodes[src]
            np.add.at(rebuilt, (np.repeat(nodes.owned_ids, np.diff(nodes.indptr)), sources.ids[nodes.indices]), 1)
            assert np.array_equal(nodes.degree, expected.sum(1)[nodes.ids])
            neighbours = set(np.flatnonzero(expected[nodes.owned_ids].any(0)))
            assert set(by_position[sources.halo]) == neighbours - set(sources.owned_ids)
        assert np.array_equal(rebuilt, expected)


def test_metis_finds_the_planted_tastes_and_both_methods_balance():
    dataset = read_dataset("demo", DataConfig())
    for method in ("metis", "balanced"):
        partitioner = Partitioner(dataset, 4, method)
        sizes = [partitioner.part(index).sizes() for index in range(4)]
        assert max(size["edges"] for size in sizes) < 1.2 * 2 * dataset.train.nnz / 4
        if method == "metis":
            assert sum(size["cut"] for size in sizes) < 0.4 * dataset.train.nnz  # at random it would be 0.75


def test_the_script_prints_only_its_table(events, tmp_path):
    result = execute([sys.executable, ROOT / "partition/partition_graph.py", events, "--parts", 2, "--out", tmp_path])
    lines = result.stdout.splitlines()
    assert lines[0].split() == ["part", "users", "items", "edges", "halo", "users", "halo", "items"]
    assert len(lines) == 4 and lines[3].startswith("cut: ") and "metis" in lines[3]
    assert sum(int(line.split()[1]) for line in lines[1:3]) == 100 and "metis" not in result.stderr


def test_parts_fix_the_data_settings_and_share_the_raw_fingerprint(cli, events, run, tmp_path):
    cli("partition", events, "--parts", 1, "--out", tmp_path / "parts")
    train = "train", tmp_path / "parts", "--out", tmp_path / "run", *flags(QUICK)
    cli(*train, "--set", "data.validation=0", fails="partitioned with data.validation=0.1")
    cli(*train, "--set", "data.validation=0.1")
    assert_same_run(tmp_path / "run", run, 0)
    assert "Resuming" in cli("train", events, "--out", tmp_path / "run", "--resume").err


def test_one_process_trains_and_debugs_on_several_parts(cli, shop, ordered_run, tmp_path):
    settings = flags(QUICK | shop.settings | ORDERED)
    cli("partition", shop.log, "--parts", 3, "--out", tmp_path / "parts", *settings)
    cli("train", tmp_path / "parts", "--out", tmp_path / "run", *settings, "--debug")
    assert "3 stored parts as one rank" in cli("train", tmp_path / "parts", "--out", tmp_path / "run", "--resume").err
    assert_same_run(tmp_path / "run", ordered_run)
    scores = (dgl_dgcnhn.load(run).recommend()["score"].to_numpy() for run in (tmp_path / "run", ordered_run))
    assert next(scores) == pytest.approx(next(scores), abs=1e-4)


def test_refusals(cli, events, tmp_path, monkeypatch):
    parts, other = tmp_path / "parts", tmp_path / "other"
    cli("partition", events, "--parts", 2, "--out", parts)
    cli("partition", events, "--parts", 3, "--out", parts, fails="already exists")
    cli("partition", events, "--parts", 10**6, "--out", other, fails="1 to 4096")
    monkeypatch.setattr(assignment, "METIS_MAX_EDGES", 10)
    cli("partition", events, "--parts", 2, "--method", "metis", "--out", other, fails="--method balanced")
    assert list(tmp_path.iterdir()) == [parts]


def test_mixed_damaged_and_newer_parts_are_refused(cli, events, tmp_path):
    parts, train = tmp_path / "parts", ("train", tmp_path / "parts", "--out", tmp_path / "run")
    cli("partition", events, "--parts", 1, "--out", parts)
    cli("partition", "demo", "--parts", 1, "--out", tmp_path / "other")
    shutil.copy(tmp_path / "other/part-0.arrow", parts)
    cli(*train, fails="different partitionings")
    manifest = json.loads((parts / "parts.json").read_text())
    (parts / "parts.json").write_text(json.dumps(manifest | {"format_version": 99}))
    cli(*train, fails="Upgrade")
    (parts / "parts.json").write_text("{")
    cli(*train, fails="parts.json is damaged")
    (parts / "parts.json").unlink()
    cli(*train, fails="parts.json is missing")
