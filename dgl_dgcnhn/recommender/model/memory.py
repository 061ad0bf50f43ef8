"""The memory of a job that trains a graph and then fits, tests and stores a model of it."""

from typing import cast

import torch

from dgl_dgcnhn.recommender.limits import (
    ITEMS_OF_A_CLUSTER,
    ITEMS_TO_PLACE_A_CLUSTER,
    MAX_PAIRS_FOR_BASELINES,
    RERANKED_AT_A_TIME,
    WEIGHTS_AT_A_TIME,
)
from dgl_dgcnhn.recommender.settings import Config
from dgl_dgcnhn.recommender.terms.term import TermMemory
from dgl_dgcnhn.trainer.layout import Workload
from dgl_dgcnhn.trainer.training.memory import LISTED_ITEM, ranking, resident, values_of_a_pair
from dgl_dgcnhn.trainer.validation.topk import SCORES_AT_A_TIME

_CANDIDATE = 30  # bytes, with those of merging the ranker's order into a list
_COLUMN_OF_A_USER = 22  # bytes, while a term makes its query


def _ranking(load: Workload, device: torch.device, terms: TermMemory, users: float, k: int) -> float:
    per_score = 8.0
    if load.config.data.item_features:  # then all terms go through a matrix, and links as sparse entries first
        mean_degree = load.training_pairs / load.summary["users"]
        per_score += 8 + 20 * min(1, mean_degree * terms.links / load.summary["items"])
    return ranking(load, device, users, k, per_score) + load.ranked(users) * _COLUMN_OF_A_USER * terms.columns


def _index(load: Workload, config: Config, terms: TermMemory) -> tuple[float, float]:
    """Returns the bytes of building this rank's piece of the index, and of ranking through all of it."""
    items = load.summary["items"]
    if not 0 < config.eval.index_items <= items:
        return 0, 0
    width = config.model.dim + terms.columns + 8
    codes = 2 * items * (width + 8)  # a byte for each number and an id, in lists that grow by doubling
    sample = 8 * width * items * ITEMS_TO_PLACE_A_CLUSTER / ITEMS_OF_A_CLUSTER
    building = max(sample, 2 * codes) / load.layout.ranks + 16 * width * items / ITEMS_OF_A_CLUSTER
    return building, (2 * codes + 4 * config.model.dim * items if config.eval.by_index else 0)


def _reranking(load: Workload, config: Config, users: float) -> float:
    """Returns the bytes that the ranker adds to ranking that many of all users."""
    ranker = config.ranker
    of_a_candidate = 16 * config.model.dim + 24 * len(ranker.inputs)
    block = min(load.ranked(users), RERANKED_AT_A_TIME) * of_a_candidate
    return ranker.candidates * (_CANDIDATE * load.ranked(users) + block) if ranker.inputs else 0


def _baselines(load: Workload, config: Config) -> float:
    """Returns the bytes on rank 0, which gathers all pairs, and ranks all users by item kNN a block at a time."""
    summary = load.summary
    splits = summary["splits"]
    if not splits["test"] or splits["train"] > MAX_PAIRS_FOR_BASELINES:
        return 0
    pairs = (25 + 38 * values_of_a_pair(load)) * (splits["train"] + splits["valid"])
    listed = min(summary["users"], splits["test"]) * min(max(config.eval.all_k), summary["items"])
    of_order = [term.turned_on() for term in config.blend.terms if term.needs == "order" and not term.trains]
    counting = sum(term.memory(load, True).fitting for term in of_order if config.data.uses_times)
    return pairs + LISTED_ITEM * listed + max(32 * min(WEIGHTS_AT_A_TIME, summary["items"] ** 2), counting)


def stages(load: Workload, device: torch.device) -> dict[str, float]:
    """Returns the bytes at the peak of each stage of a job."""
    config = cast(Config, load.config)
    splits = load.summary["splits"]
    on_cpu = device.type == "cpu"
    row = 4 * load.width
    held = resident(load, device)
    of_terms = [term.memory(load, on_cpu) for term in config.blend.widest().terms]
    terms = TermMemory(*map(sum, zip(*of_terms, strict=True)))
    fitting = max(row * load.owned, terms.kept + max(each.fitting for each in of_terms))
    indexing, whole_index = _index(load, config, terms) if on_cpu else (0, 0)
    ranked_pairs = load.ranked(splits["train"])
    trains = any(term.trains and term.is_on for term in config.blend.widest().terms)
    found = {"steps": held.training + held.step + terms.kept * (splits["valid"] > 0 or trains)}
    if trains:
        found["the encoder"] = held.training + fitting
    if splits["valid"]:
        lists = _ranking(load, device, terms, load.validation_users, config.eval.monitor_k) + whole_index
        found["validation"] = held.validation + max(fitting, terms.kept + 16 * ranked_pairs + lists)
    tested = min(load.summary["users"], splits["test"])
    histories = (16 + 12 * values_of_a_pair(load) * on_cpu) * ranked_pairs  # at the peak of adding the validation pairs
    test = _ranking(load, device, terms, tested, max(config.eval.all_k)) + _reranking(load, config, tested)
    found["test and storing"] = held.finishing + max(fitting, terms.kept + histories + test + whole_index)
    if on_cpu:
        found["baselines"] = held.finishing + terms.kept + 2 * row * load.owned + _baselines(load, config)
    if indexing:  # by then, the network is gone
        scores = 8 * SCORES_AT_A_TIME["cpu"]
        found["the index"] = held.always + terms.kept + row * load.sizes["items"] + indexing + scores
    return found


def estimate_with_model(load: Workload, device: torch.device) -> int:
    return int(max(stages(load, device).values()))
