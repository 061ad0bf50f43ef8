"""An option is declared once, and has a form in each way in."""

from dataclasses import dataclass, field

import pytest
from cyclopts import App

from dgl_dgcnhn.cli.options import _command_line_form
from dgl_dgcnhn.recommender.lists.request import Request
from dgl_dgcnhn.recommender.model.lookup import Ids


@dataclass(frozen=True, kw_only=True)
class Wider(Request):
    skip: int = field(default=0, metadata={"description": "the places to skip"})
    pinned: Ids | None = field(default=None, metadata={"description": "items to put first"})


def test_a_new_option_is_on_the_command_line(tmp_path, capsys):
    form = _command_line_form(Wider)
    app = App(result_action="return_value")

    @app.default
    def ask(*, options: form = form()):  # noqa: B008
        return Wider(**options.read())

    (tmp_path / "ids").write_text("a\nb\n")
    asked = app(["--skip", "3", "--pinned", str(tmp_path / "ids"), "--where", "tags=red", "-k", "5"])
    assert asked == Wider(skip=3, pinned=["a", "b"], where=["tags=red"], k=5)
    app(["--help"])
    assert "the places to skip" in capsys.readouterr().out


def test_a_new_option_is_in_a_query_and_in_a_body_and_none_names_a_file():
    requests = pytest.importorskip("dgl_dgcnhn.recommender.http.requests")

    class Query(requests._Query, requests._form_of(Wider, in_a_query=True)):
        user: str

    query = Query.of([("user", "u"), ("skip", "3"), ("pinned", "a"), ("pinned", "b"), ("exclude_item", "c")])
    live = {"skip": 3, "allow_unknown": True}
    assert Wider(**query.options("user")) == Wider(**live, pinned=["a", "b"], exclude_items=["c"])
    body = requests._form_of(Wider, in_a_query=False)
    given = {"skip": 3, "pinned": ["a", 7], "histories": {"u": ["b"]}}
    assert Wider(**vars(body(**given))) == Wider(**live, pinned=["a", 7], fresh={"u": ["b"]})
    for name in ("fresh", "histories", "exclude", "items"):
        with pytest.raises(ValueError, match=name):
            body(**{name: "log.csv"})
    assert not {"fresh", "exclude"} & set(Query.model_fields)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "A command is required"),
        (("recomend",), "recommend"),
        (("recommend",), "RUN"),
        (("recommend", "run", "--user"), "--user"),
        (("recommend", "run", "--use", "a"), "--use"),
        (("recommend", "run", "--user", "a", "--all-users"), "Give one of them"),
        (("recommend", "run", "--user", "a", "-k", "1.5"), "whole number"),
        (("serve", "run", "--port", "65536"), "from 0 to 65535"),
        (("train", "demo", "--out", "run", "--resume", "--debug"), "--debug"),
        (("download", "films"), "gowalla"),
    ],
)
def test_a_mistyped_command_gets_one_line(cli, arguments, words):
    cli(*arguments, fails=words)


def test_ids_and_repeated_options_are_taken_as_typed(cli, run):
    ids = ["-5", "[1]", "007", "a,b", "null", "True"]
    rows = cli(
        "recommend", "-k", 9, run, "--user", *ids[:2], "--user", *ids[2:], "-k", 1, "--no-source", "--allow-unknown"
    ).out
    assert rows.splitlines()[0] == "user,rank,item,score"
    assert [row.partition(",1,")[0].strip('"') for row in rows.splitlines()[1:]] == ids
