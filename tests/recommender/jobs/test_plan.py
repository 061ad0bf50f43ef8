import json
import re

import pandas as pd
import pytest
from support import QUICK, TESTS, flags

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.jobs.stated import gather_settings
from dgl_dgcnhn.recommender.settings import make_config
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.trainer.doctor_report import DoctorReport, Rates
from dgl_dgcnhn.trainer.parallel import layout_on
from dgl_dgcnhn.trainer.training.source import open_layouts

SIZES = "--users", 700_000, "--items", 300_000, "--interactions", 20_000_000


def planned(cli, *arguments):
    plan = json.loads(cli("plan", *arguments, "--json").out)
    return plan | {"options": {tuple(option["layout"].values()): option for option in plan["options"]}}


def test_traffic_is_as_worked_out_by_hand(cli):
    options = planned(cli, *SIZES, "--ranks", 2, "--set", "train.batch_size=1000")["options"]
    # Eight layers both ways, and two scores a slot. On two ranks, an all-reduce sends each number once.
    assert options[1, 2, None]["traffic"] == 4 * (16 * 1_000_000 + 2 * 1000)
    # The guessed halo is the other part; half of the 1,000 item rows of a rank's 500 slots are the other's.
    assert options[2, 1, "sharded"]["traffic"] == 256 * (16 * 500_000 + 2 * 500)
    assert options[2, 1, "ddp"]["traffic"] - options[2, 1, "sharded"]["traffic"] == 256 * 1_000_000


def test_the_fastest_layout_that_fits_is_taken(cli):
    gpus = *SIZES, "--ranks", 64, "--set", "runtime.device=cuda", "--set"
    roomy = planned(cli, *gpus, "runtime.memory_limit_gib=80")
    fastest = min(roomy["options"].values(), key=lambda option: option["seconds"])
    assert len(roomy["options"]) == 13 and roomy["taken"] == fastest["layout"] and fastest["fits"]
    leanest = min(option["memory"] for option in roomy["options"].values())
    tight = planned(cli, *gpus, f"runtime.memory_limit_gib={(leanest + 1) / 2**30}")
    assert tight["options"][tuple(tight["taken"].values())]["memory"] == leanest < fastest["memory"]
    assert "`train` would refuse" in cli("plan", *gpus, "runtime.memory_limit_gib=0.001").out


def test_the_estimate_is_that_of_train(cli, events, tmp_path):
    settings = flags(QUICK | {"model.dim": 4096, "train.epochs": 1})
    printed = re.search(r"peak memory: (\S+) GiB", cli("train", events, "--out", tmp_path, *settings).err)[1]
    assert re.search(rf"one rank +{printed} ", cli("plan", events, "--ranks", 1, *settings).out) and float(printed)


def test_the_steps_and_the_checkpoint_are_those_of_train(cli, events, tmp_path):
    settings = flags({"model.layers": 1, "model.dim": 512, "train.epochs": 3})
    plan = planned(cli, events, "--ranks", 1, *settings)
    cli("train", events, "--out", tmp_path, *settings, "--set", "train.eval_every=1")
    last = max((tmp_path / "checkpoints").iterdir())
    assert plan["steps"] == int(last.name.removeprefix("step-"))
    assert plan["checkpoint"] == pytest.approx(sum(file.stat().st_size for file in last.iterdir()), rel=0.02)
    option = plan["options"][1, 1, None]
    assert option["training_hours"] == pytest.approx(plan["steps"] * option["seconds"] / 3600)


def test_ranking_takes_no_time_where_nothing_is_held_out_and_a_gpu_spares_main_memory(cli):
    gpu = {"runtime.device": "cuda", "runtime.memory_limit_gib": 80, "data.test": 0, "data.validation": 0}
    on_a_gpu, on_a_cpu = (planned(cli, *SIZES, "--ranks", 1, *flags(x))["options"][1, 1, None] for x in (gpu, {}))
    assert on_a_gpu["ranking_hours"] == 0 < on_a_cpu["ranking_hours"]
    assert 3 * 256 * 1_000_000 < on_a_gpu["host_memory"] < on_a_cpu["host_memory"] / 2


def test_given_parts_fix_the_layout_and_a_variant_can_rule_some_out(cli, events, tmp_path):
    cli("partition", events, "--parts", 2, "--out", tmp_path / "parts")
    assert "would take 2 parts (ddp) x 3 column ranks." in cli("plan", tmp_path / "parts", "--ranks", 6).out
    assert "would take 3 parts (ddp)." in cli("plan", tmp_path / "parts", "--ranks", 3).out
    learned = planned(cli, events, "--ranks", 2, "--set", "model.mixing=learned")
    assert list(learned["refused"]) == ["2 column ranks"] and learned["taken"]["parts"] == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--ranks", 2), "either DATA"),
        (("demo", "--users", 5, "--ranks", 2), "either DATA"),
        (("--users", 5, "--items", 5, "--interactions", 26, "--ranks", 2), "can't have 26"),
        ((*SIZES, "--ranks", 10**9), "past the limit"),
        ((*SIZES, "--ranks", 3, "--set", "runtime.column_ranks=2"), "doesn't fit 3 ranks"),
        ((*SIZES, "--ranks", 2, "--set", "runtime.column_ranks=0"), "runtime.column_ranks can't be"),
        ((*SIZES, "--ranks", 2, *flags({"runtime.column_ranks": 2, "model.mixing": "learned"})), "can't be split"),
        ((*SIZES, "--ranks", 3, *flags({"runtime.column_ranks": 3, "model.dim": 2})), "too few columns"),
    ],
)
def test_bad_requests(cli, arguments, words):
    cli("plan", *arguments, fails=words)


def test_ranks_that_fit_no_grid_are_refused(cli, events, tmp_path):
    cli("train", events, "--out", tmp_path, "--set", "runtime.column_ranks=2", fails="doesn't fit 1 rank.")
    with pytest.raises(UserError, match="column_ranks=3 doesn't fit 4 ranks"):
        layout_on(2, make_config({"runtime.column_ranks": 3}).runtime, 4)
    assert list(map(str, open_layouts(make_config({"runtime.parallel": "ddp"}), 4))) == ["4 parts (ddp)"]


def test_measured_rates_give_the_times_and_the_layout(cli, tmp_path):
    def report(device="cpu", **rates):
        files.write_record(tmp_path / "doctor.json", DoctorReport(True, {}, device, [], Rates(**rates)))
        return *SIZES, "--ranks", 2, "--set", "runtime.device=cpu", "--rates", tmp_path

    by_link = planned(cli, *report(columns_per_second=1e30, bytes_per_second=1e6, delay_seconds=1e-30))["options"]
    assert all(option["seconds"] == pytest.approx(option["traffic"] / 1e6) for option in by_link.values())
    free_link = report(bytes_per_second=1e30, delay_seconds=1e-30)
    printed = cli("plan", *free_link).out
    assert "Measured rates: bandwidth, delay." in printed and "`train` would take 2 parts" in printed
    assert "`train` would take 2 column ranks." in cli("plan", *report(bytes_per_second=1e6)).out
    cli("plan", *report("cuda", delay_seconds=1), fails="--set runtime.device=cuda")
    cli("plan", *report(delay_seconds=0), fails="no report")
    cli("plan", *SIZES, "--ranks", 2, "--rates", tmp_path / "nothing", fails="no report")


def test_the_estimate_counts_the_baselines_the_marks_and_the_features(cli, shop):
    def memory(interactions, settings=None):
        sizes = "--users", 70_000, "--items", 30_000, "--interactions", interactions, "--ranks", 1
        lean = {
            "model.dim": 8,
            "train.batch_size": 65_536,
            "runtime.device": "cpu",
            "data.validation": 0,
            "data.test": 0.001,
        }
        return planned(cli, *sizes, *flags(lean | (settings or {})))["options"][1, 1, None]["memory"]

    assert memory(4_900_000) > memory(5_100_000)  # where the baselines end
    plain = memory(9_000_000)
    assert memory(9_000_000, {"data.split": "time"}) > plain + 4 * 9_000_000
    assert memory(9_000_000, {"data.item_features": shop.items}) > plain


def test_the_index_costs_a_rank_only_its_share_unless_the_metrics_go_through_it(cli):
    def memory(**settings):
        sizes = "--users", 100_000, "--items", 10_000_000, "--interactions", 10_000_000, "--ranks", 64
        return planned(cli, *sizes, *flags(settings))["options"][64, 1, "sharded"]["memory"]

    all_vectors = 10_000_000 * 64 * 4
    assert memory() == memory(**{"eval.index_items": 0}) < all_vectors < memory(**{"eval.by_index": True})


def test_baskets_attributes_and_the_ranker_are_counted(cli, shop, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "dgl_dgcnhn.recommender.model.memory.MAX_PAIRS_FOR_BASELINES", 0
    )  # whose peak would hide theirs
    log = pd.read_csv(shop.log)
    log.assign(order_id=log["user"]).to_csv(tmp_path / "orders.csv", index=False)

    def memory(settings):
        small = {"model.layers": 0, "model.dim": 8, "train.batch_size": 8, "data.split": "time", "data.validation": 0}
        small |= {"blend.basket_count": 0, "runtime.device": "cpu"}
        return planned(cli, tmp_path / "orders.csv", "--ranks", 1, *flags(small | settings))["options"][1, 1, None][
            "memory"
        ]

    trees = gather_settings(TESTS / "stored/v3/ranked/config.yaml")["ranker.trees"]
    for settings in ({"blend.basket_count": 200}, {"data.user_features": shop.users}, {"ranker.trees": trees}):
        assert memory(settings) > memory({})
