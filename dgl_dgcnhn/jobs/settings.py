"""Where a job's settings come from: the user, a ready config, parts, and a run that is resumed."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from dgl_dgcnhn.config import (
    IN_MEMORY,
    TABLES,
    Config,
    DataConfig,
    RuntimeConfig,
    Settings,
    as_stored,
    check_key,
    current,
    flatten,
    in_short,
    make_config,
)
from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.store.files import local_path
from dgl_dgcnhn.store.parts import holds_parts, read_manifest

_FREE_ON_RESUME = (
    "eval.k",
    "eval.index_items",
    "eval.by_index",
    "train.epochs",
    "train.patience",
    "train.eval_every",
    "train.checkpoint_",
)


def ready_configs() -> dict[str, Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _config_file(name: str | Path) -> Path:
    """The user's own file comes first. A data folder of the same name, such as gowalla/, is no rival."""
    path = local_path(name)
    ready = ready_configs()
    if not path.exists() or path.is_dir():
        if str(path).removesuffix(".yaml") not in ready:
            raise UserError(f"There is no config {name}. Give a YAML file, or one of {', '.join(ready)}.")
        return ready[str(path).removesuffix(".yaml")]
    return path


def parse_assignments(assignments: Iterable[str]) -> Settings:
    """Values stay text until validation, so that a column named `no` or `007` is not taken for something else."""
    settings: Settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"{assignment!r} has no value. Write KEY=VALUE, such as train.lr=0.01.")
        settings[key.strip()] = None if value == "null" else value
    return settings


def gather_settings(file: str | Path | None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Only what the user stated: a YAML file's values, then `overrides`, nested or dotted."""
    tree: Any = {}
    if file is not None:
        try:
            tree = yaml.safe_load(_config_file(file).read_bytes()) or {}
        except OSError as error:
            raise UserError(f"Can't open the config {file}: {first_line(error)}. Check the path.") from None
        except yaml.YAMLError as error:
            raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())[:200]}. Correct it.") from None
        if not isinstance(tree, dict):
            raise UserError(f"{file} holds no settings. Write sections such as `train: {{lr: 0.01}}`.")
    settings = current(flatten(tree) | flatten(overrides or {}))
    for key in settings:
        check_key(key)
        if key in TABLES and isinstance(settings[key], str | Path) and settings[key] != IN_MEMORY:
            settings[key] = str(local_path(settings[key]).absolute())  # so the stored settings work from any folder
    return settings


def without_runtime(settings: Settings) -> Settings:
    """Those that decide the result."""
    return {key: value for key, value in settings.items() if not key.startswith("runtime.")}


def deciding(settings: Settings) -> Settings:
    """Returns those that a continued job must repeat. A table may move, since the fingerprint covers it."""
    moved = {key: "a table" for key in TABLES if settings.get(key)}
    return {key: in_short(value) for key, value in without_runtime(settings).items()} | moved


def _first_difference(config: Config, stored: Settings) -> tuple[str, Any, Any] | None:
    now = deciding(config.settings())
    before = deciding(make_config(stored).settings())
    return next(((key, before[key], now[key]) for key in deciding(current(stored)) if now[key] != before[key]), None)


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
        of_parts = flatten({"data": DataConfig().model_dump(mode="json")}) | as_stored(flatten({"data": manifest.data}))
        of_parts["blend.repeats"] = bool(manifest.repeats)
    # A run from before the sample compares its scores over all users.
    of_run = make_config({"eval.validation_users": 0} | as_stored(resumed)).settings() if resumed else {}
    config = make_config(of_run | of_parts | stated)
    if difference := _first_difference(config, of_parts):
        key, before, now = difference
        raise UserError(
            f"{data} was partitioned with {key}={before}, not {now}. Drop the setting, or partition again with it."
        )
    if manifest and manifest.repeats is None and (config.train.strength or config.blend.strength):
        raise UserError(f"{data} is from a release that stored no counts, which a strength needs. Partition again.")
    config = config.resolved()
    if difference := _first_difference(config, {k: v for k, v in of_run.items() if not k.startswith(_FREE_ON_RESUME)}):
        key, before, now = difference
        raise UserError(f"The run to resume has {key}={before}, not {now}. Keep that value, or choose another --out.")
    return config
