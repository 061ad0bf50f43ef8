import resource

import psutil
import pytest
from support import flags

from dgl_dgcnhn.common import memory

V1, V2 = "sys/fs/cgroup/memory/", "sys/fs/cgroup/"
MACHINES = {
    "nested, version 2": {
        "proc/self/cgroup": "0::/job/step\n",
        V2 + "job/step/memory.max": "max\n",
        V2 + "job/memory.max": "9000\n",
        V2 + "job/memory.current": "5000\n",
        V2 + "job/memory.stat": "anon 4000\nactive_file 300\ninactive_file 700\n",
    },
    "nested, version 1": {
        "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/\n",
        V1 + "job/step/memory.limit_in_bytes": "9223372036854771712\n",
        V1 + "job/memory.limit_in_bytes": "9000\n",
        V1 + "job/memory.usage_in_bytes": "5000\n",
        V1 + "job/memory.stat": "inactive_file 0\ntotal_inactive_file 1000\n",
    },
    "a container, version 1": {
        "proc/self/cgroup": "4:memory:/docker/abc\n",
        V1 + "memory.limit_in_bytes": "6000\n",
        V1 + "memory.usage_in_bytes": "1000\n",
    },
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_tightest_cgroup_less_what_it_uses(name, tmp_path):
    for path, text in MACHINES[name].items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert memory.of_the_machine(tmp_path) == 5000


def test_a_job_past_ulimit_v_is_refused(cli, run, events, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, before[1]))
    try:
        cli(
            "train",
            events,
            "--out",
            tmp_path,
            *flags({"model.dim": 100_000, "runtime.device": "cpu"}),
            fails="is available",
        )
        cli(
            "train",
            events,
            "--out",
            tmp_path,
            *flags({"model.dim": 10**8, "runtime.memory_limit_gib": 1e9}),
            fails="ran out",
        )
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
