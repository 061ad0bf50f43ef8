import json

from support import QUICK, flags, stored_rows

from dgl_dgcnhn.store.runs import FinishedRun


def test_a_warm_start_matches_rows_by_raw_id(cli, events, run, data, tmp_path):
    (tmp_path / "newer.csv").write_text(events.read_text().replace("\nu0,", "\na,") + "u1,b\n")
    train = "train", tmp_path / "newer.csv", *flags(QUICK | {"train.lr": 0})
    assert "99 of 100 users" in cli(*train, "--out", tmp_path / "warm", "--init-from", run).err
    cli(*train, "--out", tmp_path / "cold")
    cli(*train, "--out", tmp_path / "warm", "--resume")
    origin = {"path": str(run), "fingerprint": data.fingerprint()}
    assert [json.loads((tmp_path / n / "run.json").read_text())["init_from"] for n in ("warm", "cold")] == [
        origin,
        None,
    ]
    for side, ntype in enumerate(("user", "item")):
        old, cold, warm = (
            dict(zip(FinishedRun(path).ids(ntype).to_pylist(), stored_rows(path, "weight")[side].tolist(), strict=True))
            for path in (run, tmp_path / "cold", tmp_path / "warm")
        )
        assert warm == {name: old.get(name, row) for name, row in cold.items()} and set(warm) - set(old)
    cli(*train, "--out", tmp_path / "wide", "--init-from", run, "--set", "model.dim=8", fails="model.dim=16")
