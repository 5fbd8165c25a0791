"""Real processes on loopback. Each launch pays for importing torch, so there are few."""

import json
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import loopback
import numpy as np
import pytest
import rank_checks
import torch

import abstract_api as ab

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE = str(EXAMPLES / "data_parallel.py")


def test_three_ranks_pass_every_check(tmp_path):
    with loopback.ranks(3, rank_checks.__file__, tmp_path) as (first, _hung, last):
        outputs = [loopback.finish(first), loopback.finish(last)]
    reports = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("outcomes*"))]
    failures = [text for report in reports for text in report.values() if text != "passed"]
    assert not failures, "\n".join(failures)
    assert list(map(len, reports)) == [len(rank_checks.CHECKS)] * 3
    assert "Traceback" not in "".join(outputs)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return runpy.run_path(EXAMPLE)


def assert_same_run(found, expected):
    found, expected = ab.load(found), ab.load(expected)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-5, err_msg=name)


def test_one_process_trains_as_torch_does(example, tmp_path):
    example["train"]("numpy", 40, tmp_path, 40)
    params = ab.tree.map(lambda p: torch.tensor(p, requires_grad=True), example["initial_params"]())
    optimizer = torch.optim.SGD(ab.tree.leaves(params), 0.05, momentum=0.9)
    (first, last), training = params, example["load_data"]()[0]
    for number in range(40):
        images, labels = map(torch.tensor, example["batch_at"](number, *training))
        logits = torch.tanh(images @ first["w"] + first["b"]) @ last["w"] + last["b"]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
    saved = ab.load(tmp_path)
    for name, value in zip(ab.tree.names(params), ab.tree.leaves(params), strict=True):
        np.testing.assert_allclose(saved[f"0.{name}"], value.detach(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("backend", ["numpy", "torch:cpu"])
def test_two_ranks_under_torchrun_match_one_process(example, python, tmp_path, backend):
    torchrun = "-W", "default", loopback.__file__, "--standalone", "--nproc-per-node", "2"
    output = python(*torchrun, EXAMPLE, backend, "--steps", "100", "--checkpoint", "two")
    assert output.count("Starting at step 0, on 2 ranks") == 1
    assert float(output.split("accuracy: ")[1].split("%")[0]) > 90
    example["train"](backend, 100, tmp_path / "one", 100)
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_a_run_resumes_on_three_ranks_after_one_of_two_is_killed(example, tmp_path):
    run = EXAMPLE, "--checkpoint", tmp_path / "run", "--save-every", 5, "--steps"
    # As under torchrun, the second launch finds what the first one left in the store.
    store = loopback.tcp_store("127.0.0.1", 0, is_master=True)
    with loopback.ranks(2, *run, 10**9, store=store) as (survivor, victim):
        assert any(line.startswith("Step 10:") for line in survivor.stdout)
        victim.kill()
        loopback.finish(victim, -signal.SIGKILL)
        error = loopback.finish(survivor, 1).splitlines()[-1]
    assert error.startswith(("WaitError: average_gradients", "WaitError: save"))
    assert "another rank has died" in error

    reached = ab.load(tmp_path / "run")["1.step"].item()
    assert reached >= 10
    with loopback.ranks(3, *run, reached + 20, store=store) as processes:
        first, *others = map(loopback.finish, processes)
    assert f"Starting at step {reached}, on 3 ranks" in first
    assert not any("Step" in output for output in others)
    example["train"]("numpy", reached + 20, tmp_path / "unbroken", 1000)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_store_that_hangs_is_an_error():
    serve = """if True:
        import runpy, sys
        store = runpy.run_path(sys.argv[1])["tcp_store"]("127.0.0.1", 0, is_master=True)
        print(store.port, flush=True)
        input()
    """
    use = """if True:
        import os, signal, sys, pytest, abstract_api as ab
        d = ab.distributed
        d.set_state("x", 1)
        d.init(timeout=0.1)
        os.kill(int(sys.argv[1]), signal.SIGSTOP)
        for call in lambda: d.get_state("x"), lambda: d.set_state("x", 2):
            with pytest.raises(ab.errors.WaitError, match="holds the store hangs"):
                for _ in range(10_000):  # The signal takes a moment.
                    call()
    """
    command = sys.executable, "-c", serve, loopback.__file__
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            store = SimpleNamespace(port=int(server.stdout.readline()))
            with loopback.ranks(1, "-c", use, server.pid, store=store) as (process,):
                assert "Traceback" not in loopback.finish(process)
        finally:
            server.kill()
