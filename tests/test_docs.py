"""The tutorials and the launch scripts, run as a user would."""

import csv
import os
import re
import socket

import numpy as np
import pyarrow.parquet as pq
import pytest
import reference
import torch
import yaml
from support import LOOPBACK, QUICK, ROOT, assert_same_run, execute, flags, free_port, torchrun

import dgl_dgcnhn
from docs import settings_tables


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


def test_the_guide(tmp_path):
    pytest.importorskip("fastapi")
    script = "\n".join(["trap 'kill $(jobs -p) 2>/dev/null || :' EXIT", *blocks("guide.md", "bash")])
    env = {"PORT": str(free_port()), "no_proxy": "127.0.0.1"}
    output = execute(["bash", "-euo", "pipefail", "-c", script], env=env, cwd=tmp_path).stdout
    monday, tuesday = (dgl_dgcnhn.load(tmp_path / name) for name in ("monday", "live"))
    assert re.findall(r'"model":"(\w+)"', output) == [monday.version, monday.version, tuesday.version]
    assert f"\n{monday.version}\n" in output and "Published model" in output and "c9" not in tuesday.users.to_pylist()
    (together,) = re.findall(r"^rank,item,score,source\n1,(.*?),.*\n2,(.*?),.*\n(?!3,)", output, re.MULTILINE)
    assert set(together) == {"sku-25", "sku-35"}
    page = [int(sku) for sku in re.findall(r"^c7,[456],sku-(\d+)", output, re.MULTILINE)]
    assert len(page) == 3 and all(sku % 11 and sku % 20 < 9 for sku in page)
    assert re.search(r"^a-stranger,1,sku-\d+,[\d.]+,popular$", output, re.MULTILINE)
    lists = pq.read_table(tmp_path / "lists.parquet").to_pylist()
    assert len(lists) == len(monday.users) * 10 and not {"sku-0", "sku-1"} & {row["item"] for row in lists}
    # The stand-in's customers buy only the SKUs that equal them modulo 5.
    assert sum(int(row["user"][1:]) % 5 == int(row["item"][4:]) % 5 for row in lists) > 0.95 * len(lists)
    with open(tmp_path / "events.csv") as file:
        events = list(csv.DictReader(file))[:-3]  # without those that came since
    bought = {(row["Customer ID"], row["SKU"]) for row in events if row["event"] == "purchase"}
    carted = {(row["Customer ID"], row["SKU"]) for row in events if row["event"] == "add_to_cart"} - bought
    listed = {(row["user"], row["item"]) for row in lists}
    assert not bought & listed and len(carted & listed) > 0.5 * len(carted)
    assert "sku-292 because sku-292 is in your cart" in output
    assert output.count("the best baseline") >= 2  # of `fit` and of `evaluate`
    assert tuesday.recommend("c-new", 1)["source"].to_pylist() == ["model"]


def test_the_trainers_tutorial_and_a_model_of_ones_own_on_its_parts(tmp_path):
    output = execute(["bash", "-euo", "pipefail", "-c", "\n".join(blocks("tutorial.md", "bash"))], cwd=tmp_path).stdout
    assert float(re.search(r"relative difference: (\S+)", output)[1]) < 1e-4
    assert "after 2 steps" in output and "8 column ranks" in output and "8 parts (sharded)" in output
    assert "better than the best baseline" in re.findall("^Verdict.*", output, re.MULTILINE)[-1]
    for script in (ROOT / "launch").iterdir():
        copy = tmp_path / "launch" / script.name
        assert (copy.read_bytes(), os.access(copy, os.X_OK)) == (script.read_bytes(), os.access(script, os.X_OK))

    (tmp_path / "own_model.py").write_text(blocks("dgl.md", "python")[1])
    outputs = (execute(torchrun(ranks, "own_model.py", "parts"), cwd=tmp_path).stdout for ranks in (1, 2))
    one, two = ([float(loss) for loss in re.findall(r"loss (\S+)", output)] for output in outputs)
    assert len(one) == 20 and one[-1] < one[0] / 2
    assert two == pytest.approx(one, rel=1e-3)


def test_the_readmes_functions_are_the_layer():
    names = {"torch": torch}
    exec(blocks("../README.md", "python")[0], names)
    links = reference.square(np.array([[1, 1, 1], [0, 1, 0]]))
    graph = dgl_dgcnhn.dgl.graph(links.nonzero().unbind(1))
    graph.ndata["h"] = h = torch.randn(5, 4, dtype=torch.float64)
    graph.ndata["degree"] = graph.in_degrees().double()
    graph.update_all(names["hybrid_message"], names["hybrid_reduce"])
    assert reference.relative_error(h + graph.ndata["mixed"], reference.layer(links, h)) < 1e-12


def test_the_settings_tables_are_those_of_the_definitions():
    page = settings_tables.PAGE.read_text()
    assert settings_tables.with_current_tables(page) == page, "run `make docs`"
    assert settings_tables.with_current_tables(page.replace("| 0.004 |", "| 4 |")) == page


def test_every_link_leads_to_a_file_and_a_heading():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]
    prose = {page: re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S) for page in pages}
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose[page])]
    assert len(links) > 50
    for page, name, anchor in links:
        headings = re.findall(r"^#+ (.*)", (page.parent / name if name else page).read_text().lower(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], (page, anchor)


def test_the_layer_example():
    names = {}
    exec(blocks("dgl.md", "python")[-1], names)
    links = reference.square(np.array([[1, 1], [0, 1]]))
    before, after = (torch.cat([names[name][ntype] for ntype in ("user", "item")]) for name in ("x", "h"))
    assert reference.relative_error(after, reference.layer(links, before.double())) < 1e-6


def test_the_debug_script(events, tmp_path):
    output = execute([ROOT / "launch/debug.sh", events, "--out", tmp_path, "--steps", 2, *flags(QUICK)]).stdout
    assert "after 2 steps" in output


def test_the_kubernetes_job_fits_its_schema_and_its_image():
    validate = pytest.importorskip("kubernetes_validate").validate
    service, job = yaml.safe_load_all((ROOT / "launch/kubernetes.yaml").read_text())
    for resource in (service, job):
        validate(resource, "1.30", strict=True)
    pod = job["spec"]["template"]
    env = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == int(env["NODES"])
    assert env["RENDEZVOUS"].startswith(f"{job['metadata']['name']}-0.{service['metadata']['name']}.")
    assert pod["spec"]["subdomain"] == service["metadata"]["name"]
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert int(env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) < pod["spec"]["terminationGracePeriodSeconds"]
    copied = " ".join(re.findall(r"^COPY (.*) \S+$", (ROOT / "launch/Containerfile").read_text(), re.M)).split()
    assert set(copied) == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / name).exists() for name in copied)


def slurm_with(stand_ins, folder):
    for name, body in stand_ins.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    job = {"JOB_NODELIST": "n[1-2]", "JOB_NUM_NODES": "1", "JOB_ID": "7", "SUBMIT_DIR": str(ROOT)}
    return {f"SLURM_{key}": value for key, value in job.items()} | {"PATH": f"{folder}:{LOOPBACK['PATH']}"}


def test_the_slurm_script_with_stand_ins_for_slurm(events, run, tmp_path):
    env = slurm_with({"scontrol": "echo 127.0.0.1; echo second-host", "srun": 'shift 2; exec "$@"'}, tmp_path)
    env |= {"RANKS_PER_NODE": "1", "NODE_ADDRESS": "127.0.0.1"}
    execute([ROOT / "launch/slurm.sbatch", events, "--out", tmp_path / "run", *flags(QUICK)], env=env)
    assert_same_run(tmp_path / "run", run)


def test_each_slurm_job_gets_its_own_port_and_most_of_its_notice_to_save(tmp_path):
    env = slurm_with({"scontrol": "echo first", "srun": 'echo "$RENDEZVOUS $TORCH_ELASTIC_SHUTDOWN_TIMEOUT"'}, tmp_path)
    script = ROOT / "launch/slurm.sbatch"
    rendezvous, seconds = execute([script], env=env).stdout.split()
    with socket.create_server(("127.0.0.1", int(rendezvous.removeprefix("first:")))):  # as that job now would
        assert execute([script], env=env).stdout.split()[0] != rendezvous
    assert 30 < int(seconds) < int(re.search(r"--signal=B:USR1@(\d+)", script.read_text())[1])
    assert execute([script], env=env | {"PORT": "7"}).stdout.startswith("first:7 ")


def test_the_slurm_script_has_the_ranks_save_and_then_requeues_itself(tmp_path):
    stand_ins = {
        "srun": "trap 'sleep .3; echo saved; exit 1' TERM; echo $$ >step; kill -USR1 $PPID; while sleep .1; do :; done",
        "scancel": '[ "$*" = "--signal=TERM 7" ] && kill $(cat step)',
        "scontrol": 'echo "$@"',
    }
    env = slurm_with(stand_ins, tmp_path)
    assert execute([ROOT / "launch/slurm.sbatch"], env=env, cwd=tmp_path).stdout == "saved\nrequeue 7\n"
    failed = execute([ROOT / "launch/slurm.sbatch"], env=slurm_with({"srun": "exit 3"}, tmp_path), check=False)
    assert (failed.returncode, failed.stdout) == (3, "")
