"""What each rank reads for itself, compared before the first step. A machine's stale copy would train a wrong model."""

from pathlib import Path
from typing import Any

from dgl_dgcnhn.storage.contents import digest_of
from dgl_dgcnhn.trainer.distributed.world import World
from dgl_dgcnhn.trainer.parts import Manifest, holds_parts, read_manifest
from dgl_dgcnhn.trainer.settings import TrainerConfig, deciding

_OF_ONE_MACHINE = ("runtime.threads", "runtime.memory_limit_gib")


def _described(manifest: Manifest) -> dict[str, str]:
    # The other files' bytes depend on the library that wrote them, and the fingerprint covers what they hold.
    arrays = {name: digest for name, digest in manifest.contents.items() if name.endswith(".arrow")}
    assignment = digest_of([manifest.parts, manifest.checksums, arrays])
    return {
        "the data in PARTS": digest_of([manifest.fingerprint, manifest.event_digest])[:8],
        "the assignment of nodes to PARTS": f"{assignment[:8]} ({manifest.method} into {len(manifest.parts)})",
    }


def agree_on_parts(data: Any, world: World) -> None:
    """A collective. Raw data needs no comparison, since rank 0 alone reads it."""
    with world.together():
        manifest = read_manifest(Path(data)) if holds_parts(data) else None
    way_out = "Copy one folder of parts to every machine, or share it"
    world.agree({"PARTS": "there" if manifest else "missing"}, way_out)
    if manifest:
        world.agree(_described(manifest), way_out)


def agree_on_settings(config: TrainerConfig, world: World) -> None:
    """A collective."""
    settings = config.settings()
    shared = {key: value for key, value in (settings | deciding(settings)).items() if key not in _OF_ONE_MACHINE}
    world.agree(shared, "Give every machine the same --config file and the same --set options")
