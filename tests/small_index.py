"""Fits the index to a catalogue of a few thousand items, and fails a rank that gathers half of their vectors."""

import os


def install(assign=setattr):
    from dgl_dgcnhn.recommend import index_building, share, topk

    assign(index_building, "ITEMS_OF_A_CLUSTER", 16)
    assign(share, "MEASURED_USERS", 64)
    assign(index_building, "_MOST_PROBED", 0.5)
    if "RANK" in os.environ:
        topk.ITEM_BLOCK = index_building._ITEMS_AT_A_TIME = 300
        gather = share.rows_from_owners

        def few_rows(nodes, owned, world, ids):
            assert len(ids) < nodes.total / 2
            return gather(nodes, owned, world, ids)

        share.rows_from_owners = few_rows
