"""Sharded training on real processes, on loopback. Each launch is slow, so there are few."""

import runpy
import signal
from pathlib import Path

import numpy as np
import pytest
from sharded_model import assert_same, unsharded_run

import abstract_api as ab

pytestmark = pytest.mark.sharded
TESTS = Path(__file__).parents[1]
EXAMPLE = str(TESTS.parent / "examples" / "sharded_training.py")


def test_four_ranks_pass_every_check_and_lose_nothing_when_one_is_killed(tmp_path):
    import loopback

    with loopback.ranks(4, TESTS / "support" / "sharded_checks.py", tmp_path) as processes:
        for rank, process in enumerate(processes):
            loopback.finish(process, -signal.SIGKILL if rank == 1 else 0)
    expected = unsharded_run(10)
    assert_same(ab.load(tmp_path / "last", like=expected), expected)
    ab.save(tmp_path / "last", expected)  # It clears away what the killed save left.
    assert [path.name for path in (tmp_path / "last").iterdir()] == ["model.safetensors"]


def test_the_example_on_two_ranks_matches_one_unsharded_process(tmp_path, monkeypatch):
    import loopback

    with loopback.ranks(
        2, EXAMPLE, "torch", "--steps", 20, "--checkpoint", tmp_path / "two"
    ) as two:
        assert "on 2 ranks" in "".join(map(loopback.finish, two))
    monkeypatch.setattr(ab.distributed, "shard_model", lambda make: make())
    runpy.run_path(EXAMPLE)["train"]("torch", 20, tmp_path / "one")
    found, expected = ab.load(tmp_path / "two"), ab.load(tmp_path / "one")
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-5, err_msg=name)


def test_the_step_agrees_with_fsdp():
    from harness.turns import checked_contestants
    from workloads.distributed import sharded
    from workloads.training import transformer

    assert checked_contestants(next(sharded.rows(transformer.TINY)))
