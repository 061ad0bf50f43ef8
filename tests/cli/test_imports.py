import sys

from support import COLD, INPUTS, execute


def test_what_each_command_may_import(run):
    script = f"""
import sys
from dgl_dgcnhn.cli import main
try:
    main(["--help"])
except SystemExit:
    pass
assert main(["inspect", {str(INPUTS / "clean.csv")!r}]) == 0 and "torch" not in sys.modules
assert main(["recommend", {str(run)!r}, "--user", "u1"]) == main(["recommend", {str(run)!r}, "--history", "i1"]) == 0
assert "dgl" not in sys.modules and "numba" not in sys.modules
"""
    assert execute([sys.executable, "-c", script], env=COLD).stderr == ""
