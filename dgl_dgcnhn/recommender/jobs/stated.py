"""The settings that a user states: in a file, by the name of a ready config, or one by one."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from dgl_dgcnhn.common.settings import Settings, flatten, is_long_text
from dgl_dgcnhn.data.settings import IN_MEMORY, TABLES
from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.storage import upgrade
from dgl_dgcnhn.storage.locations import Location, location
from dgl_dgcnhn.trainer.settings import TrainerConfig


def shipped_folder(name: str) -> Path:
    """A wheel has it inside the package, and a checkout beside it."""
    package = Path(__file__).parents[2]
    return package / name if (package / name).is_dir() else package.parent / name


def ready_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder("configs").glob("*.yaml"))}


def _config_file(name: str | Location) -> Location:
    """The user's own file comes first. A data folder of the same name, such as gowalla/, is no rival."""
    path = location(name)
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


def _with_trees(settings: Settings, folder: Location) -> Settings:
    """Returns the settings with the ranker's trees in place of their file's name, which is relative to `folder`."""
    name = settings.get("ranker.trees")
    if not isinstance(name, str | Path) or is_long_text(name):
        return settings
    file = location(name)
    file = folder / file if isinstance(file, Path) and not file.is_absolute() else file
    try:
        return settings | {"ranker.trees": file.read_text("utf-8", "replace")}
    except OSError as error:
        raise UserError(
            f"Can't read ranker.trees from {str(file)[:200]}: {first_line(error)}. "
            "Copy that file from the run along with its config.yaml, or drop the setting."
        ) from None


def _config_class(settings: Settings) -> type[TrainerConfig]:
    """Returns the least that knows those settings. The blend's are defined by its terms, which load torch."""
    if settings.keys() <= set(TrainerConfig.known_keys()):
        return TrainerConfig
    from dgl_dgcnhn.recommender.settings import Config

    return Config


def config_of(settings: Settings) -> TrainerConfig:
    return _config_class(settings).of(settings)


def gather_settings(file: str | Location | None, overrides: Mapping[str, Any] | None = None) -> Settings:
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
        _config_class(settings).check_key(key)
        if key in TABLES and isinstance(settings[key], str | Path) and settings[key] != IN_MEMORY:
            settings[key] = str(location(settings[key]).absolute())  # so the stored settings work from any folder
    return settings
