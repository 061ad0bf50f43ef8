"""Settings on disk. One that holds a long text is a file beside the others, and they give its name."""

import yaml

from dgl_dgcnhn.common.settings import Settings, is_long_text, nested
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locations import Location


def store_texts(settings: Settings, folder: Location) -> Settings:
    """Writes each long text, and returns the settings with its file's name in its place."""
    names = {key: f"{key}.txt" for key, value in settings.items() if is_long_text(value)}
    for key, name in names.items():
        files.write_text(folder / name, settings[key])
    return settings | names


def with_texts(settings: Settings, folder: Location) -> Settings:
    """The inverse of `store_texts`."""
    texts = {}
    for key in (key for key, value in settings.items() if value == f"{key}.txt"):
        with files.reading(path := folder / settings[key]):
            texts[key] = path.read_text(encoding="utf-8")
    return settings | texts


def write_config(path: Location, settings: Settings) -> None:
    """Writes a file for `--config`."""
    tree = nested(store_texts(settings, path.parent))
    files.write_text(path, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))
