"""Jobs on several hosts. `make cluster-test` runs these, as root and with iproute2."""

import os
import re
import shutil
import signal

import pytest
import yaml
from namespaces import Cluster, address, until
from reference import relative_error
from support import QUICK, ROOT, assert_same_run, flags, stored_rows

import dgl_dgcnhn
from dgl_dgcnhn.recommender.records.published import FinishedRun

QUICK_TO_SAVE = QUICK | {"train.checkpoint_every": 1}
SETTINGS = flags(QUICK_TO_SAVE)
ELASTIC = {"NODES": "2:3", "PET_RDZV_CONF": "read_timeout=600,last_call_timeout=10"}


@pytest.fixture
def cluster(tmp_path):
    made = Cluster(tmp_path)
    try:
        made.build()
        yield made
    finally:
        made.remove()


@pytest.fixture
def parts(cli, events, cluster):
    """Each host has its own copy."""
    cli("partition", events, "--parts", 2, "--method", "metis", "--out", cluster.disk(1) / "parts")
    for number in (2, 3):
        shutil.copytree(cluster.disk(1) / "parts", cluster.disk(number) / "parts")
    return cluster.local / "parts"


def launch(cluster, number, data, *more, **variables):
    command = [ROOT / "launch/multi_node.sh", data, "--out", cluster.shared / "run", *SETTINGS, *more]
    return cluster.start(number, command, **{"NODES": 2, "RANKS_PER_NODE": 1} | variables)


def plain_ranks(cluster, *arguments, **variables):
    """Returns the two ranks of a job without torchrun."""
    command = ["dgcnhn", "train", *arguments, "--out", cluster.shared / "run"]
    variables |= {"WORLD_SIZE": 2, "MASTER_ADDR": "host1"}
    return [cluster.start(rank + 1, command, RANK=rank, **variables) for rank in (0, 1)]


def refusal(cluster, ranks):
    """Returns the one line with which all of them end, before anything is trained."""
    assert [rank.status() for rank in ranks] == [1, 1]
    assert len(ranks[0].errors) == 1 and ranks[0].errors == ranks[1].errors
    assert not any("Traceback" in rank.output for rank in ranks)
    assert not (cluster.shared / "run").exists()
    return ranks[0].errors[0]


def pod(cluster, number, store, *more, **changes):
    """Runs the container of launch/kubernetes.yaml, with this cluster's bucket and names."""
    _, job = yaml.safe_load_all((ROOT / "launch/kubernetes.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    fields = {"metadata.namespace": "default", "status.podIP": address(number)}
    env = {x["name"]: x.get("value") or fields[x["valueFrom"]["fieldRef"]["fieldPath"]] for x in container["env"]}
    env["RENDEZVOUS"] = env["RENDEZVOUS"].replace("dgcnhn-0.dgcnhn.$(NAMESPACE).svc.cluster.local", "host1")
    words = [*container["command"], *container["args"]]
    command = [word.replace("/opt/dgcnhn", str(ROOT)).replace("BUCKET", "bucket") for word in words]
    return cluster.start(number, [*command, *more], **env | store | changes | {"TMPDIR": cluster.local})


def test_two_hosts_share_only_a_bucket_and_after_the_loss_of_one_three_go_on(cluster, events, tmp_path):
    """`make cluster-test DATA=PATH` runs it on that data, with the automatic settings."""
    data = os.environ.get("DATA") or events
    settings = {"runtime.device": "cpu", "train.checkpoint_every": 20} if data != events else QUICK_TO_SAVE
    saved, held = (8, 9) if data == events else (60, 65)
    store, requests = cluster.serve_a_bucket()
    partition = cluster.start(4, ["dgcnhn", "partition", data, "--parts", 2, "--out", "s3://bucket/parts"], **store)
    assert partition.status() == 0
    cluster.hold_at(held)
    first, _ = (pod(cluster, number, store, *flags(settings), **ELASTIC) for number in (1, 2))
    cluster.wait_until_held(1, 2, seconds=600)
    for number in (1, 2):
        own = [each for each in requests() if each.client == address(number)]
        assert {x.key for x in own if "/part-" in x.key} == {f"parts/part-{number - 1}.arrow"}
        assert {x.key[-12:] for x in own if "/rows-" in x.key} == {f"rows-{number - 1}.arrow"}
    cluster.kill(2)
    cluster.hold_at(None)
    others = [pod(cluster, number, store, *flags(settings), **ELASTIC) for number in (3, 4)]
    assert [each.status(900) for each in (first, *others)] == [0, 0, 0]
    assert re.findall(r"Training on (\d)", first.output) == ["2", "3"]
    assert f"Resuming after step {saved}." in first.output and "2 stored parts as 3 parts" in first.output

    assert (
        cluster.start(3, ["dgcnhn", "publish", "s3://bucket/run", "--to", cluster.local / "live"], **store).status()
        == 0
    )
    alone = dgl_dgcnhn.train(data, tmp_path / "alone", settings=settings).metrics["test"]
    for ours, theirs in zip(*map(stored_rows, (cluster.disk(3) / "live", tmp_path / "alone")), strict=True):
        print(f"Relative error against one rank: {(error := relative_error(ours, theirs)):.1e}")
        assert error < (1e-5 if data == events else 1e-2)
    assert FinishedRun(cluster.disk(3) / "live").metrics()["test"] == pytest.approx(alone, rel=1e-3)


def test_a_cut_off_rank_0_ends_with_its_launcher_and_a_spare_machine_takes_over(cluster, parts, run):
    cluster.dns = False
    options = {"RENDEZVOUS": f"{address(2)}:29400", "RESTARTS": 2, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 1}
    timeout = "--set", "runtime.timeout_minutes=1"
    cluster.hold_at(9)
    lost, lasting = (launch(cluster, number, parts, *timeout, **options) for number in (1, 2))
    cluster.wait_until_held(1, 2)
    assert "Training on" in lost.output
    spare = launch(cluster, 3, parts, *timeout, **options)
    cluster.cut(1)
    until(lambda: "Waiting for this job's earlier process on host1" in lasting.output)
    cluster.hold_at(None)
    until(lambda: lost.errors)
    assert lost.status(30) == 1 and cluster.is_idle(1)
    assert "for another rank" in lost.errors[0] and "host1 can't reach the rendezvous" in lost.errors[1]
    assert [lasting.status(), spare.status()] == [0, 0] and "Resuming after step 8." in lasting.output
    assert_same_run(cluster.shared / "run", run)


def test_an_elastic_job_grows_and_shrinks(cluster, events, run):
    options = {"RENDEZVOUS": "host1:29400", "NODES": "1:2", "PET_RDZV_CONF": "last_call_timeout=3"}
    cluster.hold_at(5)
    first = launch(cluster, 1, events, **options)
    cluster.wait_until_held(1)
    launch(cluster, 2, events, **options)
    until(lambda: "Stopped after step 6." in first.output)
    cluster.hold_at(13)
    cluster.wait_until_held(1, 2)
    cluster.kill(2)
    cluster.hold_at(None)
    assert first.status() == 0
    assert re.findall(r"Training on (\d)", first.output) == ["1", "2", "1"]
    assert re.findall(r"Resuming after step (\d+)", first.output) == ["6", "12"]
    assert_same_run(cluster.shared / "run", run)


def by_the_script(cluster, number, parts):
    return launch(cluster, number, parts, RENDEZVOUS="host2:29400", RESTARTS=1)


def by_the_manual(cluster, number, parts):
    (line,) = re.findall(r"^TORCH_DISABLE.*?--out RUN$", (ROOT / "docs/cluster.md").read_text(), re.M | re.S)
    for word, value in {"PARTS": parts, "RUN": cluster.shared / "run", "first-host": "host2"}.items():
        line = line.replace(word, str(value))
    line = re.sub(r"--nproc-per-node \d+", "--nproc-per-node 1", line)
    return cluster.start(number, ["sh", "-c", f"{line} {' '.join(SETTINGS)}"])


@pytest.mark.parametrize("start", [by_the_script, by_the_manual])
def test_a_machine_is_replaced_by_one_that_becomes_rank_0(cluster, parts, run, start):
    cluster.hold_at(9)
    lasting, _ = (start(cluster, number, parts) for number in (2, 3))
    cluster.wait_until_held(2, 3)
    cluster.kill(3)
    cluster.hold_at(None)
    replacement = start(cluster, 1, parts)
    assert [lasting.status(), replacement.status()] == [0, 0]
    assert "Training on" in lasting.output and "Resuming after step 8." in replacement.output
    assert_same_run(cluster.shared / "run", run)


def test_a_cut_off_launcher_obeys_sigterm(cluster, parts):
    cluster.hold_at(1)
    _, lost = (launch(cluster, number, parts, RENDEZVOUS="host1:29400") for number in (1, 2))
    cluster.wait_until_held(1, 2)
    cluster.cut(2)
    cluster.hold_at(None)
    with pytest.raises(AssertionError):  # meanwhile, torchrun gets stuck on its store
        until(lambda: lost.popen.poll() is not None, 3)
    lost.popen.send_signal(signal.SIGTERM)
    assert lost.status(40) == 128 + signal.SIGTERM
    until(lambda: cluster.is_idle(2), 5)


def test_three_variables_launch_a_job_on_hosts_whose_names_mean_loopback(cluster, parts, run):
    assert [rank.status() for rank in plain_ranks(cluster, parts, *SETTINGS)] == [0, 0]
    assert_same_run(cluster.shared / "run", run)


def test_an_interface_that_leads_nowhere_ends_both_ranks_within_the_timeout(cluster, parts):
    ranks = plain_ranks(cluster, parts, "--set", "runtime.timeout_minutes=0.5", GLOO_SOCKET_IFNAME="lo")
    until(lambda: any(rank.errors for rank in ranks))
    assert [rank.status(45) for rank in ranks] == [1, 1]
    assert all("GLOO_SOCKET_IFNAME" in rank.errors[0] for rank in ranks)


def test_another_assignment_of_the_same_data_is_refused(cli, events, cluster, parts):
    shutil.rmtree(cluster.disk(2) / "parts")
    cli("partition", events, "--parts", 2, "--method", "balanced", "--out", cluster.disk(2) / "parts")
    line = refusal(cluster, plain_ranks(cluster, parts))
    assert re.search(r"assignment of nodes .*\(metis into 2\) on host1 but .*\(balanced into 2\) on host2", line)


def test_a_stale_config_is_refused(cluster, parts):
    for number, rate in ((1, 0.02), (2, 0.002)):
        (cluster.disk(number) / "job.yaml").write_text(f"{{train: {{lr: {rate}}}, runtime: {{threads: {number}}}}}")
    line = refusal(cluster, plain_ranks(cluster, parts, "--config", cluster.local / "job.yaml"))
    assert "The ranks disagree: train.lr is 0.02 on host1 but 0.002 on host2. " in line


def test_a_missing_file_names_its_host_on_every_host(cluster, parts):
    (cluster.disk(1) / "job.yaml").write_text("train: {lr: 0.02}")
    line = refusal(cluster, plain_ranks(cluster, parts, "--config", cluster.local / "job.yaml"))
    assert line.startswith("Error: On host2: There is no config")
