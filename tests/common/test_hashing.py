import numpy as np
from scipy.stats import chisquare

from dgl_dgcnhn.common.hashing import keyed_uniform, mix


def test_the_hash_is_splitmix64():
    published_for_seed_zero = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert mix(np.uint64(0), np.arange(3, dtype=np.uint64)).tolist() == published_for_seed_zero


def test_initial_rows_are_uniform_and_keyed_by_id():
    rows = keyed_uniform(1, np.arange(3000), range(50), 0.5)
    assert chisquare(np.histogram(rows, 20, (-0.5, 0.5))[0]).pvalue > 0.001 and np.abs(rows).max() <= 0.5
    assert np.array_equal(keyed_uniform(1, np.array([2999, 4]), range(50), 0.5), rows[[2999, 4]])
