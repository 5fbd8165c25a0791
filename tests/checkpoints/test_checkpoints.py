"""Saving and loading trees. The safetensors library is the other side wherever it can be."""

import collections
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from optional_packages import safetensors, torch

import abstract_api as ab
from abstract_api._cli import main
from abstract_api.errors import ArgumentError, DTypeError, FormatError, RangeError, TracingError

FIXTURES = Path(__file__).parents[1] / "fixtures"
DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64"),
]
State = collections.namedtuple("State", ["count", "moments"])


class Tied(ab.nn.Module):
    embed: ab.Tensor
    head: ab.Tensor


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def values(tree):
    return ab.tree.map(lambda x: x.tolist() if hasattr(x, "tolist") else x, tree)


def faults(path, like, **options):
    with pytest.raises(FormatError) as caught:
        ab.load(path, like, **options)
    first, *rest = str(caught.value).split("\n  ")
    assert first == f"{str(path)!r} does not match `like`:"
    return rest


@pytest.mark.parametrize("shape", [(), (0, 3), (3,), (2, 3)], ids=str)
def test_every_dtype_goes_to_and_from_the_safetensors_library(path, device, shape):
    numbers = torch.arange(np.prod(shape, dtype=int)).reshape(shape) * 5 + 1
    theirs = {name: numbers.to(getattr(torch, name), copy=True) for name in DTYPES}
    theirs["complex64"] = theirs["complex64"] * (1 - 2j)
    safetensors.torch.save_file(theirs, path)
    ours = ab.load(path)
    for name, x in theirs.items():
        assert (ours[name].dtype.name, ours[name].shape) == (name, shape)
        assert ours[name].device is device
        assert ours[name].tolist() == x.tolist()

    path.unlink()
    ab.save(path, ours)
    back = safetensors.torch.load_file(path)
    assert back.keys() == theirs.keys()
    for name, x in theirs.items():
        assert (back[name].dtype, back[name].shape) == (x.dtype, shape)
        assert back[name].tolist() == x.tolist()


def test_every_bit_of_a_float_is_kept(path, device):
    bits = np.arange(2**16, dtype=np.uint16)
    ab.save(path, {"x": ab.asarray(bits.view(ml_dtypes.bfloat16))})
    assert path.read_bytes().endswith(bits.astype("<u2").tobytes())
    np.testing.assert_array_equal(np.asarray(ab.load(path)["x"]).view(np.uint16), bits)


def test_strided_tensors_and_arrays_are_saved_in_order(path, device):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    views = {
        "transposed": lambda x: x.T,
        "reversed": lambda x: x[::-1, ::-2],
        "column": lambda x: x[:, 1],
        "one": lambda x: x[0, 2::-5],
    }
    expected = {name: view(x).tolist() for name, view in views.items()}
    for source in (x, ab.asarray(x), x.astype(">f4")):
        ab.save(path, {name: view(source) for name, view in views.items()})
        assert values(safetensors.numpy.load_file(path)) == expected

    conjugate = torch.tensor([1 + 2j]).conj()
    ab.save(path, [ab.broadcast_to(ab.arange(2), (2, 2)), torch.from_numpy(x).T, conjugate])
    assert values(safetensors.numpy.load_file(path)) == {
        "0": [[0, 1], [0, 1]],
        "1": expected["transposed"],
        "2": [1 - 2j],
    }


def test_a_tensor_of_several_chunks(path):
    x = np.arange(2**21 + 5, dtype=np.int32)
    ab.save(path, {"x": x})
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["x"], x)
    np.testing.assert_array_equal(np.asarray(ab.load(path)["x"]), x)


def test_saved_tensors_are_aligned_in_the_file(path):
    ab.save(path, [np.ones(3, dtype) for dtype in ("u1", "f8", "f2", "i4")])
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    for name, width in zip("0123", (1, 8, 2, 4), strict=True):
        assert (8 + length + header[name]["data_offsets"][0]) % width == 0


def test_a_tree_is_saved_by_its_names_and_comes_back_as_it_was(path, device):
    def build(n):
        state = State(n, [ab.full(2, n), None, ()])
        return {
            "opt": state,
            "lr": n / 10,
            "done": n > 1,
            "run": f"r{n}",
            "f": [ab.tanh, np.tanh, abs],
            "t": np.int8(n),
        }

    ab.save(path, build(3))
    stored = safetensors.numpy.load_file(path)
    assert {name: str(x.dtype) for name, x in stored.items()} == {
        "done": "bool",
        "lr": "float64",
        "opt.count": "int64",
        "opt.moments.0": "int64",
        "t": "int8",
    }
    loaded = ab.load(path, like=build(0))
    assert values(loaded) == values(build(3))
    assert ab.tree.map(type, loaded) == ab.tree.map(type, build(3))
    assert values(ab.load(path)) == {**values(stored), "run": "r3"}


@pytest.mark.parametrize("number", [-(2**63), 2**53 + 1, 2**64 - 1, 0.1, 1e300, True])
def test_a_python_number_is_exact(path, number):
    ab.save(path, number)
    loaded = ab.load(path, like=type(number)())
    assert (type(loaded), loaded) == (type(number), number)


def test_an_empty_tree(path):
    ab.save(path, {"a": None}, max_shard_bytes=1)
    assert safetensors.numpy.load_file(path) == ab.load(path) == {}
    assert ab.load(path, like={"a": None}) == {"a": None}


@pytest.mark.parametrize("limit", [None, 1])
def test_names_and_paths_may_hold_any_character(tmp_path, limit):
    path = tmp_path / "модель [1]*::x" / "重み #1.safetensors"
    tree = {"größe": ab.asarray([1]), '😀 "\\\n': ab.asarray([2])}
    ab.save(path, tree, max_shard_bytes=limit, metadata={"автор": "é"})
    stored = {}
    for file in path.parent.iterdir():
        stored |= safetensors.numpy.load(file.read_bytes()) if file.suffix != ".json" else {}
    assert values(stored) == values(ab.load(path)) == values(ab.load(path.parent)) == values(tree)
    assert ab.CheckpointReader(path).metadata == {"format": "pt", "автор": "é"}


@pytest.mark.parametrize(
    ("tree", "options", "error", "message"),
    [
        ({"a": {"b": 1}, "a.b": 2}, {}, ArgumentError, "several leaves have the name 'a.b'"),
        ({"__metadata__": 1}, {}, ArgumentError, "does not allow the name '__metadata__'"),
        ({"\ud800": 1}, {}, ArgumentError, "does not allow the name"),
        ({"z": np.zeros(1, complex)}, {}, DTypeError, "'z' is complex128.*imaginary parts"),
        ({"z": 1j}, {}, DTypeError, "'z' is complex128"),
        ({"n": 2**64}, {}, RangeError, "'n' does not fit"),
        ({"s": np.array(["a"])}, {}, DTypeError, "save: 's': "),
        ({"s": [].append}, {}, ArgumentError, "'s' is a builtin_function_or_method"),
        ({"s": {1}}, {}, ArgumentError, "'s' is a set"),
        ({"s": ab.TensorSpec(())}, {}, ArgumentError, "'s' is a TensorSpec"),
        ({"m": type("ReLU", (), {})()}, {}, ArgumentError, "'m' is a ReLU"),
        ({}, {"metadata": {"step": 1}}, ArgumentError, "'step': 1"),
        ({}, {"metadata": "x"}, ArgumentError, "a dict of strings"),
        ({}, {"metadata": {"abstract_api": ""}}, ArgumentError, "reserved"),
        ({}, {"max_shard_bytes": "5GB"}, ArgumentError, "positive int, not '5GB'"),
        ({}, {"max_shard_bytes": 0}, ArgumentError, "positive int"),
        ({}, {"storage_options": {"a": 1}}, ArgumentError, "local path"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_any_write(path, tree, options, error, message):
    with pytest.raises(error, match=message):
        ab.save(path, tree, **options)
    assert not list(path.parent.iterdir())


def test_a_path_that_promises_another_format_is_refused(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for name in ("model.pt", "model.npz", "x.npy", "X.NPY", "x.bin", "x.h5", "x.onnx", "notes"):
        with pytest.raises(ArgumentError, match=r"ends in \.safetensors, or a folder"):
            ab.save(tmp_path / name, {})
    with pytest.raises(ArgumentError, match="path is a str"):
        ab.save({"x": 1}, tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("transform", [ab.jit, ab.grad, ab.vmap])
def test_a_transforms_tensor_is_not_saved(path, transform):
    with pytest.raises(TracingError, match="'x' belongs to a transform"):
        transform(lambda x: ab.save(path, {"x": x}))(ab.ones(2))


def test_loading_inside_transforms(path, device, mode):
    ab.save(path, {"x": np.float32([2, 3])})
    gradient = mode(ab.grad(lambda x: ab.sum(x * ab.load(path, like={"x": x})["x"])))
    assert gradient(ab.ones(2)).tolist() == [2, 3]


def test_like_holds_tensors_arrays_and_specs_and_says_where_tensors_go(path):
    ab.save(path, [np.full(2, n, np.float32) for n in range(6)])
    on_torch = ab.zeros(2, device="torch:cpu")
    specs = [ab.TensorSpec((2,)), ab.TensorSpec((None,)), ab.TensorSpec(None)]
    like = [on_torch, torch.zeros(2), np.zeros(2, np.float32), *specs]
    loaded = ab.load(path, like)
    assert values(loaded) == [[n, n] for n in range(6)]
    assert [x.device.name for x in loaded] == ["torch:cpu"] * 2 + ["numpy"] * 4
    for name in ("numpy", "torch:cpu"):
        assert {x.device.name for x in ab.load(path, like, name)} == {name}
        assert {x.device.name for x in ab.load(path, device=name).values()} == {name}


def test_a_device_in_the_place_of_like_is_refused(path):
    with pytest.raises(ArgumentError, match="write device="):
        ab.load(path, "torch")


def test_a_name_that_leaves_no_room_for_an_index(tmp_path):
    path = tmp_path / ".safetensors".rjust(255, "x")
    ab.save(path, [1])
    assert ab.load(path, [0]) == [1]


def test_a_mismatch_names_every_key_at_fault(path):
    x = np.zeros(2, np.float32)
    ab.save(path, {name: x.copy() for name in ("ok", "shape", "half", "kind", "n", "extra")})
    like = {
        "ok": x,
        "shape": ab.TensorSpec((3,)),
        "half": ab.zeros(2, dtype=ab.float16),
        "kind": ab.zeros(2, dtype=ab.int32),
        "n": 0,
        "lost": x.copy(),
        "title": "",
    }
    assert faults(path, like) == [
        "'title' is missing from the checkpoint, as a string",
        "'half' is float32[2] in the checkpoint, and float16[2] in `like` (cast=True converts it)",
        "'kind' is float32[2] in the checkpoint, and int32[2] in `like`",
        "'lost' is missing from the checkpoint",
        "'n' is float32[2] in the checkpoint, and a Python int in `like`",
        "'shape' is float32[2] in the checkpoint, and float32[3] in `like`",
        "'extra' is not in `like` (strict=False skips it)",
    ]
    remaining = faults(path, like, strict=False, cast=True)
    assert [fault.split("'")[1] for fault in remaining] == ["title", "kind", "lost", "n", "shape"]


def test_a_part_loads_in_another_dtype_when_asked(path, device):
    ab.save(path, {"w": ab.asarray([1.5], dtype=ab.bfloat16), "other": 1})
    loaded = ab.load(path, {"w": ab.zeros(1)}, strict=False, cast=True)
    assert (values(loaded), loaded["w"].dtype) == ({"w": [1.5]}, ab.float32)


@pytest.mark.parametrize("limit", [None, 1])
def test_a_tied_tensor_is_stored_once_and_comes_back_tied(path, device, limit):
    w = ab.arange(1000.0)
    tree = {"a": w, "b": ab.ones(1), "c": w}
    ab.save(path, tree, max_shard_bytes=limit)
    assert sum(file.stat().st_size for file in path.parent.iterdir()) < 2 * 4000
    for loaded in (ab.load(path), ab.load(path, like=tree)):
        assert loaded["a"] is loaded["c"]
        assert loaded["c"].tolist() == list(range(1000))

    untied = ab.load(path, like=ab.tree.map(lambda x: ab.TensorSpec(x.shape), tree))
    untied["a"] += 1
    assert untied["c"].tolist() == list(range(1000))


@pytest.mark.parametrize("names", [["embed"], ["head"], ["embed", "head"]], ids="+".join)
def test_a_tied_tensor_needs_only_one_of_its_names(path, device, names):
    safetensors.numpy.save_file({f"m.{name}": np.float32([1, 2]) for name in names}, path)
    w = ab.zeros(2)
    assert values(ab.load(path, {"m": {"embed": w, "head": w}})) == {
        "m": {"embed": [1, 2], "head": [1, 2]}
    }
    for like in (Tied(w, w), ab.tree.map(lambda x: ab.TensorSpec(x.shape), Tied(w, w))):
        module = ab.load(path, {"m": like})["m"]
        assert module.embed is module.head
        assert module.head.tolist() == [1, 2]


def test_a_tied_module_loads_into_an_untied_one(path):
    w = ab.asarray([1.0, 2.0])
    ab.save(path, Tied(w, w))
    assert list(safetensors.numpy.load_file(path)) == ["embed"]
    untied = ab.load(path, Tied(ab.zeros(2), ab.zeros(2)))
    assert values(untied.named_parameters()) == {"embed": [1, 2], "head": [1, 2]}


def test_different_values_are_never_merged_by_a_tie_in_like(path):
    ab.save(path, {"embed": ab.zeros(1), "head": ab.ones(1)})
    w = ab.zeros(1)
    assert values(ab.load(path, {"embed": w, "head": w})) == {"embed": [0], "head": [1]}
    assert faults(path, Tied(w, w)) == [
        "'embed' and 'head' are tied in `like`, but differ in the checkpoint"
    ]


def test_equal_specs_and_numbers_are_not_tied(path):
    ab.save(path, {"a": ab.zeros(1), "m": 1})
    spec = ab.TensorSpec((1,))
    assert faults(path, {"a": spec, "b": spec, "m": 0, "n": 0}) == [
        "'b' is missing from the checkpoint",
        "'n' is missing from the checkpoint",
    ]


def test_shards_follow_hugging_faces_layout(tmp_path):
    sizes = {"a": 3, "b": 2, "c": 1, "d": 9, "e": 0, "f": 1}
    tree = {name: np.full(size, size, np.int32) for name, size in sizes.items()}
    ab.save(tmp_path / "run", tree, max_shard_bytes=20)
    index = json.loads((tmp_path / "run/model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 64}
    shards = sorted(set(index["weight_map"].values()))
    assert [shard[-27:] for shard in shards] == [
        f"-0000{n}-of-00004.safetensors" for n in (1, 2, 3, 4)
    ]
    for shard, names in zip(shards, ["ab", "c", "de", "f"], strict=True):
        stored = safetensors.numpy.load_file(tmp_path / "run" / shard)
        assert values(stored) == {name: tree[name].tolist() for name in names}
        assert {index["weight_map"][name] for name in names} == {shard}
    for name in ("", "model.safetensors", "model.safetensors.index.json"):
        assert values(ab.load(tmp_path / "run" / name)) == values(tree)


def test_the_reader_shows_shards_as_one_and_reads_single_tensors(tmp_path, device):
    tree = {"w": ab.ones((2, 3), dtype=ab.bfloat16), "bias": ab.arange(2)}
    ab.save(tmp_path, tree, max_shard_bytes=1, metadata={"step": "7"})
    with ab.CheckpointReader(tmp_path) as reader:
        assert list(reader.specs.items()) == [
            ("bias", ab.TensorSpec((2,), ab.int64)),
            ("w", ab.TensorSpec((2, 3), ab.bfloat16)),
        ]
        assert reader.metadata["step"] == "7"
        bias = reader.read("bias")
        assert reader.read("w", "numpy").device.name == "numpy"
        with pytest.raises(ArgumentError, match=r"no tensor 'bais'\. Did you mean 'bias'"):
            reader.read("bais")
    assert (bias.tolist(), bias.device) == ([0, 1], device)
    with pytest.raises(ArgumentError, match="closed"):
        reader.read("w")


def test_threads_share_a_reader(path):
    ab.save(path, [np.full(5000, n) for n in range(8)])
    with ab.CheckpointReader(path) as reader, ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: set(reader.read(str(n % 8)).tolist()), range(200))
        assert list(found) == [{n % 8} for n in range(200)]


@pytest.mark.parametrize("name", ["checkpoint_v1", "checkpoint_v1_with_checksums"])
def test_a_checkpoint_of_each_release_opens(name):
    with ab.CheckpointReader(FIXTURES / name) as reader:
        assert reader.metadata == {"format": "pt", "note": "première"}
        assert reader.specs["embed"] == ab.TensorSpec((2, 2), ab.bfloat16)
    loaded = ab.load(FIXTURES / name)
    assert loaded["head"] is loaded["embed"]
    assert values(loaded) == {
        "embed": [[1.5, -2], [0.25, 8]],
        "head": [[1.5, -2], [0.25, 8]],
        "layers.0.größe": [True, False],
        "layers.1": [],
        "run": "first",
        "step": 1200,
    }


def test_the_stored_checksums_still_count(tmp_path):
    folder = shutil.copytree(FIXTURES / "checkpoint_v1_with_checksums", tmp_path / "copy")
    for shard in folder.glob("*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(FormatError, match="does not match its checksum"):
        ab.load(folder)


def test_the_command_describes_a_checkpoint(capsys):
    assert main(["inspect", str(FIXTURES / "checkpoint_v1")]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{FIXTURES / 'checkpoint_v1'}: a checkpoint of 7 elements, 18 bytes",
        "metadata: 2",
        "  format: pt",
        "  note: première",
        "strings: 1",
        "  run: first",
        "tensors: 5",
        "  embed: bfloat16[2, 2]",
        "  head: bfloat16[2, 2], tied to embed",
        "  layers.0.größe: bool[2]",
        "  layers.1: float32[0]",
        "  step: int64[]",
    ]


def test_the_command_goes_by_content_and_reports_faults(tmp_path, path, capsys):
    ab.save(path, {"\x1b[2J": 1})
    assert main(["inspect", str(path.rename(tmp_path / "blob"))]) == 0
    assert r"  \x1b[2J: int64[]" in capsys.readouterr().out.splitlines()
    ab.trace(ab.tanh, ab.TensorSpec(())).save(tmp_path / "graph.bin")
    assert main(["inspect", str(tmp_path / "graph.bin")]) == 0
    assert "a graph file" in capsys.readouterr().out

    path.write_bytes((tmp_path / "blob").read_bytes()[:-1])
    torch.save({}, tmp_path / "model.pt")
    for name, fault in [(path.name, "cut short"), ("model.pt", "pickle"), ("none", "No such")]:
        assert main(["inspect", str(tmp_path / name)]) == 2
        assert fault in capsys.readouterr().err


@pytest.mark.network
def test_a_published_model_goes_through_shards_and_back_into_transformers(tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM

    files = ["config.json", "model.safetensors"]
    folder = Path(snapshot_download("distilbert/distilgpt2", allow_patterns=files))
    ab.save(tmp_path, ab.load(folder), max_shard_bytes=100_000_000)
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    assert not (tmp_path / "model.safetensors").exists()
    expected = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)

    model.save_pretrained(tmp_path / "theirs", max_shard_size="100MB")
    assert (tmp_path / "theirs/model.safetensors.index.json").exists()
    like = {name: x.detach() for name, x in model.named_parameters()}
    loaded = {name: ab.to_native(x) for name, x in ab.load(tmp_path / "theirs", like).items()}
    torch.testing.assert_close(loaded, like, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(300, "int8"), (-129, "int8"), (-1, "uint64"), (2**63, "int64"), (2**32, "uint32")],
)
def test_a_cast_refuses_an_integer_that_does_not_fit(path, device, value, dtype):
    ab.save(path, {"n": value})
    for like in (np.zeros((), dtype), np.dtype(dtype).type(0)):
        with pytest.raises(RangeError, match=f"'n' in .* holds {value}, .* fit in {dtype}"):
            ab.load(path, like={"n": like}, cast=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(65520.0, "float16"), (-70_000, "float16"), (1e39, "float32"), (-1e39, "complex64")],
)
def test_a_cast_refuses_to_make_an_infinity(path, device, value, dtype):
    ab.save(path, np.array([1, value]))
    with pytest.raises(RangeError, match=f"does not fit in {dtype}"):
        ab.load(path, like=np.zeros(2, dtype), cast=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_cast_rounds_floats_and_keeps_those_that_are_not_finite(path, device, dtype):
    ab.save(path, ab.asarray([65280, 1e-9, -np.inf, np.nan], dtype=getattr(ab, dtype)))
    loaded = ab.load(path, like=np.zeros(4, np.float16), cast=True)
    np.testing.assert_array_equal(loaded, [65280, 0, -np.inf, np.nan])


def test_a_cast_narrows_integers_that_fit(path, device):
    ab.save(path, [np.int64([-128, 127]), np.int64([]), 2**63])
    like = [np.int8([0, 0]), np.int8([]), 0]
    assert values(ab.load(path, like=like, cast=True)) == [[-128, 127], [], 2**63]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    ab.save("~/x.safetensors", [1])
    assert list(tmp_path.rglob("*.safetensors")) == [tmp_path / "home/x.safetensors"]
    assert ab.load("~/x.safetensors", like=[0]) == [1]
    ab.trace(ab.negative, ab.TensorSpec(())).save(Path("~/f.abf"))
    assert ab.load_function("~/f.abf")(1.0).item() == -1
    with ab.profile() as profile:
        pass
    profile.save("~/profile.json")
    (tmp_path / "home/x.safetensors").rename(tmp_path / "home/blob")
    assert [main(["inspect", f"~/{name}"]) for name in ("f.abf", "blob")] == [0, 0]
    assert {file.name for file in tmp_path.rglob("*")} == {"home", "blob", "f.abf", "profile.json"}


def test_the_path_of_an_index_loads_what_was_saved_to_it(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    for n, limit in enumerate([None, 1, None]):
        ab.save(index, [n, n], max_shard_bytes=limit)
        assert ab.load(index, like=[0, 0]) == [n, n]


def test_torch_parameters_that_require_grad(path):
    w = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    ab.save(path, {"tied": w, "w": w})
    assert values(safetensors.torch.load_file(path)) == {"tied": [1, 2]}
    assert values(ab.load(path, like={"tied": w, "w": w})) == {"tied": [1, 2], "w": [1, 2]}
    assert w.requires_grad
