"""One `inspect` command."""

from pathlib import Path
from typing import Any

from dgl_dgcnhn.config import Settings, make_config
from dgl_dgcnhn.data.dataset import advise, read_dataset
from dgl_dgcnhn.data.files.reading import Reading
from dgl_dgcnhn.data.fit_split import read_for_fit
from dgl_dgcnhn.store.parts import holds_parts, read_manifest


def inspect(data: Any, stated: Settings) -> dict[str, Any]:
    """Returns the summary that `train` would print, how the data was read, and under "fit" the split of `fit`."""
    config = make_config(stated).data
    if holds_parts(data):
        return dict(read_manifest(Path(data)).summary)
    dataset, reading, split, why = read_for_fit(data, config, "data.split" in stated)
    summary = dataset.summary()
    of_fit = {"split": split, "why": why, "splits": summary["splits"]}
    if split != config.split:
        del dataset
        summary = read_dataset(data, config, Reading()).summary()
    reading.warn()
    advise(summary)
    return {**summary, "fit": of_fit, "reading": reading.decisions()}
