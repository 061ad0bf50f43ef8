"""Where a job's settings come from: the user, a ready config, parts, and a run that is resumed."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from dgl_dgcnhn.common.settings import Settings, flatten, is_long_text
from dgl_dgcnhn.data.settings import IN_MEMORY, TABLES, DataConfig
from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.recommender.settings import Config, make_config
from dgl_dgcnhn.storage import upgrade
from dgl_dgcnhn.storage.files import local_path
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


def ready_configs() -> dict[str, Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[2]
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


def _with_trees(settings: Settings, folder: Path) -> Settings:
    """Returns the settings with the ranker's trees in place of their file's name, which is relative to `folder`."""
    name = settings.get("ranker.trees")
    if not isinstance(name, str | Path) or is_long_text(name):
        return settings
    try:
        return settings | {"ranker.trees": (folder / local_path(name)).read_text("utf-8", "replace")}
    except OSError as error:
        raise UserError(
            f"Can't read ranker.trees from {str(folder / name)[:200]}: {first_line(error)}. "
            "Copy that file from the run along with its config.yaml, or drop the setting."
        ) from None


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
    settings = _with_trees(flatten(tree), _config_file(file).parent) if file is not None else {}
    settings = upgrade.without_retired(settings | _with_trees(flatten(overrides or {}), Path()))
    for key in settings:
        Config.check_key(key)
        if key in TABLES and isinstance(settings[key], str | Path) and settings[key] != IN_MEMORY:
            settings[key] = str(local_path(settings[key]).absolute())  # so the stored settings work from any folder
    return settings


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
    config = config.resolved()
    if difference := _first_difference(config, {k: v for k, v in of_run.items() if not k.startswith(_FREE_ON_RESUME)}):
        key, before, now = difference
        raise UserError(f"The run to resume has {key}={before}, not {now}. Keep that value, or choose another --out.")
    return config
