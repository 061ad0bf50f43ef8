from support import execute, torchrun

SCRIPT = """
import time, torch
from dgl_dgcnhn.trainer.distributed import joining
from dgl_dgcnhn.trainer.distributed.leader import Leader, each_by_itself
from dgl_dgcnhn.trainer.settings import RuntimeConfig

def work():
    alone = torch.get_num_threads()
    with leader.ordering(("train",)):
        return alone, torch.get_num_threads()

joining.usable_cores = lambda: 6
with joining.joined(RuntimeConfig(device="cpu", timeout_minutes=0.1)) as world:
    leader = Leader(world)
    threads = leader.lead(work), torch.get_num_threads()
    with each_by_itself(world):
        time.sleep(7 * world.rank)
    if world.leads:
        print(threads, world.gather(world.rank))
    else:
        world.gather(world.rank)
"""


def test_rank_zero_has_all_cores_while_it_works_alone_and_waits_past_the_timeout_for_a_rank_that_works(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    assert execute(torchrun(2, tmp_path / "job.py"), env={"OMP_NUM_THREADS": "1"}).stdout == "((6, 3), 3) [0, 1]\n"
