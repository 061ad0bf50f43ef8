"""Reads a column that lists a user's earlier items, as exports for next-item models have it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data import values
from dgl_dgcnhn.data.ids import as_integers
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.values import matching

_TEXT = pa.large_string()


def with_histories(table: pa.Table, reading: Reading) -> pa.Table:
    """Returns the table after a training row for each listed item, at the time of the row that lists it.

    Only a user's shortest list in its first split counts. The others repeat it, and add the items of the rows between.
    """
    cells = table["history"]
    table = table.drop_columns("history")
    if not pa.types.is_nested(cells.type):
        text = cells.cast(_TEXT).fill_null("")
        cells = pc.split_pattern_regex(text, r"""[\][()'",;|]+""" if len(matching(text, "[,;|']")) else r"[\][()\s]+")
    listed = values.as_ids(pc.list_flatten(cells).cast(_TEXT), "item", "the lists of earlier items")
    is_item = pc.is_in(listed, table["item"].unique().cast(_TEXT)).to_numpy()
    if not is_item.any():  # it lists something else
        reading.pass_over("history")
        return table
    is_listed = ~values.is_blank(listed).to_numpy() & (is_item | ~pc.equal(listed, "0").to_numpy())  # 0 pads a list
    rows = pc.list_parent_indices(cells).to_numpy()
    users = table["user"].dictionary_encode().combine_chunks().indices.to_numpy()
    by_length = np.lexsort((np.bincount(rows[is_listed], minlength=len(table)), table["split"].to_numpy(), users))
    is_listed &= np.isin(rows, by_length[np.unique(users[by_length], return_index=True)[1]])
    rows = rows[is_listed]

    items = listed.filter(is_listed).combine_chunks()
    items = items if values.is_text(table["item"].type) else as_integers(items, pa.int64())
    table = table.set_column(table.column_names.index("item"), "item", table["item"].cast(items.type))
    earlier = {name: table[name].take(rows) for name in table.column_names if name.startswith(("user", "time"))}
    earlier |= {"item": items, "split": np.zeros(len(rows), np.int8), "step": np.arange(-len(rows), 0.0)}
    earlier |= {"weight": np.ones(len(rows))} if "weight" in table.column_names else {}
    return pa.concat_tables([pa.table(earlier), table], promote_options="default")
