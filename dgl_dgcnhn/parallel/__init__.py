"""A class for each way to share a job out. Nothing outside this folder asks which one is on."""

from dgl_dgcnhn.config import Config
from dgl_dgcnhn.parallel.ddp import Replicated
from dgl_dgcnhn.parallel.mode import Mode
from dgl_dgcnhn.parallel.sharded import Sharded

MODES: dict[str, type[Mode]] = {"ddp": Replicated, "sharded": Sharded}  # by runtime.parallel


def mode_for(config: Config, ranks: int) -> type[Mode]:
    """A single rank owns all that it holds, whatever the setting."""
    return MODES[config.runtime.parallel] if ranks > 1 else Sharded
