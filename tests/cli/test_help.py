"""What the command line says of itself and of its platform."""

import sys

from dgl_dgcnhn.storage.files import FORMAT_VERSION


def test_the_version_follows_the_format(cli):
    number, *rest = cli("--version").out.split()
    assert number.split(".")[:2] == ["0", str(FORMAT_VERSION)]
    assert " ".join(rest) == f"(format version {FORMAT_VERSION})"


def test_the_trainers_commands_come_first(cli):
    text = cli("--help").out
    places = [text.index(f" {command} ") for command in ("partition", "train", "fit", "similar", "serve", "doctor")]
    assert places == sorted(places)


def test_fit_refuses_macos_before_it_writes(cli, monkeypatch, tmp_path):
    import dgl_dgcnhn.recommender.jobs.fit  # noqa: F401, since the libraries ask for the platform as they load

    monkeypatch.setattr(sys, "platform", "darwin")
    cli("fit", "demo", "--out", tmp_path / "run", fails="macOS is not supported")
    assert not (tmp_path / "run").exists()
