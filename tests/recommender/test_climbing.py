import math

import pytest

from dgl_dgcnhn.recommender.climbing import Choices, Ladder, Range, climb


def test_a_climb_finds_a_known_peak_and_never_repeats_a_point():
    axes = {"a": Ladder([1, 2, 4, 8]), "b": Range(1e-3, 10.0, True), "c": Choices("xyz"), "d": Range(0, 20, False)}
    tried = []

    def score(point):
        tried.append(tuple(point.values()))
        return -abs(point["a"] - 4) - math.log(point["b"] / 0.2) ** 2 + (point["c"] == "z") - abs(point["d"] - 13)

    best = climb(axes, {"a": 1, "b": 0.002, "c": "x", "d": 0}, score, lambda trials: True)
    assert best == {"a": 4, "b": pytest.approx(0.2, rel=0.05), "c": "z", "d": 13} and len(set(tried)) == len(tried)
