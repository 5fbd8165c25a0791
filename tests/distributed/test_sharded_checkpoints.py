"""Checkpoints whose tensors are in pieces."""

import json
import shutil
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sharded_model import ADAMW, assert_same, make, train, unsharded_run

import abstract_api as ab
from abstract_api import distributed as d, errors
from abstract_api._checkpoints.describe import describe_checkpoint
from abstract_api._checkpoints.formats import safetensors_format

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_sliced_v1"
INDEX, KEY = "model.safetensors.index.json", "abstract_api.sliced"
TWO, THREE = ab.parallel(["numpy"] * 2), ab.parallel(["numpy"] * 3)


def layer():
    return ab.nn.Linear(5, 1, key=ab.random.key(0))


def test_a_run_resumes_on_another_number_of_ranks_and_on_one_device(tmp_path):
    eagerly = partial(train, transform=lambda f: f)
    run = eagerly(d.shard_model(make(), group=THREE), None, [0], partial(d.shard, group=THREE))
    d.save(tmp_path, run, metadata={"data": "noise"}, max_shard_bytes=2000)
    after_one, after_two = (unsharded_run(n, transform=lambda f: f) for n in (1, 2))
    assert_same(ab.load(tmp_path, like=after_one), after_one)

    model = d.shard_model(make(), group=TWO)
    resumed = ab.load(tmp_path, like=(model, ADAMW.init(model)))
    assert_same(eagerly(*resumed, [1], partial(d.shard, group=TWO)), after_two)

    ab.save(tmp_path / "whole", after_one, metadata={"data": "noise"})
    found, expected = (list(describe_checkpoint(str(x))) for x in (tmp_path, tmp_path / "whole"))
    assert found[1:] == expected[1:]


def test_a_model_of_specs_loads_in_slices_from_an_ordinary_checkpoint(tmp_path):
    ab.save(tmp_path, make())
    like = d.shard_model(ab.infer_shapes(make), group=THREE)
    assert_same(ab.load(tmp_path, like=like), make(), atol=0)
    halved = ab.load(tmp_path, like=like.astype(ab.float16), cast=True)
    assert_same(halved, make().astype(ab.float16), atol=0)


def test_shapes_are_compared_whole(tmp_path):
    d.save(tmp_path, d.shard_model(layer(), group=THREE))
    like = d.shard_model(ab.nn.Linear(6, 1, key=ab.random.key(0)), group=THREE)
    with pytest.raises(errors.FormatError, match=r"float32\[1, 5\] in the checkpoint.*\[1, 6\]"):
        ab.load(tmp_path, like=like)


def test_each_form_replaces_the_other_and_a_failed_save_neither(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    sharded = d.shard_model(layer(), group=TWO)
    for tree, files in (sharded, 2), (sharded, 2), (layer(), 1), (sharded, 2):
        d.save(tmp_path, tree)
        with monkeypatch.context() as patch:
            patch.setattr(safetensors_format, "write", full)
            with pytest.raises(OSError, match="No space"):
                d.save(tmp_path, ab.tree.map(ab.zeros_like, sharded))
        assert len(list(tmp_path.iterdir())) == files
        assert_same(ab.load(tmp_path, like=layer()), layer(), atol=0)


def test_the_first_version_of_the_format_opens():
    with ab.CheckpointReader(FIXTURE) as reader:
        found = {name: reader.read(name).tolist() for name in reader.specs}
    weight = np.arange(10).reshape(2, 5).tolist()
    assert found == {"model.weight": weight, "model.bias": [-1, -2], "step": 7}
    # Without this key, earlier releases and transformers refuse the index.
    assert "weight_map" not in json.loads((FIXTURE / INDEX).read_text())


def last_file(body):
    return max(body["files"], key=lambda name: name.split("-")[2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body: body.update(version=2), "later release"),
        (lambda body: body.pop("files"), "needs a version, files and shapes"),
        (lambda body: body["shapes"].update({"model.bias": [-2]}), "needs a version"),
        (lambda body: body["shapes"].update({"model.bias": [10**15]}), "model.bias"),
        (lambda body: body["shapes"].update({"model.bias": [3]}), "pieces have 2 elements"),
        (lambda body: body["shapes"].update(other=[1]), "no file has a piece of 'other'"),
        (lambda body: body["shapes"].update(step=[]), "stored more than once"),
        (lambda body: body["files"].pop(last_file(body)), "pieces have 8 elements"),
        (lambda body: body["files"].pop(list(body["files"])[1]), "does not continue"),
        (lambda body: body["files"].update({last_file(body): "0"}), "from another save"),
        (lambda body: body["files"].update({"gone": "0"}), "shards are missing"),
        (lambda body: body["files"].update({"../x": "0"}), "outside the index's folder"),
    ],
)
def test_a_malformed_index_is_refused(tmp_path, change, message):
    index = shutil.copytree(FIXTURE, tmp_path / "copy") / INDEX
    body = json.loads(index.read_text())[KEY]
    change(body)
    checksum = f"{zlib.crc32(json.dumps(body, sort_keys=True).encode()):08x}"
    index.write_text(json.dumps({KEY: body, "abstract_api.crc32": checksum}))
    with pytest.raises(errors.FormatError, match=message):
        ab.load(index)


def test_damage_to_a_piece_or_to_a_shape_is_caught(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    (piece,) = folder.glob("*-00003-of-*")
    piece.write_bytes(piece.read_bytes()[:-1] + b"\x01")
    with pytest.raises(
        errors.FormatError, match=r"model.weight\[8:10\]' does not match its checksum"
    ):
        ab.load(folder)
    (folder / INDEX).write_text((folder / INDEX).read_text().replace("[2, 5]", "[5, 2]"))
    with pytest.raises(errors.FormatError, match="index does not match its checksum"):
        ab.CheckpointReader(folder)


@pytest.mark.parametrize("save", [ab.save, d.save])
@pytest.mark.parametrize(
    "stray",
    [
        lambda m: {**m.named_parameters(), "step": 1},
        lambda m: {k: x for k, x in ab.nn.partition(m)[0].items() if k == "weight"},
        lambda m: (ab.tree.leaves(m), m),
        lambda m: {"running_mean": [0.9 * x for x in ab.tree.leaves(m)]},
    ],
)
def test_slices_that_have_lost_their_marks_are_not_saved_as_whole(tmp_path, save, stray):
    with pytest.raises(errors.ArgumentError, match="one rank's slice"):
        save(tmp_path, stray(d.shard_model(layer(), group=THREE)))
    assert not list(tmp_path.iterdir())


def test_a_vector_as_long_as_a_slice_is_saved_whole(tmp_path):
    losses = THREE.pack([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    d.save(tmp_path, {"model": d.shard_model(layer(), group=THREE), "losses": losses})
    assert ab.load(tmp_path)["losses"].tolist() == [1, 2]


def test_some_parameters_are_saved_by_deleting_the_others(tmp_path):
    named = d.shard_model(layer(), group=THREE).named_parameters()
    del named["bias"]
    d.save(tmp_path, named)
    assert_same(ab.load(tmp_path), {"weight": layer().weight}, atol=0)
