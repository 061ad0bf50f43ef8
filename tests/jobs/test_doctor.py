import dgl_dgcnhn


def test_doctor(cli, request):
    findings = dict(line.split(maxsplit=1) for line in cli("doctor", "--set", "runtime.device=cpu").out.splitlines())
    assert findings["kernel"].startswith("fused (Numba), because") and findings["backend"].startswith("gloo")
    assert findings["self-check"].startswith("ok") and findings["dgl"] == dgl_dgcnhn.dgl.__version__
    request.getfixturevalue("wrong_gradient")
    cli("doctor", "--set", "runtime.device=cpu", fails="self-check failed")
