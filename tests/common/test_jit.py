import sys

import pytest
from support import ROOT, execute


def compute(folder, **env):
    script = "import kernel; print(kernel.answer(), sum(kernel.answer.stats.cache_hits.values()))"
    return execute([sys.executable, "-B", "-c", script], cwd=folder, env={"PYTHONPATH": str(ROOT)} | env).stdout.split()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "helper.py").write_text("import numba\nvalue = numba.njit(lambda: 1)\n")
    (tmp_path / "kernel.py").write_text(
        "from helper import value\nfrom dgl_dgcnhn.common.jit import cached\n@cached\ndef answer(): return value()\n"
    )
    return tmp_path


def test_the_cache_is_used_until_an_inlined_helper_changes(folder):
    assert [compute(folder), compute(folder)] == [["1", "0"], ["1", "1"]]
    (folder / "helper.py").write_text("import numba\nvalue = numba.njit(lambda: 2)\n")
    assert compute(folder) == ["2", "0"]


def test_no_folder_has_to_be_writable(folder):
    """A file in a folder's place stops root too."""
    (folder / "__pycache__").touch()
    nowhere = str(folder / "__pycache__/below")
    assert compute(folder, HOME=nowhere, XDG_CACHE_HOME=nowhere, NUMBA_CACHE_DIR=nowhere) == ["1", "0"]
