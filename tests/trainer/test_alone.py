"""The trainer works without the recommender, and `train` without the recommender's libraries."""

import sys

import numpy as np
import pytest
from support import COLD, QUICK, execute

from dgl_dgcnhn.recommender.records.published import FinishedRun
from dgl_dgcnhn.trainer.embeddings import StoredEmbeddings

ABSENT = ["faiss", "lightgbm", "icu4py", "babel", "sklearn", "matplotlib", "jinja2"]


def test_it_ends_in_the_same_embeddings_and_needs_none_of_those_libraries(events, run, tmp_path):
    script = f"""
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys({ABSENT}))  # so that importing one fails
from dgl_dgcnhn.trainer.job import train

train({str(events)!r}, Path("alone"), {QUICK})
assert not [name for name in sys.modules if name.startswith("dgl_dgcnhn.recommender")]

from dgl_dgcnhn.cli import main

sys.exit(main(["train", {str(events)!r}, "--out", "whole"]))
"""
    assert "recall" in execute([sys.executable, "-c", script], env=COLD, cwd=tmp_path).stdout.lower()
    alone = StoredEmbeddings.load(tmp_path / "alone/model")
    users = np.arange(100)
    assert alone.user_vectors(users) == pytest.approx(FinishedRun(run).model.embeddings.user_vectors(users))
