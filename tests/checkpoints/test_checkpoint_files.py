"""Files as other programs write them, and damaged ones."""

import json
import os
import pickle
import random
import re
import tracemalloc
import zipfile

import numpy as np
import pytest
from optional_packages import safetensors, torch

import abstract_api as ab
from abstract_api._cli import main
from abstract_api.errors import FormatError, UnsupportedError

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    """A sharded model, as transformers writes it."""
    folder = tmp_path / "model"
    folder.mkdir()
    safetensors.numpy.save_file({"a": np.int8([1]), "b": np.int8([2])}, folder / FIRST)
    safetensors.numpy.save_file({"c": np.int8([3])}, folder / SECOND)
    write_index(folder, {"a": FIRST, "b": FIRST, "c": SECOND})
    (folder / "config.json").write_text("{}")
    (folder / "training_args.bin").write_bytes(pickle.dumps({}))
    return folder


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def by_hand(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, end, shape=None, dtype="U8"):
    shape = [end - start] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def loaded(path):
    return {name: x.tolist() for name, x in ab.load(path).items()}


def refused(path, fault, culprit=None, error=FormatError):
    with pytest.raises(
        error, match=f"^cannot load {re.escape(repr(str(culprit or path)))}: .*{fault}"
    ):
        ab.load(path)


def test_a_hugging_face_folder_or_its_index(folder):
    assert loaded(folder) == loaded(folder / INDEX) == {"a": [1], "b": [2], "c": [3]}
    assert loaded(folder / SECOND) == {"c": [3]}


def test_a_relative_path(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert loaded(".") == loaded(INDEX) == {"a": [1], "b": [2], "c": [3]}
    ab.save("other.safetensors", [1, 2], max_shard_bytes=1)
    assert loaded("other.safetensors") == {"0": 1, "1": 2}


def test_the_hubs_cache_whose_files_are_links(folder, tmp_path):
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(tmp_path / f"blob{number}")
        file.symlink_to(f"../blob{number}")
    assert loaded(folder) == loaded(folder / INDEX) == {"a": [1], "b": [2], "c": [3]}


def test_only_what_the_index_lists_counts(folder):
    stale = {"a": np.int8([9]), "old": np.int8([9])}
    safetensors.numpy.save_file(stale, folder / "model-00001-of-00003.safetensors")
    safetensors.numpy.save_file({**stale, "c": np.int8([3])}, folder / SECOND)
    (folder / "model-00003-of-00003.safetensors").write_bytes(b"cut")
    assert loaded(folder) == {"a": [1], "b": [2], "c": [3]}


def test_a_single_file_hides_an_index_unless_that_is_named(folder):
    safetensors.numpy.save_file({"new": np.int8([7])}, folder / "model.safetensors")
    assert loaded(folder) == {"new": [7]}
    assert list(loaded(folder / INDEX)) == ["a", "b", "c"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved(folder, encoding):
    text = json.dumps(json.loads((folder / INDEX).read_text()), indent=2)
    (folder / INDEX).write_text(text, encoding=encoding, newline="\r\n")
    assert loaded(folder) == {"a": [1], "b": [2], "c": [3]}


def test_a_folder_with_one_checkpoint_of_another_name(folder):
    (folder / INDEX).rename(folder / "diffusion_pytorch_model.safetensors.index.json")
    (folder / "._resource_fork.safetensors").write_bytes(b"")
    assert list(loaded(folder)) == ["a", "b", "c"]
    safetensors.numpy.save_file({}, folder / "adapter_model.safetensors")
    refused(folder, "several checkpoints.*adapter_model.*diffusion_pytorch_model")


def test_what_is_not_there(folder, tmp_path):
    for name in ("nothing", "nothing.safetensors"):
        with pytest.raises(FileNotFoundError) as caught:
            ab.load(tmp_path / name)
        assert caught.value.filename == str(tmp_path / name)
    refused(tmp_path, r"no \.safetensors or \.npz file")
    (folder / INDEX).unlink()
    refused(folder, f"shards, such as '{FIRST}', but no {INDEX}")


def test_every_missing_shard_is_named(folder):
    (folder / FIRST).unlink()
    (folder / SECOND).unlink()
    refused(folder, f"missing: '{FIRST}', '{SECOND}'", folder / INDEX)


def test_a_cut_shard_is_named(folder):
    os.truncate(folder / SECOND, (folder / SECOND).stat().st_size - 1)
    refused(folder, "cut short", folder / SECOND)


def test_every_tensor_that_its_shard_lacks_is_named(folder):
    write_index(folder, {"a": SECOND, "b": FIRST, "c": FIRST})
    refused(folder, f"'a' in '{SECOND}', 'c' in '{FIRST}'", folder / INDEX)


@pytest.mark.parametrize(
    "shard", ["../{name}", "x/../../{name}", "..\\{name}", "{path}", "C:{name}", "file://{path}"]
)
def test_an_index_cannot_point_outside_its_folder(folder, path, shard):
    safetensors.numpy.save_file({"a": np.int8([9])}, path)
    write_index(folder, {"a": shard.format(name=path.name, path=path)})
    refused(folder, "outside the index's folder", folder / INDEX)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "not valid JSON"),
        ('{"weight_map": {"a": "x"', "not valid JSON"),
        ("[]", "should be a JSON object"),
        ('{"model_type": "gpt2"}', 'no "weight_map"'),
        ('{"weight_map": {"a": 1}}', "should be a file's name, not 1"),
        ('{"weight_map": {"a": ""}}', "should be a file's name"),
        ('{"weight_map": {"a": "\\u0000"}}', "should be a file's name"),
        ('{"weight_map": {"a": "x", "a": "y"}}', "'a' more than once"),
    ],
)
def test_a_malformed_index(folder, text, fault):
    (folder / INDEX).write_text(text)
    refused(folder, fault, folder / INDEX)


@pytest.mark.parametrize("padding", range(4))
def test_misaligned_data_loads_aligned(path, device, padding):
    header = json.dumps({"flags": entry(0, 3, dtype="BOOL"), "x": entry(3, 19, [2], "F64")})
    data = b"\0\1\2" + np.array([1.5, -2], "<f8").tobytes()
    path.write_bytes(by_hand(header.encode() + b" " * padding, data))
    tensors = ab.load(path)
    assert tensors["x"].tolist() == [1.5, -2]
    assert np.asarray(tensors["x"]).flags.aligned
    assert np.asarray(tensors["flags"]).view(np.uint8).tolist() == [0, 1, 1]


def test_a_header_whose_length_looks_like_a_pickle(path):
    path.write_bytes(by_hand(json.dumps({"x": entry(0, 1)}).encode().ljust(0x0280), b"\7"))
    assert path.read_bytes().startswith(pickle.dumps(None, 2)[:2])
    assert loaded(path) == {"x": [7]}


def test_weights_that_torch_tied(path):
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    safetensors.torch.save_model(model, str(path))
    w = ab.zeros((3, 2))
    first, second = ab.load(path, like=[{"weight": w}, {"weight": w}])
    assert first["weight"] is second["weight"]
    assert second["weight"].tolist() == model[1].weight.tolist()


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"<!DOCTYPE html><html>", "not a safetensors file: it starts with b'<!DOCTYP'"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (by_hand(b"{nonsense"), "not valid JSON"),
        (by_hand(b'{"\xff": 1}'), "not valid JSON"),
        (by_hand(b'{"a":' * 100_000), "not valid JSON"),
        (by_hand([]), "should be a JSON object"),
        (by_hand(b'{"a": 1, "a": 2}'), "'a' more than once"),
        (by_hand({"__metadata__": {"a": 1}}), "should map names to strings"),
        (by_hand({"__metadata__": {"abstract_api": '{"tied": 1}'}}), "should map names"),
        (by_hand({"a": 1}), "'a' should have a dtype"),
        (by_hand({"a": entry(0, 1, [-1, -1])}, b"x"), "'a' should have"),
        (by_hand({"a": entry(0, 1, [1.0])}, b"x"), "'a' should have"),
        (by_hand({"a": entry(0, 1, [True])}, b"x"), "'a' should have"),
        (by_hand({"a": entry(-1, 0)}), "'a' should have"),
        (by_hand({"a": entry(0, 1, [1] * 33)}, b"x"), "at most 32 dimensions"),
        (by_hand({"a": entry(0, 0, [0, 2**62, 2**62])}), "too large"),
        (by_hand({"a": entry(0, 4, [2], "F32")}, b"xxxx"), "of 8 bytes, but its offsets"),
        (by_hand({"a": entry(1, 0, [1])}, b"x"), "its offsets are 1 and 0"),
        (by_hand({"a": entry(0, 2**60)}, b"x"), "cut short.*'a' ends at"),
        (by_hand({"a": entry(0, 2), "b": entry(1, 3)}, b"xxx"), "'a' and 'b' overlap"),
        (by_hand({"a": entry(0, 2), "b": entry(0, 2)}, b"xx"), "'a' and 'b' overlap"),
        (by_hand({"a": entry(1, 2)}, b"xx"), "before 'a' belong to no tensor"),
        (by_hand({"a": entry(0, 1)}, b"xxx"), "last 2 bytes belong to no tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file(path, data, fault):
    path.write_bytes(data)
    refused(path, fault)


def test_a_dtype_that_tensors_do_not_have(path):
    safetensors.torch.save_file({"w": torch.zeros(2, dtype=torch.float8_e4m3fn)}, path)
    refused(path, "'w' has the dtype 'F8_E4M3'", error=UnsupportedError)


@pytest.fixture(params=["model.safetensors", "plain.npz", "compressed.npz"])
def sound(request, tmp_path):
    file, arrays = tmp_path / request.param, {"a": np.arange(3), "b": np.float32([1, 2])}
    if file.suffix == ".npz":
        (np.savez if file.stem == "plain" else np.savez_compressed)(file, **arrays)
    else:
        safetensors.numpy.save_file(arrays, file)
    return file


def test_a_file_that_is_cut_anywhere(sound):
    for size in reversed(range(sound.stat().st_size)):
        os.truncate(sound, size)
        refused(sound, "cut short")


def test_a_file_that_is_cut_while_it_is_open(path):
    ab.save(path, {"x": ab.ones(4)})
    with ab.CheckpointReader(path) as reader:
        os.truncate(path, path.stat().st_size - 1)
        with pytest.raises(FormatError, match=r"model\.safetensors.*cut short"):
            reader.read("x")


def test_random_damage_raises_nothing_but_our_errors(sound):
    rng, data, messages = random.Random(0), sound.read_bytes(), []
    for _ in range(200):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        sound.write_bytes(damaged)
        try:
            ab.load(sound)
        except (FormatError, UnsupportedError) as error:
            messages.append(str(error))
    assert len(messages) > 60
    assert all(sound.name in message for message in messages)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, device, save):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    arrays = {
        "f": x.T,
        "big": x.astype(">i2"),
        "a/é": np.True_,
        "empty": x[:0],
        "z": np.array([1j]),
    }
    save(tmp_path / "weights.npz", **arrays)
    assert loaded(tmp_path / "weights.npz") == {name: x.tolist() for name, x in arrays.items()}
    assert ab.CheckpointReader(tmp_path).specs["big"] == ab.TensorSpec((2, 3), ab.int16)


def test_npy(tmp_path, device):
    x, file = np.arange(6, dtype=np.float32).reshape(2, 3), tmp_path / "x.npy"
    for array in (x, x.T, x.astype(">i2").T, np.True_, x[:0], np.array([1j])):
        np.save(file, array)
        assert loaded(file) == {"": array.tolist()}
        assert ab.load(file, like=ab.asarray(array)).tolist() == array.tolist()
    data = file.read_bytes()
    for size in range(len(data)):
        file.write_bytes(data[:size])
        refused(file, "cut short|but has")
    file.write_bytes(data * 2)
    refused(file, "of 16 bytes, but has 160")
    np.save(file, np.array(["a"]))
    refused(file, "not a dtype of tensors", error=UnsupportedError)


@pytest.mark.parametrize("kind", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_float8_loads_with_cast(tmp_path, device, kind):
    every = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{kind}"))
    safetensors.torch.save_file({"w": every, "scale": torch.ones(1)}, tmp_path / FIRST)
    write_index(tmp_path, {"w": FIRST, "scale": FIRST})
    refused(tmp_path, "cast=True", error=UnsupportedError)
    for like in (None, {"w": ab.TensorSpec((256,), ab.bfloat16)}):
        w = ab.load(tmp_path, like, cast=True, strict=like is None)["w"]
        assert w.dtype is (ab.bfloat16 if like else ab.float32)
        np.testing.assert_array_equal(ab.astype(w, ab.float32), every.float())
    with pytest.raises(FormatError, match=r"int32\[256\] in `like`"):
        ab.load(tmp_path, {"w": ab.TensorSpec((256,), ab.int32)}, cast=True, strict=False)


def test_zips_that_hold_something_else(tmp_path):
    file = tmp_path / "x.npz"
    np.savez(file, words=np.array(["a"]))
    refused(file, "'words': ", error=UnsupportedError)
    ab.trace(ab.tanh, ab.TensorSpec(())).save(file)
    refused(file, "ab.load_function")
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "")
    refused(file, "it holds 'notes.txt'")
    with zipfile.ZipFile(file, "w") as archive, archive.open("x.npy", "w") as stream:
        header = {"descr": "|u1", "fortran_order": False, "shape": (2**50,)}
        np.lib.format.write_array_header_1_0(stream, header)
    refused(file, "but has 0")


class Marks:
    """Unpickling one makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("pytorch_model.bin", lambda x, file: torch.save(x, file)),
        ("old.pt", lambda x, file: torch.save(x, file, _use_new_zipfile_serialization=False)),
        ("renamed.safetensors", lambda x, file: torch.save(x, file)),
        ("state.dat", lambda x, file: file.write_bytes(pickle.dumps(x))),
        ("state.pkl", lambda x, file: file.write_bytes(pickle.dumps(x, 0))),
        ("objects.npy", lambda x, file: np.save(file, np.array(x))),
        ("objects.npz", lambda x, file: np.savez(file, x=np.array(x))),
    ],
)
def test_a_pickle_is_refused_unread_with_how_to_convert_it(tmp_path, name, write):
    write([Marks(tmp_path / "ran")], tmp_path / name)
    refused(tmp_path / name, r"pickle.*ab\.save")
    assert not (tmp_path / "ran").exists()


def test_a_folder_of_pickles_is_refused_and_the_advice_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.BatchNorm1d(2)
    torch.save(model.state_dict(), "pytorch_model.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text("{}")
    refused("pytorch_model.bin.index.json", "pickle")
    with pytest.raises(FormatError, match=r"pytorch_model\.bin") as caught:
        ab.load(tmp_path)
    advice = str(caught.value).partition("Convert it once: ")[2]
    exec(advice, {"ab": ab, "torch": torch, "path": "pytorch_model.bin"})
    assert loaded(tmp_path) == {name: x.tolist() for name, x in model.state_dict().items()}


@pytest.mark.parametrize("name", ["x.safetensors", "x.npz"])
def test_a_load_holds_one_copy_and_the_reader_none(tmp_path, device, name):
    x, file = np.ones(2**21, np.float32), tmp_path / name
    np.savez(file, x=x) if name == "x.npz" else ab.save(file, {"x": x})
    ab.load(file)
    tracemalloc.start()
    try:
        ab.CheckpointReader(file).close()
        listing = tracemalloc.get_traced_memory()[1]
        ab.load(file)
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert listing < 0.02 * x.nbytes
    assert x.nbytes <= loading < 1.3 * x.nbytes


@pytest.mark.parametrize("name", [FIRST, INDEX, "x.npz"])
def test_a_dtype_that_tensors_do_not_have_blocks_no_other_tensor(tmp_path, capsys, name):
    odd = torch.zeros(2, dtype=torch.float8_e4m3fn)
    safetensors.torch.save_file({"a": torch.ones(1), "odd": odd}, tmp_path / FIRST)
    write_index(tmp_path, {"a": FIRST, "odd": FIRST})
    np.savez(tmp_path / "x.npz", a=np.float32([1]), odd=np.array(["word"]))
    file, spec = tmp_path / name, ab.TensorSpec((1,))
    for like in (None, {"a": spec}):
        assert ab.tree.map(ab.Tensor.tolist, ab.load(file, like, strict=False)) == {"a": [1]}
        with pytest.raises(UnsupportedError, match=r"'odd'.*strict=False"):
            ab.load(file, like)
    with pytest.raises(UnsupportedError, match="'odd'"):
        ab.load(file, {"odd": spec}, strict=False)
    with ab.CheckpointReader(file) as reader:
        assert reader.specs == {"a": spec}
        with pytest.raises(UnsupportedError, match="'odd'"):
            reader.read("odd")
    assert main(["inspect", str(file)]) == 0
    assert "  a: float32[1]\nunreadable: 1\n  'odd'" in capsys.readouterr().out
