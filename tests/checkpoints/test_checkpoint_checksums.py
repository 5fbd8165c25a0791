"""Damage to a checkpoint is noticed, when it is written and when it is read."""

import io
import json
import shutil
import zlib

import numpy as np
import pytest
from optional_packages import safetensors

import abstract_api as ab
from abstract_api.errors import ArgumentError, BackendError, FormatError

KEY = "abstract_api.crc32"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def loaded(path, **options):
    return {k: (x.dtype.name, x.tolist()) for k, x in ab.load(path, **options).items()}


def damaged(file, masks, positions=None):
    """Changes one byte of the file at a time, by each mask that `masks(position)` gives."""
    data = file.read_bytes()
    with open(file, "r+b", buffering=0) as stream:
        for position in positions or range(len(data)):
            for mask in [*masks(position), 0]:
                stream.seek(position)
                stream.write(bytes([data[position] ^ mask]))
                if mask:
                    yield position


def each_bit(position):
    return [1 << bit for bit in range(8)]


def two_bits(position):
    return [1, 2 << position % 7]


def test_every_flipped_bit_of_a_file_is_noticed(path):
    w = np.float32([1, 2])
    ab.save(path, {"w": w, "v": w, "b": True, "s": "x"}, metadata={"k": "v"})
    for _ in damaged(path, each_bit):
        with pytest.raises(FormatError, match=path.name):
            ab.load(path)
    assert ab.load(path)["v"].tolist() == [1, 2]


def test_a_flipped_bit_in_any_byte_of_an_index_or_a_shard_is_noticed(tmp_path):
    ab.save(tmp_path, {"a": np.int8(1), "b": np.int8(2), "c": np.int8(3)}, max_shard_bytes=2)
    for file in (tmp_path / INDEX, next(tmp_path.glob("*00002-of*"))):
        for _ in damaged(file, two_bits):
            with pytest.raises(FormatError):
                ab.load(tmp_path)


def test_the_reader_still_gives_the_tensors_that_are_whole(path, device):
    ab.save(path, {"a": ab.ones(2), "b": ab.ones(2)})
    path.write_bytes(path.read_bytes()[:-1] + b"\x40")
    with ab.CheckpointReader(path) as reader:
        assert reader.read("a").tolist() == [1, 1]
        with pytest.raises(FormatError, match="'b' does not match its checksum"):
            reader.read("b")


def test_the_checksums_are_crc32_in_the_metadata(path):
    ab.save(path, {"a": np.uint8(list(b"123456789"))})
    with safetensors.safe_open(path, "np") as file:
        of_header, of_a = file.metadata()[KEY].split()
    assert of_a == "cbf43926"  # The check value in the catalogue of CRCs.
    rest = path.read_bytes()[:-9].partition(of_header.encode())[2]
    assert int(of_header, 16) == zlib.crc32(rest)


def test_shards_of_two_saves_do_not_mix(tmp_path):
    for name, n in [("old", 1), ("new", 2)]:
        ab.save(tmp_path / name, {"a": n, "b": n}, max_shard_bytes=1)
    old, new = (next((tmp_path / name).glob("*00002-of*")) for name in ("old", "new"))
    shutil.copy(old, new)
    with pytest.raises(FormatError, match=f"does not match '{new.name}'.*another save"):
        ab.load(tmp_path / "new")


@pytest.mark.parametrize("limit", [1, 16])
def test_an_index_that_lost_a_line_is_refused_and_the_advice_works(tmp_path, limit):
    ab.save(tmp_path, {"a": 1, "b": 2, "c": 3}, max_shard_bytes=limit)
    index = json.loads((tmp_path / INDEX).read_text())
    del index["weight_map"]["b"]
    (tmp_path / INDEX).write_text(json.dumps(index))
    with pytest.raises(FormatError, match=f"remove '{KEY}' from the index"):
        ab.load(tmp_path)
    del index[KEY]
    (tmp_path / INDEX).write_text(json.dumps(index))
    assert list(ab.load(tmp_path)) == ["a", "c"]


def test_an_index_may_be_spelled_anew_and_its_shards_renamed(tmp_path):
    ab.save(tmp_path, {"é": 1, "b": 2}, max_shard_bytes=1)
    index = json.loads((tmp_path / INDEX).read_text())
    index["weight_map"] = {
        name: (tmp_path / shard).rename(tmp_path / f"{name}.safetensors").name
        for name, shard in reversed(index["weight_map"].items())
    }
    index["metadata"]["total_size"] = 16.0
    text = json.dumps(index, indent="\t", ensure_ascii=False)
    (tmp_path / INDEX).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert ab.load(tmp_path, {"é": 0, "b": 0}) == {"é": 1, "b": 2}


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("tool", ["safetensors", (",", ":"), (",", ": "), (", ", ": ")], ids=str)
def test_another_program_may_change_a_file_and_keep_its_metadata(tmp_path, limit, tool):
    ab.save(tmp_path, {"a": np.int8([1]), "b": np.int8([2])}, max_shard_bytes=limit)
    file = max(tmp_path.glob("*.safetensors"))
    if tool == "safetensors":
        with safetensors.safe_open(file, "np") as old:
            metadata = old.metadata()
        arrays = safetensors.numpy.load(file.read_bytes()) | {"b": np.int8([9])}
        safetensors.numpy.save_file(arrays, file, metadata)
    else:
        data = file.read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(json.loads(data[8:end]), separators=tool).encode()
        file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:-1] + b"\x09")
    assert loaded(tmp_path) == {"a": ("int8", [1]), "b": ("int8", [9])}
    assert ab.CheckpointReader(tmp_path).metadata == {"format": "pt"}


def test_the_metadata_of_one_file_may_be_saved_with_another(path):
    ab.save(path, [1])
    with safetensors.safe_open(path, "np") as file:
        ab.save(path, [2, 3], metadata=file.metadata())
    assert ab.load(path, [0, 0]) == [2, 3]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_loses_and_changes_nothing(tmp_path, save):
    file = tmp_path / "x.npz"
    save(file, a=np.int64([1, 2]), b=np.float32([3]))
    for position in damaged(file, lambda position: [*two_bits(position), 0xFF]):
        try:
            found = loaded(file, strict=False)
        except FormatError:
            continue
        assert found == {"a": ("int64", [1, 2]), "b": ("float32", [3])}, position


def test_an_npz_whose_directory_is_said_to_be_empty(tmp_path):
    np.savez(file := tmp_path / "x.npz", a=np.ones(1))
    data = file.read_bytes()
    file.write_bytes(data[:-10] + bytes(4) + data[-6:])
    with pytest.raises(FormatError, match="lists 0 of its 1 members"):
        ab.load(file)


def test_damage_that_looks_like_an_odd_dtype_is_not_skipped(tmp_path):
    np.savez(file := tmp_path / "x.npz", a=np.arange(9000), b=np.ones(1))
    file.write_bytes(file.read_bytes().replace(b"<i8", b"<m8"))
    with pytest.raises(FormatError, match="'a' is corrupt"):
        ab.load(file, strict=False)


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize(
    "spoil", [np.float64, np.int32, np.transpose, lambda x: x[:1]], ids=lambda f: f.__name__
)
def test_a_wrong_export_never_replaces_a_checkpoint(tmp_path, monkeypatch, device, limit, spoil):
    ab.save(tmp_path, {"good": 1})
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    export = ab.Tensor.__array__
    monkeypatch.setattr(ab.Tensor, "__array__", lambda x, *_, **__: spoil(export(x)))
    with pytest.raises(BackendError, match=r"'w' is float32\[2, 3\], but reached the host as"):
        ab.save(tmp_path, {"a": np.ones(1), "w": ab.ones((2, 3))}, max_shard_bytes=limit)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def during_each_write(monkeypatch, action):
    class File(io.BufferedWriter):
        def write(self, data):
            return super().write(action(data))

    opener = lambda name, mode: File(io.FileIO(name, mode))  # noqa: E731
    monkeypatch.setattr("abstract_api._support.atomic.open", opener, raising=False)


def test_a_write_that_falls_short_never_replaces_a_checkpoint(path, monkeypatch):
    ab.save(path, [1])
    during_each_write(monkeypatch, lambda data: data[:-1])
    with pytest.raises(OSError, match=r"wrote \d+ bytes of"):
        ab.save(path, [2])
    assert ab.load(path, [0]) == [1]


def test_values_that_change_during_a_save(path, monkeypatch, device):
    def change(data):
        tensor[0] += 1
        array[0] += 1
        return data

    tensor, array = ab.zeros(50_000) + 0, np.zeros(2)
    during_each_write(monkeypatch, change)
    ab.save(path, [tensor])
    with pytest.raises(ArgumentError, match="'0' was changed while it was being saved"):
        ab.save(path, [array])
    assert not np.asarray(ab.load(path)["0"]).any()


def test_a_graph_whose_constant_went_wrong_never_replaces_a_file(tmp_path, monkeypatch):
    function = ab.trace(lambda x: x * np.float32([2, 3]), ab.TensorSpec((2,)))
    function.save(file := tmp_path / "f.abf")
    good = file.read_bytes()
    from abstract_graph._files.values import Encoder

    encode = Encoder._array
    monkeypatch.setattr(Encoder, "_array", lambda self, x: encode(self, x.astype(np.float64)))
    with pytest.raises(FormatError, match=r"is float32\[2\], but would load as float64\[2\]"):
        function.save(file)
    assert file.read_bytes() == good
