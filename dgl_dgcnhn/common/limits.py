"""The sizes of the blocks in which lists are made. The estimate of a job's memory goes by them too."""

SCORES_AT_A_TIME = {"cpu": 2**22, "cuda": 2**27}
WEIGHTS_AT_A_TIME = 2**20  # of item kNN as a baseline
# `train` tries the baselines that cost little beside it. Past this many pairs, that is only the popular list.
MAX_PAIRS_FOR_BASELINES = 5_000_000
