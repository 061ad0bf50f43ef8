"""Fits the index to a catalogue of a few thousand items, and fails a rank that gathers half of their vectors."""

import os


def install(assign=setattr):
    from dgl_dgcnhn.recommender import indexing
    from dgl_dgcnhn.trainer.training import trained
    from dgl_dgcnhn.trainer.validation import topk

    assign(indexing, "ITEMS_OF_A_CLUSTER", 16)
    assign(indexing, "MEASURED_USERS", 64)
    assign(indexing, "_MOST_PROBED", 0.5)
    if "RANK" in os.environ:
        topk.ITEM_BLOCK = indexing._ITEMS_AT_A_TIME = 300
        gather = trained.rows_from_owners

        def few_rows(nodes, owned, world, ids):
            assert len(ids) < nodes.total / 2
            return gather(nodes, owned, world, ids)

        trained.rows_from_owners = few_rows
