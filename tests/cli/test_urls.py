"""A URL must never become a local folder such as `ftp:`."""

import pytest

import dgl_dgcnhn

URL = "ftp://host/name"
IN_A_STORE = "s3://bucket/name"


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


@pytest.mark.parametrize("url", [URL, "hdfs://node/run", "simplecache::s3://bucket/run"])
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


@pytest.mark.parametrize(
    "line",
    [
        "publish RUN --to URL",
        "serve URL",
        "update URL demo",
        "forget URL --user u1",
        "rollback URL",
        "doctor --out URL",
    ],
)
def test_a_served_folder_is_never_in_a_store(cli, run, line):
    words = [run if word == "RUN" else word.replace("URL", IN_A_STORE) for word in line.split()]
    cli(*words, fails=f"Error: {IN_A_STORE} is a URL, and only a local or mounted path works here")


def test_credentials_in_a_url_are_refused_and_not_shown(cli):
    assert "hidden" not in cli("inspect", "s3://key:hidden@bucket/log.csv", fails="variables").err
