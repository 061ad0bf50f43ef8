"""Writes a data set's training pairs as a train and a validation file, holding out a run of each user's items.

The benchmarks number their items in the order in which they first appear, so items with close ids were often visited
together. A random share leaves the rest of each such visit in train, which flatters whatever remembers it.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.sparse import csr_array

from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.recommender.jobs.split import split_tables

SHARE = 0.2  # as in the test splits


def in_runs(pairs: csr_array) -> np.ndarray:
    """Whether each pair is held out. A run starts anywhere and wraps around, so all of a user's items are as likely."""
    sizes = np.diff(pairs.indptr)
    starts = pairs.indptr[:-1] + np.random.default_rng(0).integers(np.maximum(sizes, 1))
    lengths = np.minimum(np.ceil(SHARE * sizes), sizes - 1)
    return (np.arange(pairs.nnz) - starts.repeat(sizes)) % sizes.repeat(sizes) < lengths.repeat(sizes)


def write(data: Path, out: Path) -> None:
    dataset = read_dataset(data, DataConfig(validation=0))
    pairs, held = pa.concat_tables(split_tables(dataset, "train")), in_runs(dataset.train)
    out.mkdir(parents=True)
    pq.write_table(pairs.filter(~held), out / "train.parquet")
    pq.write_table(pairs.filter(held), out / "valid.parquet")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.paper.validation", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists; choose another --out")
    write(options.data, options.out)
