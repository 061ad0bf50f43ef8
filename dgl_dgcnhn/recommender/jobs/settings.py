"""A job's config, from what the user stated, its parts, and a run that is resumed."""

from pathlib import Path
from typing import Any

from dgl_dgcnhn.common.settings import Settings, flatten
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.settings import Config, make_config
from dgl_dgcnhn.trainer.parts import holds_parts, read_manifest
from dgl_dgcnhn.trainer.settings import RuntimeConfig, deciding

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
    if columns != "auto" and (holds_parts(data) or ranks % columns):
        return stored | {"runtime.column_ranks": "auto"}
    return stored


def resolve_config(data: Any, stated: Settings, resumed: Settings | None = None) -> Config:
    """What the user stated, over what the parts and a resumed run fix, over the defaults."""
    manifest = read_manifest(Path(data)) if holds_parts(data) else None
    of_parts = {}
    if manifest:
        of_parts = flatten({"data": DataConfig().model_dump(mode="json") | manifest.data})
        of_parts["blend.repeats"] = manifest.repeats
    of_run = make_config(resumed).settings() if resumed else {}
    config = make_config(of_run | of_parts | stated)
    if difference := _first_difference(config, of_parts):
        key, before, now = difference
        raise UserError(
            f"{data} was partitioned with {key}={before}, not {now}. Drop the setting, or partition again with it."
        )
    if manifest and not manifest.has_counts and (config.train.strength or config.blend.shared.strength):
        raise UserError(f"{data} holds no counts of events, which a strength needs. Partition again.")
    if difference := _first_difference(config, {k: v for k, v in of_run.items() if not k.startswith(_FREE_ON_RESUME)}):
        key, before, now = difference
        raise UserError(f"The run to resume has {key}={before}, not {now}. Keep that value, or choose another --out.")
    return config
