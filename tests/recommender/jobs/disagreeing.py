"""Under torchrun: `disagreeing.py CASES RESULTS`. A case has a call for each rank, which writes its errors."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import dgl_dgcnhn
from dgl_dgcnhn.common.versions import trainer_versions

rank = int(os.environ["RANK"])
errors = {}
for name, calls in json.loads(Path(sys.argv[1]).read_text()).items():
    call = calls[rank]
    command = getattr(dgl_dgcnhn, call.pop("command", "train"))
    with mock.patch.dict(trainer_versions(), call.pop("versions", {})):
        try:
            command(**call)
        except dgl_dgcnhn.UserError as error:
            errors[name] = str(error)
Path(sys.argv[2], f"errors-{rank}.json").write_text(json.dumps(errors))
