"""The sizes of the blocks in which lists are made. The estimate of a job's memory goes by them too."""

WEIGHTS_AT_A_TIME = 2**20  # of item kNN as a baseline
# `train` tries the baselines that cost little beside it. Past this many pairs, that is only the popular list.
MAX_PAIRS_FOR_BASELINES = 5_000_000
ITEMS_OF_A_CLUSTER = 256  # in an index, on average
ITEMS_TO_PLACE_A_CLUSTER = 40
RERANKED_AT_A_TIME = 512  # users
