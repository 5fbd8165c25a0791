import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab

PLUGIN = """
import functools
import numpy as np
from abstract_api.backend import Backend, EagerContext, KernelTable, hookimpl

ABSTRACT_API_VERSION = {version}
kernels = KernelTable()
kernels.add({{"add": {add}}})

class Acme(EagerContext):
    from_numpy = to_numpy = staticmethod(np.asarray)

@hookimpl
def abstract_api_backends():
    return [Backend({name!r}, functools.cache(lambda device: {create}))]
"""


def plugin(name, version=1, add="np.add", create="Acme('acme', kernels)"):
    return PLUGIN.format(name=name, version=version, add=add, create=create)


def test_bad_plugins_are_listed_with_the_reason_and_harm_no_other(install, python):
    install("acme", plugin("acme"))
    install("broken", "raise RuntimeError('no [/driver] found')")
    install("exits", "raise SystemExit('bye')")
    install("future", plugin("future", version=99))
    install("copycat", plugin("numpy") + "@hookimpl\ndef abstract_api_tracer(device): 1 / 0")
    install("typo", plugin("typo").replace("def abstract_api_backends", "def abstract_api_backend"))
    install("hook", plugin("hook").replace("return [", "return [1 / 0, "))
    install("late", plugin("late", create="1 / 0").replace("))]", "), adopt=lambda x: 1 / 0)]"))
    install("unmarked", plugin("unmarked").replace("@hookimpl", ""))
    program = """if True:
        import array, json, abstract_api as ab
        for name in ("numpy", "acme"):
            x = ab.asarray(array.array('l', [1, 2]), device=name)
            assert ab.jit(lambda x: x + x)(x).tolist() == [2, 4] and x.device.name == name
        print(json.dumps([(b.name, b.available, b.reason) for b in ab.backends()]))"""
    listed = json.loads(python("-c", program))
    optional = "dask", "jax", "mlx", "torch"
    listed = [entry for entry in listed if entry[0] not in optional]
    assert [name for name, available, _ in listed if available] == ["acme", "graph", "numpy"]
    reasons = {name: reason for name, available, reason in listed if not available}
    assert reasons.keys() == {
        "broken",
        "exits",
        "future",
        "numpy",
        "typo",
        "hook",
        "late",
        "unmarked",
    }
    assert reasons["broken"] == "RuntimeError: no [/driver] found"
    assert "99" in reasons["future"]
    assert "taken by abstract-tensor-api" in reasons["numpy"]
    assert "abstract_api_backend" in reasons["typo"]
    assert "no [/driver] found" in python("-m", "abstract_api", "backends")
    assert "no [/driver] found" in python("-m", "abstract_api", "conformance", "broken", status=2)


def test_the_conformance_command_exits_with_0_on_a_pass_and_1_on_a_failure(
    install, python, tmp_path
):
    install("right", plugin("right"))
    install("wrong", plugin("wrong", add="np.subtract"))
    command = "-m", "abstract_api", "conformance", "-k", "add-int32 and not (scatter or vmap)"
    assert "4 passed, 0 failed" in python(*command, "right")
    assert "FAILED add-int32-eager" in python(*command, "wrong", "--json", "out.json", status=1)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["passed"], report["failed"], len(report["checks"])) == (0, 4, 4)
    assert "no check matches" in python(*command, "right", "-k", "nothing", status=2)


def test_malformed_metadata_is_listed_and_harms_no_other(install, python, tmp_path):
    install("garbled", "")
    (tmp_path / "aa_garbled-1.0.dist-info/entry_points.txt").write_text("[abstract_api]\noops\n")
    listing = python("-m", "abstract_api", "backends")
    assert re.search(r"aa-garbled +no .*malformed", listing)
    assert re.search(r"numpy +yes", listing)


def test_a_missing_kernel_is_refused_by_name(install, python):
    install("acme", plugin("acme"))
    program = "import abstract_api as ab; ab.exp(ab.asarray(1.0, device='acme'))"
    assert "UnsupportedError: exp on float32: acme has no kernel" in python("-c", program, status=1)


def test_without_torch_everything_else_works(python):
    program = """if True:
        import sys; sys.modules["torch"] = None
        import abstract_api as ab
        print(ab.jit(ab.grad(lambda x: x * x))(ab.asarray(3.0)).item())
        print([(b.name, b.reason) for b in ab.backends() if not b.available])"""
    output = python("-c", program)
    assert output.startswith("6.0\n[('torch', 'torch is not installed")


def test_nothing_heavy_is_imported_until_it_is_used(python):
    program = """if True:
        import sys, abstract_api as ab
        def loaded(names): return [name for name in names.split() if name in sys.modules]
        print(loaded("abstract_numpy abstract_graph abstract_torch"))
        ab.ones(2) + 1
        print(loaded("torch scipy optree rich ml_dtypes mpmath pytest"))"""
    assert python("-c", program) == "[]\n[]\n"


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("nmupy", "Did you mean 'numpy'"),
        ("", "graph, .*numpy, torch"),
        ("torch:tpu", "cuda:N"),
        ("numpy:cuda", "CPU"),
        ("torch:cuda:99", "not available"),
        (None, "a device is"),
    ],
)
def test_an_unknown_backend_or_device_is_refused(name, phrase):
    with pytest.raises(ab.errors.BackendError, match=phrase):
        ab.context(name)


def test_cuda_is_used_if_there_and_never_fallen_back_from(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert ab.context("torch") is ab.context("torch:cpu")
    with pytest.raises(ab.errors.BackendError, match="0 CUDA devices"):
        ab.context("torch:cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert ab.context("torch") is ab.context("torch:cuda") is ab.context("torch:cuda:1")


def test_the_default_backend_comes_from_the_environment(monkeypatch):
    assert ab.zeros(1).device.name == "numpy"
    monkeypatch.setenv("ABSTRACT_API_BACKEND", "torch:cpu")
    assert ab.zeros(1).device.name == "torch:cpu"
    monkeypatch.setenv("ABSTRACT_API_BACKEND", "nope")
    with pytest.raises(ab.errors.BackendError, match="ABSTRACT_API_BACKEND"):
        ab.zeros(1)


def test_ops_run_where_their_operands_live():
    a, b = ab.ones(2, device="numpy"), ab.ones(2, device="torch:cpu")
    with b.device:
        assert (a + np.ones(2)).device is (a * 2).device is a.device
        with a.device, b.device, a.device:
            assert ab.ones(1).device is a.device
        assert ab.ones(1).device is b.device
    assert (np.ones(2) + b).device is b.device
    with pytest.raises(ab.errors.BackendError, match=r"torch:cpu.*numpy.*to_device"):
        a + b


def test_threads_do_not_share_a_placement_or_a_transform():
    f = ab.jit(ab.grad(lambda x: ab.sum(x * x * ab.ones(3))))

    def work(i):
        with ab.context(["numpy", "torch:cpu"][i % 2]) as context:
            results = [f(ab.full(3, float(i))) for _ in range(20)]
        return all(y.device is context and y.tolist() == [2 * i] * 3 for y in results)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(32)))
