import functools
import hashlib
import http.server
import threading
import zipfile
from dataclasses import replace

import pytest
from support import (
    INPUTS,
)

import dgl_dgcnhn
from dgl_dgcnhn.data import download


class TestDownload:
    @pytest.fixture
    def mirror(self, tmp_path, monkeypatch):
        served = tmp_path / "served"
        (served / "gowalla").mkdir(parents=True)
        (served / "gowalla/train.txt").write_text("0 1 2\n1 2\n")
        (served / "gowalla/test.txt").write_text("1 1\n")
        with zipfile.ZipFile(served / "ml-1m.zip", "w") as archive:
            archive.write(INPUTS / "double-colon.dat", "ml-1m/ratings.dat")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
        with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            yield "--out", tmp_path / "cache", "--mirror", f"http://127.0.0.1:{server.server_port}"
            server.shutdown()

    def test_an_archive_is_unpacked_and_cached(self, cli, mirror, tmp_path):
        first = cli("download", "ml-1m", *mirror)
        assert "GroupLens" in first.err and dgl_dgcnhn.inspect(first.out.strip())["interactions"] == 12
        (tmp_path / "served/ml-1m.zip").unlink()
        assert cli("download", "ml-1m", *mirror).out == first.out
        cli("download", "ml-100k", *mirror, fails="404")

    def test_checksums(self, cli, mirror, tmp_path, monkeypatch):
        cli("download", "gowalla", *mirror, fails="MD5")
        assert not list((tmp_path / "cache/gowalla").iterdir())
        source = download.SOURCES["gowalla"]
        sums = {f: "md5:" + hashlib.md5((tmp_path / "served" / f).read_bytes()).hexdigest() for f in source.checksums}
        monkeypatch.setitem(download.SOURCES, "gowalla", replace(source, checksums=sums))
        assert dgl_dgcnhn.inspect(cli("download", "gowalla", *mirror).out.strip())["interactions"] == 4
