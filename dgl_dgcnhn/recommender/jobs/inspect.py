"""One `inspect` command."""

from typing import Any

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import advise, read_dataset
from dgl_dgcnhn.data.fit_split import read_for_fit
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.summary import Summary
from dgl_dgcnhn.errors import BadTimes
from dgl_dgcnhn.recommender.jobs.stated import config_of
from dgl_dgcnhn.trainer.parts import parts_in, read_manifest


def inspect(data: Any, stated: Settings) -> dict[str, Any]:
    """Returns the summary that `train` would print, how the data was read, and under "fit" the split of `fit`."""
    config = config_of(stated).data
    if parts := parts_in(data):
        return dict(read_manifest(parts).summary)
    summary: Summary | None
    try:
        found = read_for_fit(data, config, stated)
    except BadTimes as error:  # which `train` may not need
        summary = read_dataset(data, config, reading := Reading()).summary()
        of_fit: dict[str, Any] = {"split": None, "why": f"It would be refused. {error}", "splits": {}}
    else:
        reading = found.reading
        of_fit = {"split": found.split, "why": found.why, "splits": found.dataset.summary()["splits"]}
        if found.dataset.target:
            of_fit["target_event"] = found.dataset.target
        is_as_for_train = (found.split, found.dataset.target) == (config.split, config.target_event)
        summary = found.dataset.summary() if is_as_for_train else None
        del found
    summary = summary or read_dataset(data, config, Reading()).summary()
    reading.warn()
    advise(summary)
    return {**summary, "fit": of_fit, "reading": reading.decisions()}
