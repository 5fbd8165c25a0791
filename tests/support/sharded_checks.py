"""What test_sharded_processes.py runs on each of four ranks, in this order and in one launch."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from sharded_model import ADAMW, assert_same, make, train, unsharded_run

import abstract_api as ab
from abstract_api import distributed as d, errors
from abstract_api._checkpoints.formats import safetensors_format

RANK = int(os.environ.get("RANK", 0))


def feed(device, group=None):
    return lambda batch: ab.to_device(d.shard(batch, group=group), device)


def four_ranks_match_one_process(folder):
    expected = unsharded_run(10)
    run = train(d.shard_model(partial(make, "torch:cpu")), None, range(10), feed("torch:cpu"))
    assert_same(run, expected)
    half = train(d.shard_model(make), None, range(5), feed("numpy"), transform=lambda f: f)
    d.save(folder / "half", half)
    assert len(list((folder / "half").glob("*.safetensors"))) == 4
    return run, expected


def two_pairs_resume_it_and_save_one_copy(folder, expected):
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][RANK // 2]
    model = d.shard_model(ab.infer_shapes(make), group=pair)
    like = model, ab.infer_shapes(ADAMW.init, model)
    run = train(*ab.load(folder / "half", like=like), range(5, 10), feed("numpy", pair))
    assert_same(run, expected)
    d.save(folder / "pairs", run)
    assert len(list((folder / "pairs").glob("*.safetensors"))) == 2
    assert_same(ab.load(folder / "pairs", like=expected), expected)
    with pytest.raises(errors.FormatError, match="All ranks of the model must take part"):
        d.save(folder / f"some{RANK // 2}", d.shard_model(make()), group=pair)


def ranks_that_call_different_experts_are_refused():
    keys = ab.random.split(ab.random.key(0), 2)
    experts = d.shard_model(ab.nn.Sequential(*(ab.nn.Linear(3, 3, key=key) for key in keys)))
    with pytest.raises(errors.BackendError, match=r"(?s)'0\.weight'.*'1\.weight'"):
        experts[RANK % 2](ab.ones(3))
    apply = ab.jit(lambda layer, x: layer(x))
    apply(experts[0], ab.ones(3))
    with pytest.raises(errors.BackendError, match=r"(?s)'0\.weight'.*'1\.weight'"):
        apply(experts[RANK % 2], ab.ones(3))
    with pytest.raises(errors.BackendError, match=r"(?s)'0\.weight'.*'1\.weight'"):
        d.gather_model(experts[RANK % 2])


def a_failure_on_one_rank_reaches_all(folder, run, expected):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    zeros = ab.tree.map(ab.zeros_like, run)
    d.save(folder / "last", run)
    files = sorted((folder / "last").iterdir())
    with pytest.MonkeyPatch.context() as patch:
        if RANK == 2:
            patch.setattr(safetensors_format, "write", full)
        with pytest.raises(OSError, match="No space"):
            d.save(folder / "last", zeros)
    with pytest.raises(errors.FormatError, match="see the same folder"):
        d.save(folder / ("pairs" if RANK == 3 else "last"), zeros)
    with pytest.raises(errors.BackendError, match="save"):
        d.save(folder / "last", zeros if RANK else zeros[0])
    with pytest.raises(errors.ArgumentError, match="one rank's slice"):
        d.save(folder / "last", [x * 2 for x in ab.tree.leaves(run[0])])
    assert sorted((folder / "last").iterdir()) == files
    assert_same(ab.load(folder / "last", like=run), expected)


def a_rank_is_killed_in_a_save(folder, run):
    def dying(file, *arguments):
        file.write(b"half")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    if RANK == 1:
        safetensors_format.write = dying
    with pytest.raises(errors.WaitError, match="save"):
        d.save(folder / "last", ab.tree.map(ab.zeros_like, run))


def main(folder):
    d.init(timeout=120)
    run, expected = four_ranks_match_one_process(folder)
    two_pairs_resume_it_and_save_one_copy(folder, expected)
    ranks_that_call_different_experts_are_refused()
    a_failure_on_one_rank_reaches_all(folder, run, expected)
    a_rank_is_killed_in_a_save(folder, run)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
