from support import execute, torchrun

SCRIPT = """
import atexit, contextlib, gloo_threads, sys
from dgl_dgcnhn.errors import Stopped, UserError
from dgl_dgcnhn.trainer.distributed.joining import joined
from dgl_dgcnhn.trainer.settings import RuntimeConfig

atexit.register(lambda: sys.stdout.write(f"{during > 0} {gloo_threads.count()}\\n"))  # first, so it runs last
with contextlib.suppress(UserError, Stopped), joined(RuntimeConfig(device="cpu")) as world:
    during = gloo_threads.count()
    try:
        world.agree({"the rank": world.rank}, "Give up")
    except UserError:
        if world.leads:
            raise
        raise Stopped(15)
"""


def test_no_thread_of_gloo_is_left_to_abort_a_job_that_all_ranks_refuse_or_stop(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    assert execute(torchrun(2, tmp_path / "job.py")).stdout == "True 0\n" * 2
