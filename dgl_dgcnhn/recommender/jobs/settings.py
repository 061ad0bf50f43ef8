"""A job's config, from what the user stated, its parts, and a run that is resumed."""

import logging
from typing import Any

from dgl_dgcnhn.common.settings import Settings, flatten
from dgl_dgcnhn.data.settings import IN_MEMORY, TABLES, DataConfig
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.settings import Config, make_config
from dgl_dgcnhn.storage.locations import Location, location
from dgl_dgcnhn.trainer.parts import parts_in, read_manifest
from dgl_dgcnhn.trainer.settings import RuntimeConfig, deciding

log = logging.getLogger(__name__)

_FREE_ON_RESUME = (
    "eval.k",
    "eval.index_items",
    "eval.by_index",
    "train.epochs",
    "train.patience",
    "train.eval_every",
    "train.checkpoint_",
)


def _first_difference(config: Config, stored: Settings) -> tuple[str, Any, Any] | None:
    now = deciding(config.settings())
    before = deciding(make_config(stored).settings())
    return next(((key, before[key], now[key]) for key in deciding(stored) if now[key] != before[key]), None)


def runtime_of(stated: Settings, stored: Settings | None = None) -> RuntimeConfig:
    """What a rank needs to join the others, before they can agree on anything else."""
    return make_config({k: v for k, v in ((stored or {}) | stated).items() if k.startswith("runtime.")}).runtime


def on_these_ranks(stored: Settings, data: Any, ranks: int) -> Settings:
    """A resumed job keeps its count of column ranks only where that can still hold."""
    columns = make_config(stored).runtime.column_ranks
    if columns != "auto" and (parts_in(data) or ranks % columns):
        return stored | {"runtime.column_ranks": "auto"}
    return stored


def with_tables_found(stored: Settings, run: Location) -> Settings:
    """Returns a run's settings. A table that is gone is looked for in the run and beside it, as after a move."""
    found = {}
    for key in TABLES:
        if stored.get(key) not in (None, IN_MEMORY) and not (before := location(stored[key])).exists():
            tails = ["/".join(before.parts[-length:]) for length in (2, 1)]
            places = (folder / tail for folder in (run.absolute(), run.absolute().parent) for tail in tails)
            if now := next((place for place in places if place.exists()), None):
                log.info(f"{before} is gone, so {key} is read from {now}.")
                found[key] = str(now)
    return stored | found


def resolve_config(data: Any, stated: Settings, resumed: Settings | None = None) -> Config:
    """What the user stated, over what the parts and a resumed run fix, over the defaults."""
    manifest = read_manifest(parts) if (parts := parts_in(data)) else None
    of_parts = {}
    if manifest:
        of_parts = flatten({"data": DataConfig().model_dump(mode="json") | manifest.data})
        of_parts["blend.repeats"] = manifest.repeats
    of_run = make_config(resumed).settings() if resumed else {}
    config = make_config(of_run | of_parts | stated)
    if difference := _first_difference(config, of_parts):
        key, before, now = difference
        raise UserError(
            f"{parts} was partitioned with {key}={before}, not {now}. Drop the setting, or partition again with it."
        )
    if manifest and not manifest.has_counts and (config.train.strength or config.blend.shared.strength):
        raise UserError(f"{parts} holds no counts of events, which a strength needs. Partition again.")
    if difference := _first_difference(config, {k: v for k, v in of_run.items() if not k.startswith(_FREE_ON_RESUME)}):
        key, before, now = difference
        raise UserError(f"The run to resume has {key}={before}, not {now}. Keep that value, or choose another --out.")
    return config
