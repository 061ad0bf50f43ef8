"""The sizes of the blocks in which lists are made. The estimate of a job's memory goes by them too."""

WEIGHTS_AT_A_TIME = 2**20  # of item kNN as a baseline
# `train` tries the baselines that cost little beside it. Past this many pairs, that is only the popular list.
MAX_PAIRS_FOR_BASELINES = 5_000_000
LARGEST_WHOLE_LOG = 5_000_000  # training pairs. Past that, `fit` searches on a sample
ITEMS_OF_A_CLUSTER = 256  # in an index, on average
ITEMS_TO_PLACE_A_CLUSTER = 40
RERANKED_AT_A_TIME = 512  # users


def most_links(pairs: int) -> int:
    """Returns how many neighbours all items together may have, so that their memory follows the log's."""
    return max(2**24, 4 * pairs)


def most_hubs(items: int, pairs: int) -> int:
    """Returns for how many of the largest items the regression keeps a table of what they share with each item."""
    return min(2**27, 32 * pairs) // items


def hub_table_bytes(items: int, pairs: int) -> int:
    """Returns the most that this table takes."""
    return 4 * items * min(most_hubs(items, pairs), items)
