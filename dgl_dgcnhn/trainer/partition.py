"""One `partition` command."""

import logging
from typing import Any

from dgl_dgcnhn.data.dataset import describe, read_dataset
from dgl_dgcnhn.data.files.folders import name_of
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.storage.locations import Location
from dgl_dgcnhn.storage.locks import new_folder
from dgl_dgcnhn.trainer.graph import assignment
from dgl_dgcnhn.trainer.graph.partition import Partitioner, write_parts
from dgl_dgcnhn.trainer.parts import Manifest

log = logging.getLogger(__name__)


def partition(data: Any, parts: int, out: Location, config: DataConfig, method: str = "auto") -> Manifest:
    assignment.check_request(parts, method)
    with new_folder(out) as staging:
        log.info("Reading %s.", name_of(data) or "a table")
        dataset = read_dataset(data, config)
        describe(dataset.summary())
        return write_parts(Partitioner(dataset, parts, method), config, staging)
