"""The versions of the code that trains."""

import hashlib
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path


def installed_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


@cache
def trainer_versions() -> dict[str, str]:
    """Returns them by package. Ours ends in a digest of its source, since two checkouts can have the same number."""
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(path.read_bytes())
    ours = f"{installed_version('dgl-dgcnhn')}+{source.hexdigest()[:8]}"
    return {"dgl-dgcnhn": ours, "torch": installed_version("torch"), "dgl": installed_version("dgl")}
