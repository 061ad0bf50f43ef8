"""A grid of ranks, and a class for each way to hold rows across it. Nothing outside asks which one is on."""

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.trainer.graph.assignment import MAX_PARTS
from dgl_dgcnhn.trainer.layout import Layout, Workload
from dgl_dgcnhn.trainer.parallel.ddp import Replicated
from dgl_dgcnhn.trainer.parallel.grid import Grid
from dgl_dgcnhn.trainer.parallel.mode import Mode
from dgl_dgcnhn.trainer.parallel.sharded import Sharded
from dgl_dgcnhn.trainer.settings import RuntimeConfig

MODES: dict[str, type[Mode]] = {"ddp": Replicated, "sharded": Sharded}  # by runtime.parallel


def mode_for(layout: Layout) -> type[Mode]:
    """A single part owns all the rows that it holds, whatever the setting."""
    return MODES[layout.mode] if layout.mode else Sharded


def traffic(load: Workload) -> float:
    """Bytes that a rank sends in a step."""
    return mode_for(load.layout).traffic(load) + Grid.traffic(load)


def all_layouts(ranks: int) -> list[Layout]:
    counts = [parts for parts in range(1, min(ranks, MAX_PARTS) + 1) if ranks % parts == 0]
    return [Layout(parts, ranks // parts, mode) for parts in counts for mode in (list(MODES) if parts > 1 else [None])]


def layouts_for(runtime: RuntimeConfig, ranks: int) -> list[Layout]:
    """Those that the settings leave open, on raw data."""
    mode = runtime.parallel
    columns = runtime.column_ranks
    columns = 1 if columns == "auto" and mode != "auto" else columns
    found = [
        layout
        for layout in all_layouts(ranks)
        if columns in ("auto", layout.columns) and (not layout.mode or mode in ("auto", layout.mode))
    ]
    if not found:
        raise UserError(
            f"runtime.column_ranks={columns} doesn't fit {ranks} rank{'s' if ranks > 1 else ''}. "
            f"Start a multiple of {columns} with torchrun, or use runtime.column_ranks=auto."
        )
    return found


def layout_on(parts: int, runtime: RuntimeConfig, ranks: int) -> Layout:
    """Returns the one for that many stored parts. Where they don't fit the ranks, they are cut anew."""
    columns = runtime.column_ranks
    if columns == "auto":
        columns = 1 if ranks % parts else ranks // parts
    mode = "ddp" if runtime.parallel == "auto" else runtime.parallel
    return layouts_for(runtime.model_copy(update={"parallel": mode, "column_ranks": columns}), ranks)[0]
