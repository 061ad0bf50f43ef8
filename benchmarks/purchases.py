"""Fits Tmall's views, carts and purchases with no settings, and looks for each user's later purchase."""

import argparse
import logging
import time
from pathlib import Path

import pandas as pd
import torch

import dgl_dgcnhn
from benchmarks.measure import hardware, table
from benchmarks.next_item import accuracy, without_the_ranker

_K = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tmall", type=Path, help="the folder of events.parquet and later.parquet")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=8)
    options = parser.parse_args()
    logging.basicConfig(format="%(relativeCreated)d %(message)s")
    logging.getLogger("dgl_dgcnhn").setLevel(logging.INFO)
    later = pd.read_parquet(options.tmall / "later.parquet")
    start = time.perf_counter()
    model = dgl_dgcnhn.fit(options.tmall / "events.parquet", options.out, minutes=options.minutes)
    minutes = (time.perf_counter() - start) / 60
    judged = dgl_dgcnhn.evaluate(options.out, later, settings={"eval.k": [_K], "eval.monitor": f"recall@{_K}"})
    reported = {row["name"]: row for row in judged["baselines"]} | {"fit, --new-only": judged["runs"][0]["new_only"]}
    found = {name: [row[f"recall@{_K}"], row[f"ndcg@{_K}"]] for name, row in reported.items()}
    for name, each in (("the sum alone", without_the_ranker(options.out)), ("fit", model)):
        found[name] = accuracy(each.recommend(later["user"], _K).to_pandas(), later)
    rows = [[name, "{:.4f} / {:.4f}".format(*pair)] for name, pair in found.items()]
    print(
        f"{hardware(torch.device('cpu'))}; {minutes:.1f} minutes",
        table(["", f"hit rate / NDCG@{_K}"], rows),
        sep="\n\n",
    )
    print(judged["runs"][0]["verdict"])


if __name__ == "__main__":
    main()
