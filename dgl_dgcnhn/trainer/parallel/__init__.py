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


def layout_on(folder: object, parts: int, runtime: RuntimeConfig, ranks: int) -> Layout:
    """The one that given parts leave open."""
    columns = max(ranks // parts, 1) if runtime.column_ranks == "auto" else runtime.column_ranks
    if parts * columns != ranks:
        stated = "" if runtime.column_ranks == "auto" else f" and runtime.column_ranks is {columns}"
        running = "1 rank is" if ranks == 1 else f"{ranks} ranks are"
        other = "drop that setting" if ranks % parts == 0 else f"partition again with --parts {ranks}"
        raise UserError(
            f"{folder} holds {parts} part{'s' if parts > 1 else ''}{stated}, but {running} running. "
            f"Use torchrun --nproc-per-node {parts * columns}, or {other}."
        )
    mode = "ddp" if runtime.parallel == "auto" else runtime.parallel
    return Layout(parts, columns, mode if parts > 1 else None)
