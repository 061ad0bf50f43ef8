"""A URL must never become a local folder such as `s3:`."""

import pytest

import dgl_dgcnhn

URL = "s3://bucket/name"


@pytest.fixture(autouse=True)
def _nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "line",
    [
        "train demo --out URL",
        "train URL --out run",
        "train demo --out run --init-from URL",
        "train demo --out run --config URL",
        "train demo --out run --set data.item_features=URL",
        "train demo --out run --debug --trace URL",
        "fit demo --out URL",
        "tune demo --out URL",
        "partition demo --parts 2 --out URL",
        "split demo --out URL",
        "recommend RUN --all-users --out URL",
        "recommend RUN --user u1 --items URL",
        "recommend RUN --user u1 --fresh URL",
        "export RUN --out URL",
        "publish RUN --to URL",
        "report RUN URL",
        "doctor --full --out URL",
    ],
)
def test_a_command_refuses_one(cli, run, line):
    words = [run if word == "RUN" else word.replace("URL", URL) for word in line.split()]
    cli(*words, fails=f"Error: {URL} is a URL")


@pytest.mark.parametrize("url", [URL, "gs://bucket", "abfss://box@account.example/run", "simplecache::s3://bucket/run"])
def test_the_api_refuses_one(run, url):
    calls = [
        lambda: dgl_dgcnhn.train("demo", url),
        lambda: dgl_dgcnhn.fit("demo", url),
        lambda: dgl_dgcnhn.publish(run, url),
        lambda: dgl_dgcnhn.load(url),
        lambda: dgl_dgcnhn.load(run).export(url),
    ]
    for call in calls:
        with pytest.raises(dgl_dgcnhn.UserError, match=f"^{url} is a URL"):
            call()


def test_an_id_may_be_one_and_a_path_may_have_a_colon(cli, run, tmp_path_factory):
    out = tmp_path_factory.mktemp("lists") / "at:/12:30.csv"
    cli("recommend", run, "--user", URL, "--out", out)
    assert URL in out.read_text()
