"""Fresh history, explanations, given pairs, filters, and what training never reached."""

import csv
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
import torch
from support import BLENDED, DEVICES, QUICK, TESTS, execute, flags, listed_pairs, stored_rows, torchrun

import dgl_dgcnhn
from dgl_dgcnhn.recommender.lists import explanations
from dgl_dgcnhn.recommender.model.lookup import IdIndex
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.trainer.rows import dense_name

VARIANTS = {
    "blended": BLENDED | {"model.layers": 3},
    "learned": {"model.mixing": "learned", "model.holistic": False},
    "lightgcn": {"model.norms": "symmetric", "model.residual": False},
    "last layer": {"model.mixing": "average", "model.residual": False, "model.holistic": False},
}


@pytest.fixture(scope="module")
def variants(events, tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    for name, settings in (VARIANTS | {"no layers": {"model.layers": 0}}).items():
        dgl_dgcnhn.train(events, folder / name, settings=QUICK | {"train.eval_every": 9, "data.test": 0} | settings)
    return folder


def every_item(recommender, user, **options):
    return recommender.score(user, recommender.items, **options)


@pytest.mark.parametrize("name", VARIANTS)
def test_fresh_items_enter_the_layers_and_the_neighbour_score_and_leave_the_list(variants, name):
    run, recommender = FinishedRun(variants / name), dgl_dgcnhn.load(variants / name)
    train, seen = (
        x.take_sparse(np.arange(100), 120) for x in (run.model.embeddings.users.learned, run.model.histories.seen)
    )
    fresh = np.flatnonzero(~seen[[7]].toarray()[0] & (train.sum(0) > 0))[:2]
    # One more node, which has user 7's layer 0 and hears its items and the fresh ones, while they don't hear it.
    links, (users, items) = (
        torch.nn.functional.pad(reference.square(train), (0, 1, 0, 1)),
        stored_rows(run.path, "weight"),
    )
    links[-1, 100 + np.r_[train[[7]].indices, fresh]] = 1
    model = {k[6:]: (v,) if k == "model.norms" else v for k, v in VARIANTS[name].items() if k.startswith("model.")}
    dense = [torch.tensor(run.model.embeddings.whole(dense_name(n))).double() for n in range(4 * (name == "learned"))]
    final = reference.network(
        links, torch.tensor(np.r_[users, items, users[[7]]]).double(), **{"layers": 2} | model, weights=dense
    )
    expected, had = (final[100:-1] @ final[-1]).numpy(), np.r_[seen[[7]].indices, fresh]
    if name == "blended":
        expected += 3 * run.model.item_table("neighbours").take_sparse(had, 120).sum(0) - 0.05 * np.log1p(train.sum(0))
    expected[had] = -np.inf
    user, since = recommender.users[7], recommender.items.take(fresh)
    alone = recommender.recommend(user, 999, fresh={user: since})
    assert alone["score"].to_numpy() == pytest.approx(-np.sort(-expected)[: 120 - len(had)], abs=1e-4)
    assert not set(since.to_pylist()) & set(alone["item"].to_pylist())
    everyone = recommender.recommend(k=9, fresh=pa.table({"user": [user.as_py()] * 2, "item": since})).to_pandas()
    changed = (everyone != recommender.recommend(k=9).to_pandas()).any(axis=1)
    assert set(everyone["user"][changed]) == {user.as_py()}
    assert everyone["score"][63:72].tolist() == pytest.approx(alone["score"][:9].to_pylist(), abs=1e-4)


def test_without_layers_a_fresh_item_is_averaged_in(variants):
    run, recommender = FinishedRun(variants / "no layers"), dgl_dgcnhn.load(variants / "no layers")
    (users, items), degree = stored_rows(run.path), run.model.embeddings.users.degree.take(np.array([7]))[0]
    user, item = recommender.users[7], recommender.recommend(recommender.users[7], 1)["item"][0]
    vector = (degree * users[7] + items[recommender.items.index(item).as_py()]) / (degree + 1)
    assert every_item(recommender, user, fresh={user: item})["score"].to_numpy() == pytest.approx(
        items @ vector, abs=1e-5
    )


def test_a_file_of_fresh_events_is_read_like_the_runs_log_and_serves_new_users_too(cli, shop_run, tmp_path):
    (tmp_path / "since.csv").write_text("user,item,time,amount\nnew,i5,1,2\nnew,i9,1,2\nnew,i2,1,-1\nu1,nothing,1,1\n")
    result = cli("recommend", shop_run, "--user", "new", "u1", "--fresh", tmp_path / "since.csv", "--new-only")
    rows, recommender = list(csv.DictReader(result.out.splitlines())), dgl_dgcnhn.load(shop_run)
    expected = recommender.fold_in(["i5", "i9"], new_only=True), recommender.recommend("u1", new_only=True)
    assert [row["item"] for row in rows] == [item for table in expected for item in table["item"].to_pylist()]
    assert "'nothing'" in result.err and "popular" not in result.out
    one = "recommend", shop_run, "--user", "u1"
    (tmp_path / "since.csv").write_text("user,item,time,amount\n")
    assert cli(*one, "--fresh", tmp_path / "since.csv").out == cli(*one).out != cli(*one, "--history", "i2").out
    cli(*one, "u2", "--history", "i2", fails="--fresh")


@pytest.mark.parametrize("name", [*VARIANTS, "shop"])
def test_shares_add_up_to_the_score_and_the_items_parts_to_the_personal_shares(variants, shop_run, name, monkeypatch):
    monkeypatch.setattr(explanations, "MOST_REASONS", 999)
    recommender = dgl_dgcnhn.load(path := shop_run if name == "shop" else variants / name)
    table = recommender.recommend(["u7", "stranger"], 30, fresh={"u7": ["i3", "i4"]}, explain=True).to_pandas()
    shares = pd.DataFrame(table["shares"].tolist())
    assert shares.sum(axis=1).to_numpy() == pytest.approx(table["score"].to_numpy(), abs=1e-4)
    assert (shares["cold"] > 0).tolist() == [False] * 30 + [True] * 30 and not any(map(len, table["because"][30:]))
    # Only the items that add something are named, so those that take away are found by turning the scores over.
    served, model = recommender._model, FinishedRun(path).config.model
    added = []
    for sign in (1, -1):
        monkeypatch.setitem(vars(served), "terms", {n: (sign * w, term) for n, (w, term) in served.terms.items()})
        found = recommender.score("u7", table["item"][:30], fresh={"u7": ["i3", "i4"]}, explain=True)["because"]
        added.append([sum(reason["added"] for reason in reasons) for reasons in found.to_pylist()])
    vectors = stored_rows(path)[1][pd.Index(recommender.items.to_pylist()).get_indexer(table["item"][:30])]
    kept = 1 if model.residual else model.holistic / (model.layers + 1)
    of_layer_zero = kept * vectors @ stored_rows(path, "weight")[0][7]
    personal = shares[:30].filter(["embeddings", "neighbours", "own", "profile", "new_profile"]).sum(axis=1)
    assert np.subtract(*added) + of_layer_zero == pytest.approx(personal.to_numpy(), abs=1e-4)


def test_the_reason_for_an_item_is_the_one_that_others_bought_with_it(cli, tmp_path):
    rows = [(f"{a}{n}", item) for a, b in ("ax", "by") for n in range(3) for item in (a, b)] + [
        ("me", "a"),
        ("me", "b"),
    ]
    settings = QUICK | {"data.test": 0, "data.validation": 0, "blend.embeddings": 0, "blend.neighbours": 2}
    settings |= {"blend.method": "cosine", "blend.ridge": 1}
    dgl_dgcnhn.train(pd.DataFrame(rows, columns=["user", "item"]), tmp_path, settings=settings)
    x, y = csv.DictReader(cli("recommend", tmp_path, "--user", "me", "--explain").out.splitlines())
    worth = pytest.approx(2 * 3 / (12**0.5 + 1))
    assert [json.loads(row["because"]) for row in (x, y)] == [[{"item": item, "added": worth}] for item in "ab"]
    assert float(x["shares.neighbours"]) == worth


@pytest.mark.parametrize("stored", sorted((TESTS / "stored").iterdir()), ids=lambda path: path.name)
def test_stored_runs_take_fresh_items_and_explain(stored):
    table = dgl_dgcnhn.load(stored / "run", preload=True).recommend("7", fresh={"7": "b2"}, explain=True).to_pylist()
    assert table and all(sum(row["shares"].values()) == pytest.approx(row["score"], abs=1e-6) for row in table)
    lists_repeats = "repeats: true" in (stored / "run/config.yaml").read_text()
    assert ("b2" in [row["item"] for row in table]) == lists_repeats


@pytest.mark.parametrize("device", DEVICES)
def test_given_pairs_get_the_scores_of_the_lists_in_their_own_order(cli, shop_run, device, tmp_path, monkeypatch):
    monkeypatch.setattr(explanations, "_USERS_AT_A_TIME", 7)
    monkeypatch.setattr(explanations, "_ITEMS_AT_A_TIME", 5)
    recommender = dgl_dgcnhn.load(shop_run, device)
    lists = recommender.recommend([*recommender.users[:20].to_pylist(), "stranger"], 999).to_pandas()
    pairs = lists.sample(200, replace=True, random_state=0)
    (tmp_path / "pairs.csv").write_text(pairs[["user", "item"]].to_csv(index=False) + "u1,nothing\n")
    cli("score", shop_run, "--pairs", tmp_path / "pairs.csv", "--out", tmp_path / "out.parquet", "--device", device)
    found = pq.read_table(tmp_path / "out.parquet")
    assert found.to_pylist()[-1] == {"user": "u1", "item": "nothing", "score": None, "source": "unknown"}
    assert found["score"][:-1].to_numpy() == pytest.approx(pairs["score"].to_numpy(), abs=1e-4)
    assert found["source"][:-1].to_pylist() == pairs["source"].tolist() and len(recommender.score("u1", [])) == 0
    with pytest.raises(dgl_dgcnhn.UserError, match="one for each"):
        recommender.score(["u1", "u2"], ["i1"])


def test_each_user_has_its_own_exclusions_which_change_no_score(cli, run, tmp_path):
    recommender = dgl_dgcnhn.load(run)
    before = recommender.recommend(["u1", "u2", "stranger"], 4).to_pandas()
    before.iloc[[0, 9]][["item", "user"]].to_csv(tmp_path / "shown.csv", index=False)
    result = cli("recommend", run, "--user", "u1", "u2", "stranger", "-k", 3, "--exclude", tmp_path / "shown.csv")
    rows, expected = list(csv.DictReader(result.out.splitlines())), before.drop([0, 7, 9])
    assert [row["item"] for row in rows] == expected["item"].tolist()
    assert [float(row["score"]) for row in rows] == pytest.approx(expected["score"].tolist())


def test_a_filter_by_features_is_the_allow_list_of_the_items_that_have_them(cli, run, shop_run):
    recommender = dgl_dgcnhn.load(shop_run).with_items(pa.table({"item": ["hat", "cap"], "tags": ["Blue", "one-off"]}))
    blue_or_red = ["hat", *(f"i{n}" for n in range(2, 120, 2))]
    for ask, who in ((recommender.recommend, "u1"), (recommender.similar, "i1"), (recommender.fold_in, "i1")):
        assert ask(who, 99, where={"Tags": ["blue", " RED"]}) == ask(who, 99, items=blue_or_red)
    assert recommender.recommend("u1", where={"tags": "one-off"})["item"].to_pylist() == ["cap"]
    assert len(recommender.recommend(where={"tags": "red"}, items=["i1"])) == 0
    cli("recommend", shop_run, "--user", "u1", "--where", "colour=red", fails="'tags'")
    nothing = cli("recommend", shop_run, "--user", "u1", "--where", "tags=pink")
    assert len(nothing.out.splitlines()) == 1 and "no item has tags=pink" in nothing.err
    for condition in ("tags<=red", "tags=!red", "!tags=red"):
        cli("recommend", shop_run, "--user", "u1", "--where", condition, fails="compare")
    with pytest.raises(dgl_dgcnhn.UserError, match="To compare"):
        recommender.recommend("u1", where={"tags!": "red"})
    cli("similar", shop_run, "--item", "i1", "--where", "red", fails="Can't read the condition")
    cli("recommend", run, "--user", "u1", "--where", "tags=red", fails="data.item_features")


def test_what_training_never_reached_is_marked_and_like_the_popular_items(cli, tmp_path):
    (tmp_path / "train.txt").write_text("a x y\nb x\nc x z y\n")
    (tmp_path / "test.txt").write_text("new x unseen\n")
    cli("train", tmp_path, "--out", tmp_path / "run", *flags(QUICK | {"data.validation": 0}))
    recommender = dgl_dgcnhn.load(tmp_path / "run")
    found = recommender.similar(["unseen", "x", "too new"], 2, allow_unknown=True).to_pydict()
    assert found["query"] == ["unseen", "unseen", "x", "x", "too new", "too new"]
    assert found["source"] == ["popular"] * 2 + ["model"] * 2 + ["popular"] * 2
    assert found["item"][:2] == found["item"][4:] == ["x", "y"] and set(found["item"][2:4]) == {"y", "z"}
    assert recommender.score("a", ["z", "unseen"])["source"].to_pylist() == ["model", "untrained"]
    assert recommender.recommend("new", 1, fresh={"new": "unseen"})["source"].to_pylist() == ["popular"]
    recommender.export(tmp_path / "export")
    for name in ("users", "items"):
        assert pq.read_table(tmp_path / f"export/{name}.parquet")["source"].to_pylist() == ["model"] * 3 + ["untrained"]


def test_each_rank_writes_its_users_lists(cli, shop_run, tmp_path):
    recommend, recommender = ("recommend", shop_run, "--all-users", "--out"), dgl_dgcnhn.load(shop_run)
    cli(*recommend, tmp_path / "lists", "-k", 1)
    cli(*recommend, tmp_path / "lists", fails="--force")
    cli(*recommend, tmp_path, "--force", fails="other files")
    execute(torchrun(2, "-m", "dgl_dgcnhn", *recommend, tmp_path / "lists", "--force"))
    assert [pq.read_metadata(file).num_rows for file in sorted((tmp_path / "lists").iterdir())] == [150 * 20] * 2
    found = pq.read_table(tmp_path / "lists")
    assert set(zip(*found.select(["user", "item"]).to_pydict().values(), strict=True)) == listed_pairs(recommender)
    assert [path.name for path in tmp_path.iterdir()] == ["lists"]


@pytest.mark.parametrize(
    ("stranger", "kind"),
    [(7, "int32"), (2**31, "int64"), (2 * 10**18, "int64"), (10**19, "uint64"), (10**20, "string"), ("x", "string")],
)
def test_an_unknown_id_leaves_a_column_of_integers_as_integers_if_any_can_hold_it(stranger, kind):
    index = IdIndex(pa.array([1, 2], pa.int32()), in_order=True)
    found = index.as_stored(*index.find([2, stranger]))
    assert str(found.type) == kind and list(map(str, found.to_pylist())) == ["2", str(stranger)]
