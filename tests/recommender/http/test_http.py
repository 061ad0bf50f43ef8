"""Real servers on loopback."""

import asyncio
import csv
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection

import psutil
import pytest
from support import COLD, LOOPBACK, QUICK

import dgl_dgcnhn
from dgl_dgcnhn.recommender.http import server as serve

app = pytest.importorskip("dgl_dgcnhn.recommender.http.app")
TOKEN = {"Authorization": "Bearer s3cret"}


class Server:
    def __init__(self, process):
        self.process, line = process, process.stderr.readline()
        self.port = int(re.search(r"http://127\.0\.0\.1:(\d+)", line)[1])

    def __call__(self, path, body=None, headers=TOKEN):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request(
                "GET" if body is None else "POST", path, content, {"Content-Type": "application/json"} | headers
            )
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if text.startswith("{") else text

    def comes_to(self, **health):
        """How soon is for the benchmark to say."""
        for _ in range(600):
            if self("/health")[1].items() >= health.items():
                return True
            time.sleep(0.1)


@contextmanager
def serving(run, *options, **env):
    command = [sys.executable, "-m", "dgl_dgcnhn", "serve", str(run), "--port", "0", "--device", "cpu", *options]
    with subprocess.Popen(command, env=LOOPBACK | env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(shop_run):
    with serving(shop_run, DGCNHN_TOKEN="s3cret") as running:
        yield running


def rows(table):
    return table.drop_columns([name for name in ("user", "query", "rank") if name in table.column_names]).to_pylist()


def test_the_service_the_command_and_python_give_the_same_lists(cli, server, shop_run):
    recommender = dgl_dgcnhn.load(shop_run, "cpu")
    for query, arguments, options in (
        ("user=u3&k=20", ["u3"], {}),
        (
            "user=u3&history=i8&new_only=true",
            ["u3", "--history", "i8", "--new-only"],
            {"fresh": {"u3": "i8"}, "new_only": True},
        ),
        (
            "user=u3&where=tags%3Dred&explain=1",
            ["u3", "--where", "tags=red"],
            {"where": {"tags": "red"}, "explain": True},
        ),
        ("user=zo%C3%AB", ["zoë"], {}),
    ):
        status, answer = server(f"/recommend?{query}")
        assert (status, answer["model"]) == (200, recommender.version)
        assert answer["items"] == rows(recommender.recommend(arguments[0], **options))
        printed = csv.DictReader(cli("recommend", shop_run, "--device", "cpu", "--user", *arguments).out.splitlines())
        assert [row["item"] for row in printed] == [row["item"] for row in answer["items"]]


def test_a_history_is_oldest_first_and_its_events_may_have_a_type_and_a_time(ordered_run):
    expected = rows(dgl_dgcnhn.load(ordered_run, "cpu").recommend("new", fresh={"new": ["i8", "i1", "i8"]}))
    timed = [{"item": item, "time": time, "type": "view"} for item, time in (("i1", 2), ("i8", 3.5), ("i8", 1))]
    with serving(ordered_run) as server:
        assert server("/recommend?user=new&history=i8&history=i1&history=i8")[1]["items"] == expected
        assert server("/recommend?user=new&history=i8&history=i8&history=i1")[1]["items"] != expected
        assert server("/recommend", {"users": ["new"], "histories": {"new": timed}})[1]["lists"][0]["items"] == expected
        assert server("/recommend", {"users": ["new"], "histories": {"new": [{"sku": "i1"}]}})[0] == 422
        assert (
            server("/recommend", {"users": ["new"], "histories": {"new": [{"item": "i1", "time": "soon"}]}})[0] == 400
        )


def test_several_users_similar_items_and_pairs(server, shop_run):
    recommender, users = dgl_dgcnhn.load(shop_run, "cpu"), ["u1", "new", "u2", "u1"]
    options = {"items": ["i1", "i2"], "exclude": {"u2": ["i1", "i2"]}}
    lists = server("/recommend", {"users": users, "histories": {"new": ["i5"]}, **options})[1]["lists"]
    assert [(each["user"], len(each["items"])) for each in lists] == list(zip(users, [2, 2, 0, 2], strict=True))
    assert [row for each in lists for row in each["items"]] == rows(
        recommender.recommend(users, fresh={"new": "i5"}, **options)
    )
    assert server("/similar?item=i7&k=5&exclude_item=i3")[1]["items"] == rows(
        recommender.similar("i7", 5, exclude_items="i3")
    )
    scores = server("/score", {"users": ["u1"], "items": ["i9", 404], "explain": True})[1]["scores"]
    assert scores == recommender.score("u1", ["i9", 404], explain=True).to_pylist()


def test_the_lists_of_a_shop_and_their_rules(server, shop_run):
    model = dgl_dgcnhn.load(shop_run, "cpu")
    query = "where=tags!%3Dred&at_most=tags%3D3&boost=tags%3Dblue:1&offset=2"
    rules = {"where": ["tags!=red"], "at_most": {"tags": 3}, "boost": {"tags=blue": 1}, "offset": 2}
    for path, table in (
        ("/together?item=i5&item=i9&", model.together(["i5", "i9"], **rules)),
        ("/recommend?history=i5&history=i9&", model.fold_in(["i5", "i9"], **rules)),
        ("/recommend?", model.trending(**rules)),
    ):
        assert server(path + query)[1]["items"] == rows(table) != []
    lists = server("/recommend", {"users": ["u1", "u2"], **rules})[1]["lists"]
    assert [row for each in lists for row in each["items"]] == rows(model.recommend(["u1", "u2"], **rules))
    assert server("/audience?item=i5&k=3")[1]["users"] == model.audience("i5", 3).select(["user", "score"]).to_pylist()


def test_a_changed_catalogue_and_a_growing_log_are_taken_up(shop_run, tmp_path):
    catalogue, log = tmp_path / "today.csv", tmp_path / "since.csv"
    catalogue.write_text("item,stock\ni1,1\ni2,0\n")
    log.write_text("user,item,time,amount\n")

    def comes_to(**first):
        for _ in range(600):
            if server("/recommend?user=new&where=stock%3E0")[1]["items"][0].items() >= first.items():
                return True
            time.sleep(0.1)

    with serving(shop_run, "--catalogue", catalogue, "--fresh", log) as server:
        assert comes_to(item="i1", source="popular")
        catalogue.write_text("item,stock\ni1,0\ni2,5\n")
        assert comes_to(item="i2")
        with open(log, "a") as file:
            file.write("new,i6,9000,1\n")
        assert comes_to(item="i2", source="model")
        catalogue.write_text("")
        assert server.comes_to(stale=True, not_loaded=["catalogue"]) and comes_to(item="i2", source="model")
        age = time.time() - (shop_run / "metrics.json").stat().st_mtime
        assert server("/health")[1]["age_seconds"] == pytest.approx(age, abs=30)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/together", None, 422, "query.item"),
        ("/recommend?offset=10001", None, 422, "10000"),
        ("/recommend?catalogue=items.csv", None, 422, "query.catalogue"),
        ("/recommend?user=u1&k=0", None, 422, "query.k"),
        ("/recommend?user=u1&k=1001", None, 422, "1000"),
        ("/recommend?user=u1&kk=1", None, 422, "query.kk"),
        ("/recommend?user=u1&where=colour%3Dred", None, 400, "'tags'"),
        ("/recommend?user=" + "u" * 20_000, None, 414, "POST"),
        ("/similar?item=i1&item=i2", None, 422, "query.item: it takes one value"),
        ("/recommend?user=u1&user=u2", None, 422, "query.user: it takes one value"),
        ("/recommend?user=u1&where=tags%3Cred", None, 400, "Can't compare"),
        ("/audience?item=nothing", None, 400, "'nothing'"),
        ("/recommend", "{", 422, "JSON"),
        ("/recommend", '{"users": [NaN]}', 422, "body.users"),
        ("/recommend", '{"users": ["\\ud800"]}', 400, "UTF-8"),
        ("/recommend", {"users": ["u1"] * 1001}, 422, "1000"),
        ("/recommend", {"users": ["u1"] * 1000, "k": 101}, 422, "100,000"),
        ("/recommend", {"users": ["u1"], "histories": {"a": [1] * 6000, "b": [1] * 6000}}, 422, "10,000"),
        ("/score", {"users": ["u1", "u2"], "items": ["i1"]}, 400, "one for each"),
        ("/score", [b" " * 2**19, b" " * 2**19, b"{}"], 413, "1,048,576"),
        ("/nothing", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_the_cause(server, path, body, status, words):
    found, answer = server(path, body)
    assert found == status and words in answer["error"]


def test_no_eligible_item_is_an_empty_list(server):
    for path in ("/recommend?user=u1&where=tags%3Dpink", "/similar?item=i1&where=tags%3Dpink"):
        assert server(path)[1]["items"] == []
    assert server("/recommend", {"users": ["u1", "new"], "items": [], "explain": True})[1]["lists"] == [
        {"user": user, "items": []} for user in ("u1", "new")
    ]


def test_integers_that_javascript_would_round_are_sent_as_text(server):
    scores = server("/score", {"users": ["u1 "], "items": ["i1"]})[1]["scores"]
    lists = server("/recommend", {"users": [2**53 - 1, 2**53 + 1, -(2**60), " u1"], "k": 1})[1]["lists"]
    assert [each["user"] for each in lists] == [2**53 - 1, str(2**53 + 1), str(-(2**60)), " u1"]
    assert [len(each["items"]) for each in lists] == [1] * 4 and scores[0]["source"] == "model"
    nested = {"items": [{"item": 2**63 - 1, "score": 0.1234567890123456789, "because": [{"item": 2**53}]}]}
    assert json.loads(app._encoded(nested)) == {
        "items": [{"item": str(2**63 - 1), "score": 0.1234567890123456789, "because": [{"item": str(2**53)}]}]
    }


def test_a_body_that_states_too_much_is_refused_before_it_is_sent(server):
    assert server("/score", b"", TOKEN | {"Content-Length": str(2**30)})[0] == 413


def test_heavy_requests_queue_up_to_a_limit_and_light_ones_pass_them():
    from starlette.exceptions import HTTPException

    from dgl_dgcnhn.recommender.http.guard import MOST_HEAVY_REQUESTS, Lanes

    async def overload():
        lanes, gate = Lanes(), threading.Event()
        heavy = [asyncio.ensure_future(lanes.answer(lambda: gate.wait(60), False)) for _ in range(MOST_HEAVY_REQUESTS)]
        assert await lanes.answer(lambda: "light", True) == "light" and not any(each.done() for each in heavy)
        with pytest.raises(HTTPException) as refused:
            await lanes.answer(lambda: None, False)
        gate.set()
        assert all(await asyncio.gather(*heavy)) and await lanes.answer(lambda: "room", False) == "room"
        return refused.value

    refusal = asyncio.run(overload())
    assert (refusal.status_code, refusal.headers) == (503, {"Retry-After": "1"})


def test_which_requests_are_light():
    from dgl_dgcnhn.recommender.http.requests import RecommendBody, RecommendQuery, ScoreBody

    for asked, is_light in (
        (RecommendQuery(user="a", explain=True, history=["x"]), True),
        (RecommendQuery(user="a", explain=True, k=51), False),
        (RecommendQuery(user="7.0"), False),
        (RecommendBody(users=["a", "b"]), True),
        (RecommendBody(users=list("abcde")), False),
        (RecommendBody(users=["a"], histories={"a": [1] * 1001}), False),
        (ScoreBody(users=["a"] * 9, items=[1] * 9), True),
        (ScoreBody(users=[7], items=[1]), False),
    ):
        assert asked.size().is_light(frozenset({"7"}), 1000) == is_light


def test_large_bodies_are_bounded_and_stalled_connections_are_closed(server):
    head = b"POST /score HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer s3cret\r\nContent-Length: 99999\r\n\r\n"
    large = {"users": ["u1"], "items": ["i1"] * 5000}
    with ExitStack() as stack:
        stalled = []
        for start in (b"", b"GET /health HTTP/1.1\r\n", *[head + b" " * 20_000] * 32):
            stalled.append(stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60)))
            stalled[-1].sendall(start)
        assert server("/recommend", {"users": ["u1"]})[0] == 200
        assert any(server("/score", large)[0] == 503 for _ in range(20))
        for connection in stalled:
            with suppress(ConnectionResetError):
                while connection.recv(9999):
                    pass
    assert server("/score", large)[0] == 200


def test_only_health_and_the_openapi_document_need_no_token(server):
    for path in ("/recommend?user=u1", "/metrics"):
        assert server(path, headers={})[0] == server(path, headers={"Authorization": "Bearer s3cre\xe9"})[0] == 401
    assert server("/health", headers={})[1]["items"] == 120 and server("/docs")[0] == server("/redoc")[0] == 404
    assert set(server("/openapi.json", headers={})[1]["paths"]) == {
        "/recommend",
        "/similar",
        "/together",
        "/audience",
        "/score",
        "/health",
        "/metrics",
    }


def test_the_metrics_count_requests_by_route_and_status(server):
    from prometheus_client.parser import text_string_to_metric_families

    def counted():
        samples = (s for family in text_string_to_metric_families(server("/metrics")[1]) for s in family.samples)
        return sum(
            s.value
            for s in samples
            if (s.name, s.labels) == ("dgcnhn_requests_total", {"route": "/similar", "status": "200"})
        )

    before = counted()
    assert [server(f"/similar?item={item}")[0] for item in ("i1", "i1&k=0", "too-new")] == [200, 422, 200]
    assert counted() == before + 2


def test_what_serve_refuses(cli, run, server, tmp_path, monkeypatch):
    monkeypatch.delenv(serve.TOKEN_VARIABLE, raising=False)
    monkeypatch.setattr(serve.torch, "set_num_threads", lambda _: None)
    cli("serve", run, "--port", server.port, fails="another --port")
    cli("serve", tmp_path, "--port", 0, fails="holds no run")
    monkeypatch.setattr(serve.socket.socket, "bind", lambda *_: None)  # so that no test opens another address
    cli("serve", tmp_path, "--host", "0.0.0.0", fails=["DGCNHN_TOKEN", "--no-auth"])
    cli("serve", tmp_path, "--host", "0.0.0.0", "--no-auth", fails="holds no run")
    monkeypatch.setenv(serve.TOKEN_VARIABLE, "s3cret")
    cli("serve", tmp_path, "--host", "0.0.0.0", fails="holds no run")


def test_no_request_fails_or_mixes_models_through_retraining_damage_publishing_and_the_end(
    events, run, shop_run, tmp_path
):
    live, lists, answers, done = shutil.copytree(run, tmp_path / "live"), {}, [], threading.Event()

    def keep_asking():
        while not done.wait(0.005):
            try:
                answers.append(server("/recommend?user=u1", headers={}))
            except OSError as error:
                answers.append((error, None))

    def served():
        recommender = dgl_dgcnhn.load(live, "cpu")
        lists[recommender.version] = rows(recommender.recommend("u1"))
        assert server.comes_to(model=recommender.version, stale=False)
        answers.append(server("/recommend?user=u1"))
        return recommender.version

    with serving(live) as server:
        (client := threading.Thread(target=keep_asking)).start()
        try:
            served()
            dgl_dgcnhn.train(events, live, settings=QUICK | {"train.epochs": 6}, resume=True)
            retrained = served()
            assert dgl_dgcnhn.publish(shop_run, live) == (published := served())
            (live / "model/rows-0.arrow").write_bytes(b"damaged in place")
            (live / "metrics.json").touch()
            assert server.comes_to(model=published, stale=True)
            assert dgl_dgcnhn.rollback(live) == served() == retrained
        finally:
            done.set()
            client.join()
        assert {status for status, _ in answers} == {200} and {answer["model"] for _, answer in answers} == set(lists)
        assert len(lists) == 3 and all(answer["items"] == lists[answer["model"]] for _, answer in answers)

        body = b'{"users": ["u1"]}'
        head = b"POST /recommend HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nExpect: 100-continue\r\n"
        with socket.create_connection(("127.0.0.1", server.port)) as slow, slow.makefile("rb") as reply:
            slow.sendall(head + b"Content-Length: %d\r\n\r\n" % len(body))
            assert b"100 Continue" in reply.readline()
            server.process.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            slow.sendall(body)
            assert b"200 OK" in reply.read() and server.process.wait(60) == 0


def test_workers_share_a_port_and_a_model_and_outlive_one_another(run, fitted, tmp_path):
    dgl_dgcnhn.publish(run, live := tmp_path / "live")
    (scratch := tmp_path / "scratch").mkdir()

    def all_give(model):
        """Each request is a new connection, which may reach either."""
        expected = rows(dgl_dgcnhn.load(model, "cpu").recommend("u1"))
        for _ in range(300):
            if all(server("/recommend?user=u1")[1]["items"] == expected for _ in range(16)):
                return True
            time.sleep(0.1)

    with serving(live, "--workers", "2", TMPDIR=str(scratch), **COLD) as server:
        assert all_give(run)
        time.sleep(
            0.5
        )  # a worker counts a request after it has answered, and the other one may be asked for the counts
        assert 'dgcnhn_requests_total{route="/recommend",status="200"} 16.0' in server("/metrics")[1]
        version = dgl_dgcnhn.publish(fitted, live, force=True)
        assert all_give(fitted)
        workers = psutil.Process(server.process.pid).children()
        mapped = [{m.path for m in each.memory_maps() if f"{version}.vectors" in m.path} for each in workers]
        assert len(mapped) == 2 and mapped[0] == mapped[1] != set()
        workers[0].kill()
        workers[0].wait(30)
        assert all_give(fitted)
        with socket.socket() as rival, pytest.raises(OSError, match="in use"):
            rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            rival.bind(("127.0.0.1", server.port))
        server.process.terminate()
        assert server.process.wait(60) == 0 and not list(scratch.glob("dgcnhn-*")) and not workers[1].is_running()


def test_a_worker_that_cannot_start_strands_no_client_and_the_last_one_ends_the_service(run, tmp_path):
    dgl_dgcnhn.publish(run, live := tmp_path / "live")
    with serving(live, "--workers", "2", **COLD) as server:
        assert server.comes_to(stale=False)
        workers = psutil.Process(server.process.pid).children()
        (live / "model/model.json").write_text("{")
        workers[0].kill()
        assert [server("/recommend?user=u1")[0] for _ in range(16)] == [200] * 16
        workers[1].kill()
        assert server.process.wait(60) == 1 and "Error: No worker can start" in server.process.stderr.read()


def test_attributes_come_in_a_body_and_never_from_a_file(described_run, shop):
    recommender = dgl_dgcnhn.load(described_run, "cpu")
    row = {"user": "visitor", "likes": ["blue"], "age": 25}
    with serving(described_run) as server:
        status, answer = server("/recommend", {"users": ["visitor", "u1"], "k": 5, "attributes": [row]})
        expected = [rows(recommender.recommend(user, 5)) for user in ("u302", "u1")]
        assert status == 200 and [x["item"] for x in answer["lists"][0]["items"]] == [x["item"] for x in expected[0]]
        assert [x["item"] for x in answer["lists"][1]["items"]] == [x["item"] for x in expected[1]]
        _, answer = server("/score", {"users": ["visitor"], "items": [expected[0][0]["item"]], "attributes": [row]})
        assert answer["scores"][0]["score"] == pytest.approx(expected[0][0]["score"])
        for attributes in (str(shop.users), [{"user": "visitor"}], [{}], [{"user": "visitor", "likes": {"a": 1}}]):
            assert server("/recommend", {"users": ["visitor"], "attributes": attributes})[0] in (400, 422)
