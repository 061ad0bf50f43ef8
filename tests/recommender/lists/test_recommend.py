import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
import torch
from support import DEVICES, INPUTS, QUICK, flags, stored_rows

import dgl_dgcnhn
from dgl_dgcnhn.cli.lists import write_lists
from dgl_dgcnhn.recommender.lists import recommender as recommender_module
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.trainer.rows import dense_name


def parse(text):
    return list(csv.DictReader(io.StringIO(text)))


def lists_of(rows):
    lists = {}
    for row in rows:
        lists.setdefault(row["user"], []).append(row["item"])
    return lists


def test_stored_embeddings_and_metrics_equal_dense_algebra(run, data):
    base = torch.tensor(np.concatenate(stored_rows(run, "weight"))).double()
    final = reference.network(reference.square(data.train), base, 2).numpy()
    assert reference.relative_error(np.concatenate(stored_rows(run)), final) < 1e-5
    scores, metrics = final[:100] @ final[100:].T, FinishedRun(run).metrics()
    train, valid, test = (matrix.toarray() for matrix in (data.train, data.valid, data.test))
    for section, values, hidden, truth, ks in (
        ("test", scores, train | valid, test, (10, 20, 50)),
        ("popular", np.tile(train.sum(0), (100, 1)), train | valid, test, (10, 20, 50)),
        ("validation", scores, train, valid, (20,)),
    ):
        lists = reference.top_k(values, hidden, 50)
        assert metrics[section] == pytest.approx(
            {n: x for k in ks for n, x in reference.metrics(lists, truth, k).items()}
        )
    small = reference.metrics(reference.top_k(scores, train | valid, 20), test & (train.sum(1) <= 20)[:, None], 20)
    assert {name: metrics["by_degree"]["0-20"][name] for name in small} == pytest.approx(small)


def test_metrics_equal_trec_evals_on_the_served_lists(cli, given_run, data):
    run = given_run
    pytrec_eval = pytest.importorskip("pytrec_eval")
    users, items = (data.ids[ntype].to_pylist() for ntype in ("user", "item"))
    truth = {
        users[u]: {items[i]: 1 for i in np.flatnonzero(row)} for u, row in enumerate(data.test.toarray()) if row.any()
    }
    lists = lists_of(parse(cli("recommend", run, "--all-users").out))
    ranked = {user: {item: -float(place) for place, item in enumerate(listed)} for user, listed in lists.items()}
    theirs = pytrec_eval.RelevanceEvaluator(truth, {"recall.10,20", "ndcg_cut.10,20"}).evaluate(ranked).values()
    for ours, name in (("recall@", "recall_"), ("ndcg@", "ndcg_cut_")):
        for k in (10, 20):
            expected = np.mean([user[f"{name}{k}"] for user in theirs])
            assert FinishedRun(run).metrics()["test"][f"{ours}{k}"] == pytest.approx(expected)


@pytest.mark.parametrize("device", DEVICES)
def test_an_export_read_with_pyarrow_reproduces_lists_of_any_length(cli, run, data, tmp_path, device, monkeypatch):
    monkeypatch.setattr(recommender_module, "_LISTED_AT_A_TIME", 1000)
    cli("export", run, "--out", tmp_path)
    users, items = (pq.read_table(tmp_path / f"{name}.parquet").to_pydict() for name in ("users", "items"))
    assert {"id", "embedding", "base_embedding", "hidden", "seen", "source"} < set(users)
    scores = np.array(users["embedding"]) @ np.array(items["embedding"]).T
    expected = reference.top_k(scores, (data.train + data.valid + data.test).toarray(), 10**6)
    output = cli("recommend", run, "--all-users", "-k", 10**6, "--device", device).out
    assert output.startswith("user,rank,item,score,source\n")
    assert lists_of(parse(output)) == {
        u: [items["id"][i] for i in row] for u, row in zip(users["id"], expected, strict=True)
    }
    cli("export", run, "--out", tmp_path, fails="--force")


def test_allow_and_block_lists_act_before_the_top_k(cli, run, tmp_path):
    everything = [row["item"] for row in parse(cli("recommend", run, "--user", "u3", "-k", 999).out)]
    (tmp_path / "allow").write_bytes("\r\n".join([*everything[50:60], "no such item", ""]).encode("utf-8-sig"))
    (tmp_path / "block").write_text(everything[51])
    result = cli(
        "recommend", run, "--user", "u3", "-k", 3, "--items", tmp_path / "allow", "--exclude-items", tmp_path / "block"
    )
    assert [(row["rank"], row["item"]) for row in parse(result.out)] == [
        ("1", everything[50]),
        ("2", everything[52]),
        ("3", everything[53]),
    ]
    assert "1 of 11 ids in the allow-list" in result.err
    nothing = cli("recommend", run, "--all-users", "--items", tmp_path / "block", "--exclude-items", tmp_path / "block")
    assert nothing.out == "user,rank,item,score,source\n" and "leave no item" in nothing.err


@pytest.mark.parametrize("more", [(), ("--explain",)])
def test_a_history_has_the_column_source_if_it_is_asked_for(cli, run, shop_run, more):
    for path in (run, shop_run):
        with_it, without = (
            cli("recommend", path, "--history", "i1", flag, *more).out for flag in ("--source", "--no-source")
        )
        assert with_it.startswith("rank,item,score,source") and parse(with_it)[0]["source"] == "model"
        assert "source" not in parse(without)[0]


def test_an_unknown_user_gets_popular_items_marked_as_such(cli, run, data):
    result = cli("recommend", run, "--user", "stranger", "u0", "-k", 5)
    rows, counts = parse(result.out), data.train.sum(0)
    assert lists_of(rows)["stranger"] == data.ids["item"].take(np.argsort(-counts, kind="stable")[:5]).to_pylist()
    assert [row["source"] for row in rows] == ["popular"] * 5 + ["model"] * 5 and "'stranger'" in result.err


def test_users_from_a_file(cli, run, tmp_path):
    (tmp_path / "users").write_text("u2\nu1\n")
    assert cli("recommend", run, "--users", tmp_path / "users").out == cli("recommend", run, "--user", "u2", "u1").out
    (tmp_path / "users").write_text("")
    assert cli("recommend", run, "--users", tmp_path / "users", "--source").out == "user,rank,item,score,source\n"


def test_users_and_items_that_only_the_test_split_has(cli, tmp_path):
    (tmp_path / "train.txt").write_text("a x y\nb x\nc x z y\n")
    (tmp_path / "test.txt").write_text("new x unseen\n")
    result = cli("train", tmp_path, "--out", tmp_path / "run", *flags(QUICK | {"eval.k": 1, "data.validation": 0}))
    assert "1 users and 1 items occur only in held-out data" in result.err
    recommender = dgl_dgcnhn.load(tmp_path / "run")
    assert recommender.metrics["test"]["recall@1"] == 0.5
    assert recommender.recommend("new", 1).to_pylist() == [
        {"user": "new", "rank": 1, "item": "x", "score": 3, "source": "popular"}
    ]


def test_ids_come_back_as_typed(cli, tmp_path):
    cli(
        "train", INPUTS / "clean.csv", "--out", tmp_path / "run", *flags(QUICK | {"data.test": 0, "data.validation": 0})
    )
    cli("recommend", tmp_path / "run", "--all-users", "--out", tmp_path / "lists.parquet")
    lists = {
        user: set(items) for user, items in lists_of(pq.read_table(tmp_path / "lists.parquet").to_pylist()).items()
    }
    assert set(lists) == {"007", "7", "NA", "zoë", "9007199254740993"}
    assert lists["007"] == {"d4", "e5"} and lists["7"] == {"b2", "d4", "e5"}
    assert FinishedRun(tmp_path / "run").metrics()["test"] == {}


def test_integer_ids_stay_integers_and_formulas_stay_text(cli, tmp_path):
    table = pa.table({"user": [2**62 + 1] * 5 + [-5], "item": ['=1+"1"', "+1", "@a", "-1+1", "-2.5", "a,b"]})
    recommender = dgl_dgcnhn.train(table, tmp_path, settings=QUICK | {"data.test": 0, "data.validation": 0})
    assert lists_of(recommender.recommend([2**62 + 1]).to_pylist()) == {2**62 + 1: ["a,b"]}
    default, exact = (cli("recommend", tmp_path, "--user=-5", *flag) for flag in ((), ("--no-spreadsheet",)))
    assert set(lists_of(parse(default.out))["-5"]) == {'\'=1+"1"', "'+1", "'@a", "'-1+1", "-2.5"}
    assert set(lists_of(parse(exact.out))["-5"]) == set(table["item"][:5].to_pylist())
    assert "--no-spreadsheet" in default.err and not exact.err


@pytest.mark.parametrize("item", ["a\r=1+1", "a\n=1+1", "\r=1+1", "\n=1+1", " =1+1"])
def test_a_line_break_in_an_id_starts_no_row(tmp_path, item):
    write_lists([pa.table({"item": [item]})], tmp_path / "lists.csv", True)
    with open(tmp_path / "lists.csv", newline="", encoding="utf-8-sig") as file:
        assert [row["item"] for row in csv.DictReader(file)] == ["'" * (item[0] != "a") + item]


def test_similar_items_are_the_nearest_by_cosine(cli, run, data):
    vectors, ids = stored_rows(run)[1], data.ids["item"].to_pylist()
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = np.argsort(-vectors @ vectors[ids.index("i7")])[1:6]
    assert [row["item"] for row in parse(cli("similar", run, "--item", "i7", "-k", 5).out)] == [ids[i] for i in nearest]
    unknown = cli("similar", run, "--item", "nope")
    assert "such as 'nope'" in unknown.err and {row["source"] for row in parse(unknown.out)} == {"popular"}


@pytest.mark.parametrize("mixing", ["attention", "learned"])
def test_fold_in_runs_the_layers_against_the_stored_items(events, data, tmp_path, mixing):
    recommender = dgl_dgcnhn.train(events, tmp_path, settings=QUICK | {"model.mixing": mixing, "model.layers": 3})
    stored, history = FinishedRun(tmp_path).model, [4, 9, 30]
    dense = [torch.tensor(stored.embeddings.whole(dense_name(n))).double() for n in range(6 * (mixing == "learned"))]
    # One more node, which hears its items while they don't hear it.
    links = torch.nn.functional.pad(reference.square(data.train), (0, 1, 0, 1))
    links[-1, [100 + item for item in history]] = 1
    base = torch.tensor(np.concatenate([*stored_rows(tmp_path, "weight"), np.zeros((1, 16))]))
    final = reference.network(links, base, 3, mixing=mixing, weights=dense)
    scores = (final[100:-1] @ final[-1]).index_fill(0, torch.tensor(history), -torch.inf).topk(10)
    listed = recommender.fold_in([*data.ids["item"].take(history).to_pylist(), "unknown"], 10)
    assert listed["item"].to_pylist() == data.ids["item"].take(scores.indices.numpy()).to_pylist()
    assert listed["score"].to_pylist() == pytest.approx(scores.values.tolist(), rel=1e-4)
