"""A Triton program works on a tile of R rows by W columns, where W is the width D rounded up to a power of two."""

from typing import Any

import torch
import triton
import triton.language as tl

from dgl_dgcnhn.trainer.settings import RuntimeConfig

OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}
_USUAL_TILE = 512
_ROW_OF_A_WARP = 128
_MOST_REGISTERS = 255

runtime = RuntimeConfig()  # whose `gpu_*` settings hold in this process


def launch(kernel: Any, rows: int, dim: int, first: Any, *arguments: Any, **constants: Any) -> None:
    """Runs `kernel(first, *arguments, rows, ...)` with enough programs for `rows` rows."""
    width = triton.next_power_of_2(dim)
    per_program = min(max(1, runtime.gpu_tile // width), 32)
    # Given a number of registers, the compiler uses them to keep more loads in flight.
    size = max(per_program * width // _USUAL_TILE, width // _ROW_OF_A_WARP, 1)
    registers = min(runtime.gpu_registers * size, _MOST_REGISTERS)
    options = OPTIONS | {"maxnreg": registers or None}
    if rows:
        with torch.cuda.device_of(first):
            grid = (triton.cdiv(rows, per_program),)
            kernel[grid](first, *arguments, rows, D=dim, W=width, R=per_program, **constants, **options)


@triton.jit
def my_rows(count: tl.tensor, R: tl.constexpr) -> Any:
    """int64, so that row * width holds past 2^31."""
    rows = tl.program_id(0).to(tl.int64) * R + tl.arange(0, R)
    return rows, rows < count


@triton.jit
def load_rows(X: tl.tensor, rows: tl.tensor, live: tl.tensor, D: tl.constexpr, W: tl.constexpr) -> Any:
    column = tl.arange(0, W)[None, :]
    return tl.load(X + rows.to(tl.int64)[:, None] * D + column, live[:, None] & (column < D), 0.0).to(tl.float32)


@triton.jit
def store_rows(
    X: tl.tensor, rows: tl.tensor, live: tl.tensor, tile: tl.tensor, D: tl.constexpr, W: tl.constexpr
) -> None:
    column = tl.arange(0, W)[None, :]
    tl.store(X + rows.to(tl.int64)[:, None] * D + column, tile, live[:, None] & (column < D))
