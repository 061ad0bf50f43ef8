import torch

from dgl_dgcnhn.trainer.distributed.leader import Leader
from dgl_dgcnhn.trainer.distributed.world import World


def test_rank_zero_has_all_cores_for_its_own_work_and_its_share_for_an_order():
    leader = Leader(World(torch.device("cpu"), threads_alone=3))

    def work():
        alone = torch.get_num_threads()
        with leader.ordering(("train",)):
            ordered = torch.get_num_threads()
        return alone, ordered, torch.get_num_threads()

    assert leader.lead(work) == (3, 1, 3) and torch.get_num_threads() == 1
