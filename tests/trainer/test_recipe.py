"""What `train` chooses when nothing is stated."""

import pytest
import yaml
from support import flags

import dgl_dgcnhn
from dgl_dgcnhn.data.demo import planted_pairs
from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.trainer.recipe import LogSize, Recipe, resolved
from dgl_dgcnhn.trainer.settings import TrainerConfig
from dgl_dgcnhn.trainer.training import layouts

SIZE = LogSize(users=30_000, items=40_000, pairs=800_000)


def recipe_of(settings, size=SIZE):
    return Recipe.of(TrainerConfig.of(settings), size)


@pytest.mark.parametrize("pairs", [10**5, 10**6, 10**8])
@pytest.mark.parametrize("degree", [1, 5, 30, 1000])
def test_the_steps_do_not_grow_with_the_log(pairs, degree):
    for settings in ({}, {"model.layers": 1}, {"model.layers": 12}, {"train.loss": "softmax"}):
        recipe = recipe_of(settings, LogSize(pairs // degree, 10**4, pairs))
        assert 100 <= recipe.steps <= 250 and recipe.batch_size == pairs


def test_a_stated_batch_size_goes_with_plain_minibatches():
    recipe = recipe_of({"train.batch_size": 131_072})
    assert (recipe.steps, recipe.positives, recipe.rivals, recipe.damping) == (200 * 7, 1, 1, 0)
    assert (recipe.lr, recipe.l2, recipe.schedule, recipe.beta1, recipe.beta2) == (0.004, 0.03, "cosine", 0.9, 0.95)


def test_stated_epochs_draw_as_many_positives_and_a_low_stated_rate_gets_more_steps():
    usual, brief, slow = recipe_of({}), recipe_of({"train.epochs": 10}), recipe_of({"train.lr": 0.004})
    assert brief.steps * brief.batch_size == pytest.approx(10 * SIZE.pairs, rel=1e-4)
    assert brief.steps == pytest.approx(usual.steps, rel=0.05)
    assert slow.lr == 0.004 and slow.steps * slow.lr == pytest.approx(usual.steps * usual.lr, rel=0.02)


@pytest.mark.parametrize("settings", [{}, {"train.batch_size": 99}, {"train.epochs": 7, "train.lr": 1e-3}], ids=str)
def test_written_out_settings_give_the_same_recipe_and_as_many_steps_on_a_longer_log(settings):
    config = resolved(TrainerConfig.of(settings), SIZE)
    assert Recipe.of(config, SIZE) == recipe_of(settings)
    longer = Recipe.of(config, SIZE._replace(pairs=2 * SIZE.pairs))
    assert (longer.steps == recipe_of(settings).steps) == ("train.batch_size" not in settings)


def test_an_automatic_run_is_repeated_by_its_config_and_extended_by_its_epochs(cli, events, tmp_path):
    small = flags({"model.layers": 2, "model.dim": 8, "data.validation": 0})
    cli("train", events, "--out", tmp_path / "first", *small)
    cli("train", events, "--out", tmp_path / "again", "--config", tmp_path / "first/config.yaml")
    assert dgl_dgcnhn.load(tmp_path / "first").recommend() == dgl_dgcnhn.load(tmp_path / "again").recommend()
    epochs = yaml.safe_load((tmp_path / "first/config.yaml").read_text())["train"]["epochs"]
    cli("train", events, "--out", tmp_path / "first", "--resume", "--set", f"train.epochs={epochs + 3}")
    assert FinishedRun(tmp_path / "first").history()[-1]["step"] == epochs + 3


def test_a_log_of_hubs_gets_fewer_layers_and_stays_stable_with_stated_ones(cli, tmp_path, monkeypatch):
    """Each of 4,000 users has about five of 60 items."""
    pairs = zip(*planted_pairs(users=4000, items=60, draws=24_000, tastes=4), strict=True)
    (log := tmp_path / "log.csv").write_text("user,item\n" + "".join(f"{user},{item}\n" for user, item in pairs))
    small = flags({"model.dim": 16, "data.validation": 0})
    checked, check = [], layouts.check
    monkeypatch.setattr(layouts, "check", lambda load, *rest: checked.append(load.config.model) or check(load, *rest))
    assert "Taking model.layers=" in cli("train", log, "--out", tmp_path / "chosen", *small).err
    cli("train", log, "--out", tmp_path / "stated", *small, "--set", "model.layers=8")
    chosen, stated = FinishedRun(tmp_path / "chosen"), FinishedRun(tmp_path / "stated")
    assert chosen.config.model.layers < 4 and stated.config.model.layers == 8
    assert checked == [chosen.config.model, stated.config.model]  # for their memory
    assert chosen.metrics()["test"]["recall@10"] > 1.2 * chosen.metrics()["popular"]["recall@10"]
    assert all(record["loss"] < 1 for run in (chosen, stated) for record in run.history()[10:])
    assert f"rate of {chosen.config.train.lr:g} " in cli("plan", log, "--ranks", 1, *small).out
    cli("train", log, "--out", tmp_path / "chosen", "--resume", "--set", "train.epochs=121")
    assert FinishedRun(tmp_path / "chosen").config.model == chosen.config.model


@pytest.mark.parametrize(
    "settings",
    [
        {"model.layers": 1},
        {"model.layers": 12},
        {"model.layers": 4, "model.norms": "left"},
        {"model.layers": 4, "model.norms": "right"},
        {"model.layers": 4, "model.norms": "symmetric", "model.residual": False},
        {"model.layers": 4, "train.negatives": 8},
        {"model.layers": 4, "train.loss": "softmax"},
    ],
    ids=str,
)
def test_every_kind_of_model_learns_untuned(events, tmp_path, settings):
    metrics = dgl_dgcnhn.train(events, tmp_path, settings=settings | {"model.dim": 16, "data.validation": 0}).metrics
    losses = [record["loss"] for record in FinishedRun(tmp_path).history()]
    assert losses[-1] < 0.9 * losses[0]
    assert metrics["test"]["recall@20"] > 1.15 * metrics["popular"]["recall@20"]
