"""Adds an index to a model that is already stored, so that no failure here can cost a training."""

import logging
from dataclasses import replace
from pathlib import Path

from dgl_dgcnhn.common.garbage import release_free_pages
from dgl_dgcnhn.distributed.folder import seen_by_all
from dgl_dgcnhn.distributed.recovery import surviving_memory
from dgl_dgcnhn.errors import LostRank, UserError
from dgl_dgcnhn.recommend.index_building import IndexBuilder
from dgl_dgcnhn.store import files
from dgl_dgcnhn.store.index import INDEX_FILE, write_piece

log = logging.getLogger(__name__)


def _store(builder: IndexBuilder, folder: Path, model: str) -> None:
    world = builder.world
    if (piece := builder.piece) is None:
        return
    with world.together():
        digest = write_piece(folder, world.rank, piece.as_bytes())
    info = replace(piece.info, model=model, contents=dict(world.gather(digest)))
    world.from_leader(lambda: files.write_record(folder / INDEX_FILE, info))
    seen_by_all(folder / INDEX_FILE, world)


def add_index(builder: IndexBuilder, folder: Path, model: str) -> None:
    """A collective. `folder` holds the model whose id is `model`."""
    log.info("The model is stored. Building its index.")
    builder.world.doing = "building the index, after the model was stored"
    try:
        surviving_memory(builder.world, lambda: _store(builder, folder, model))
    except LostRank:
        raise
    except UserError as error:
        log.warning(f"Warning: the model has no index, so its lists are exact and slower. {error}")
    release_free_pages()
