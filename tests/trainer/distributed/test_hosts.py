"""What a job says of its hosts, and the checks of its launch. tests/cluster has the same on real hosts."""

import pytest

from dgl_dgcnhn import UserError
from dgl_dgcnhn.storage.locks import Job
from dgl_dgcnhn.trainer.distributed.hosts import check_agreement, interface_of, located, route_to

HOSTS = ["a", "a", "b", "b"]


def test_a_difference_names_its_hosts_and_a_rank_only_where_its_host_is_divided():
    facts = [{"x": 1, "y": 1, "z": 0}, {"x": 1, "y": 2, "z": 0}, {"x": 2, "y": 2, "z": 0}, {"x": 2, "y": 2, "z": 0}]
    with pytest.raises(UserError) as error:
        check_agreement(facts, HOSTS, "Mend it")
    assert str(error.value) == (
        "The ranks disagree: x is 1 on a but 2 on b; y is 1 on a (rank 0) but 2 on a (rank 1), b. Mend it."
    )


def test_a_difference_among_many_hosts_stays_short():
    with pytest.raises(UserError, match=r"x is 0 on h0 but 1 on h1, h2, h3, h4, and 995 more\. "):
        check_agreement([{"x": min(rank, 1)} for rank in range(1000)], [f"h{rank}" for rank in range(1000)], "")


@pytest.mark.parametrize(
    ("messages", "hosts", "expected"),
    [
        ([None, None, "Gone.", "Gone."], HOSTS, "On b: Gone."),
        (["Gone.", "Gone.", "Bad.", "Gone."], HOSTS, "On a, b (rank 3): Gone."),
        ([None, "Gone."], ["a", "a"], "On a (rank 1): Gone."),
        (["Gone.", None], ["a", "a"], "Gone."),
    ],
)
def test_an_error_names_the_hosts_that_had_it_once(messages, hosts, expected):
    error = located([message and UserError(message) for message in messages], hosts)
    assert str(error) == str(located([error] * len(hosts), hosts)) == expected


def test_the_route_to_this_machine_is_its_loopback_interface():
    route = route_to("127.0.0.1")
    assert route.is_loopback and interface_of(route.source) in ("lo", "lo0")


def test_a_job_knows_its_restart_by_any_machine_that_lasted():
    first = Job("first", ["a", "b"])
    assert Job("second", ["b", "c"]).restarts(first)
    assert not any([Job("second", ["c", "d"]).restarts(first), first.restarts(first), first.restarts(Job("stored"))])


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"MASTER_ADDR": "127.0.0.1"}, "RANK is not set"),
        ({"RANK": "0"}, "MASTER_ADDR is not set"),
        ({"RANK": "2", "MASTER_ADDR": "127.0.0.1"}, "from 0 to 1"),
        ({"RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "70000"}, "MASTER_PORT is '70000'"),
    ],
)
def test_a_wrong_launch_is_refused_at_once(cli, events, tmp_path, monkeypatch, variables, words):
    for name, value in ({"WORLD_SIZE": "2"} | variables).items():
        monkeypatch.setenv(name, value)
    cli("train", events, "--out", tmp_path / "run", fails=words)
