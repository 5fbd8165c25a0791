import collections
import enum
import json
import math
import os
import random
import stat
import struct
import zipfile
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import abstract_api as ab
from abstract_api._cli import main
from abstract_api.backend import OPS, Op, dtypes as dt
from abstract_api.backend.tracing import dispatch, namesake
from abstract_api.errors import ArgumentError, FormatError, ShapeError
from abstract_conformance._checks.compare import compare
from abstract_conformance._checks.modes import ONE_OF_EACH_KIND, _specs
from abstract_conformance._samples import small  # noqa: F401 - it registers the samples
from abstract_conformance._samples.sample import GENERATORS, dtypes_of, samples_of

SCALAR = ab.TensorSpec((), ab.float32)
N = ab.TensorSpec(("n",), ab.float32)
ANY = ab.TensorSpec((None,), ab.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.abf"


@pytest.fixture
def reloaded(path):
    def reload(fn):
        fn.save(path)
        return ab.load_function(path)

    return reload


def document_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("graph.json"))


def test_a_graph_traced_with_numpy_runs_on_torch_in_another_process(path, python):
    w = ab.asarray([[1.0, -1.0], [2.0, 0.5]], device="numpy")

    def model(x):
        return {"y": ab.maximum(x @ w, 0)}

    ab.trace(model, ab.TensorSpec(("batch", 2))).save(str(path))
    program = """if True:
        import torch, abstract_api as ab
        y = ab.load_function("model.abf")(torch.tensor([[1.0, 4.0], [3.0, 2.0]]))["y"]
        print(y.device, y.tolist())"""
    shown = python("-c", program, PYTHONPATH=os.environ.get("PYTHONPATH", ""))
    assert shown == "torch:cpu [[9.0, 1.0], [7.0, 0.0]]\n"


def test_a_check_keeps_its_message_in_another_process(path, python):
    counts = ab.vmap(lambda x: ab.bincount(x, length=2))
    ab.trace(counts, ab.TensorSpec((2, 1), ab.int64)).save(path)
    program = """if True:
        import abstract_api as ab
        try:
            ab.load_function("model.abf")([[1], [-1]])
        except ab.errors.IndexingError as error:
            print(error)"""
    shown = python("-c", program, PYTHONPATH=os.environ.get("PYTHONPATH", ""))
    assert shown == "bincount: an element is negative\n"


def test_a_conformance_sample_of_each_op_and_kind_of_dtype_survives(reloaded, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    source, checked = random.Random(0), collections.Counter()
    for subject in sorted(GENERATORS):
        for dtype in [dtype for dtype in dtypes_of(subject) if dtype in ONE_OF_EACH_KIND]:
            fit = [s for s in samples_of(subject, dtype) if s.traceable and not s.raises]
            for sample in source.sample(fit, min(len(fit), 1)):
                symbolic = sample.symbolic and source.random() < 0.5
                tensors = [ab.asarray(array.copy()) for array in sample.inputs.values()]
                fn = reloaded(ab.trace(sample.function, *_specs(tensors, symbolic)))
                compare(fn(*tensors), sample, ab.context("numpy"))
                checked[symbolic] += 1
    assert min(checked[False], checked[True]) > 150


@pytest.mark.parametrize("dtype", dt.in_order(dt.ALL_DTYPES), ids=str)
def test_constants_keep_their_bits(reloaded, dtype):
    noise = np.random.default_rng(0).bytes(6 * dtype.bits // 8)
    matrix = np.frombuffer(bytes([0, 1, 1, 0, 0, 1]) if dtype is ab.bool else noise, dtype.numpy)
    matrix = matrix.reshape(2, 3)
    arrays = [matrix, matrix.T, matrix[1, 2, ...], matrix[:0], matrix[::-1, ::2]]
    results = reloaded(ab.trace(lambda: [ab.asarray(array) for array in arrays]))()
    for array, result in zip(arrays, map(np.asarray, results), strict=True):
        assert (result.dtype, result.shape) == (array.dtype, array.shape)
        assert result.tobytes() == array.tobytes()


def test_a_constant_of_several_megabytes_survives(reloaded):
    array = np.arange(700_001, dtype=np.int32)
    assert np.array_equal(reloaded(ab.trace(lambda: ab.asarray(array)))(), array)


@pytest.mark.parametrize(
    "value",
    [
        *(math.nan, -math.nan, math.inf, -math.inf, -0.0, 5e-324, 0.1, 1.0, 1, True, 10**300),
        *(complex(-0.0, math.nan), complex(math.inf, -0.0)),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_scalar_attributes_keep_their_type_and_bits(reloaded, value):
    fn = reloaded(ab.trace(lambda: ab.full((), value, dtype=ab.complex128)))
    kept = fn.operations[0].attrs["fill_value"]
    assert type(kept) is type(value)
    if isinstance(value, int):
        assert kept == value
    else:
        assert struct.pack("dd", kept.real, kept.imag) == struct.pack("dd", value.real, value.imag)


def test_slice_keys_survive(reloaded):
    def f(x):
        return x[None, ..., x.shape[0] - 1 :: -2], x[-1, 1 : 10**30]

    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    results = reloaded(ab.trace(f, ab.TensorSpec(("n", 4))))(array)
    assert [x.tolist() for x in results] == [x.tolist() for x in f(array)]


def test_symbolic_sizes_survive(reloaded):
    def f(x, y):
        n, m = x.shape[0], y.shape[0]
        sizes = n * m - 3 * n * n + 1, n // 2, n % (m + 1), abs(n - m), x[:3].shape[0], 7 // (m + 1)
        return sizes, [ab.asarray(size) for size in sizes]

    fn = reloaded(ab.trace(f, ANY, ANY))
    for n, m in [(5, 2), (0, 3), (2, 0)]:
        sizes, tensors = fn(ab.ones(n), ab.ones(m))
        expected = n * m - 3 * n * n + 1, n // 2, n % (m + 1), abs(n - m), min(n, 3), 7 // (m + 1)
        assert sizes == tuple(x.item() for x in tensors) == expected


def test_symbols_that_print_alike_stay_apart(reloaded):
    other = ab.TensorSpec((namesake(ab.Dim("n")),))
    fn = reloaded(ab.trace(lambda a, b, c: ab.concat([a, b, c]), N, other, other))
    assert [str(spec) for spec in fn.input_specs] == ["float32[n]"] * 3
    assert fn.input_specs[0] is N
    assert fn([1], [2, 3], [4, 5]).tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(ShapeError):
        fn([1], [2, 3], [4])


def test_a_size_that_repeats_its_parts_takes_linear_space(reloaded, path):
    def collatz(n):
        for _ in range(100):
            n = n // 2 + n % 3
        return n

    fn = reloaded(ab.trace(lambda x: ab.asarray(collatz(x.shape[0])), N))
    assert path.stat().st_size < 30_000
    assert fn(ab.ones(50)).item() == collatz(50)


def test_equalities_survive_with_and_without_a_node(reloaded):
    g = ab.context("graph")
    a, b, c = (g.add_parameter(ANY) for _ in range(3))
    total = ab.Tensor(a) + ab.Tensor(b)
    g.assume([(c.shape[0], 2 * a.shape[0])])
    fn = reloaded(g.finalize([total.handle]))
    assert fn([1], [2], [0, 0]).tolist() == [3]
    for arguments in [([1], [2, 2], [0, 0]), ([1], [2], [0])]:
        with pytest.raises(ShapeError, match=r"the op at test_graph_files.py:\d+ needs"):
            fn(*arguments)


def test_an_unknown_rank_survives(reloaded):
    g = ab.context("graph")
    a = ab.Tensor(g.add_parameter(ab.TensorSpec(None)))
    fn = reloaded(g.finalize([(a * a).handle, ab.sum(a).handle], "squares"))
    assert repr(fn) == "<function squares(float32[...]) -> (float32[...], float32[])>"
    assert [x.tolist() for x in fn([[1, 2]])] == [[[1, 4]], 3]


def test_what_is_shared_is_stored_once(reloaded, path):
    weights = ab.ones(10_000)
    layer = ab.trace(lambda x: x + ab.sum(weights), SCALAR)
    block = ab.trace(lambda x: layer(layer(x)), SCALAR)
    fn = reloaded(ab.trace(lambda x: block(layer(x)), SCALAR))
    assert fn(1).item() == 30_001
    assert len(document_of(path)["functions"]) == 3
    assert path.stat().st_size < 45_000


def test_names_and_lines_survive_and_folders_do_not(reloaded, path):
    whole = ab.trace(lambda x: ab.grad(lambda y: ab.sum(ab.exp(ab.exp(-y))))(x), N)
    for fn in (whole, whole.subfunction("exp_0", ["exp_1", "output"])):
        loaded = reloaded(fn)
        assert str(loaded) == str(fn)
        assert {operation.source.file for operation in loaded.operations} == {"test_graph_files.py"}
        assert "in the gradient of exp" in str(loaded)
        assert os.path.dirname(__file__).encode() not in path.read_bytes()
    assert loaded.operations[0].name == "exp_1"


@pytest.mark.parametrize(
    "name", ['"\\', "a\nb\0", "<b>größe", "\udc00\ud83d" + "\ude00", "[" * 200]
)
def test_awkward_names_survive(reloaded, name):
    def f(p, mode):
        return {name: -p[name]}

    f.__name__ = name
    fn = reloaded(ab.trace(f, {name: ab.TensorSpec((name,))}, name))
    assert (fn.name, fn.input_names) == (name, (f"p.{name}",))
    assert fn({name: np.ones(1, np.float32)}, name)[name].tolist() == [-1]


def test_the_bytes_depend_only_on_the_function(path, tmp_path):
    def f(x, y):
        return ab.concat([x, y])[: y.shape[0] // 2] + ab.asarray(2.5)

    contents = set()
    for fn in (ab.trace(f, ANY, ANY), ab.trace(f, ANY, ANY)):
        fn.save(path)
        ab.load_function(path).save(tmp_path / "again")
        contents |= {path.read_bytes(), (tmp_path / "again").read_bytes()}
    assert len(contents) == 1
    with zipfile.ZipFile(path) as archive:
        assert {info.date_time for info in archive.infolist()} == {(1980, 1, 1, 0, 0, 0)}


def test_a_loaded_function_works_under_transforms(reloaded, device, mode):
    fn = reloaded(ab.trace(lambda p: ab.sum(p["w"] ** 3), {"w": N}))
    assert mode(ab.grad(fn))({"w": ab.asarray([1.0, 2.0])})["w"].tolist() == [3, 12]


class Point(NamedTuple):
    x: object
    y: object


@dataclass
class Dense:
    w: object
    activation: object


ab.tree.register(Dense, lambda d: ((d.w,), d.activation), lambda a, ws: Dense(*ws, a))
STATICS = (1, 1.0, True, -0.0, 2j, "text", b"\0", ab.int8, np.float16(2), slice(1, None), ...)


def test_trees_and_static_leaves_survive(reloaded):
    def f(tree, statics):
        point = tree[2][0]
        return {"z": [Point(point.y, None), ()], (1, "a"): statics, None: np.arange(2)}

    fn = reloaded(ab.trace(f, {2: [Point(SCALAR, SCALAR)], "none": None}, STATICS))
    Other = collections.namedtuple("Other", "x y")
    for point in (Point(1, 2), Other(1, 2), (1, 2)):
        result = fn({"none": None, 2: [point]}, STATICS)
        assert list(result) == ["z", (1, "a"), None]
        assert repr(result[1, "a"]) == repr(STATICS)
        (point, empty), array = result["z"], result[None]
        assert (type(point).__name__, point.x.item(), point.y, empty) == ("Point", 2, None, ())
        assert array.tolist() == [0, 1]
        array += 1

    Swapped = collections.namedtuple("Point", "y x")
    for tree, message in [
        ({2: [Swapped(1, 2)], "none": None}, r"a named tuple with the fields \('x', 'y'\)"),
        ({2: ((1, 2),), "none": None}, "expected a list of 1"),
        ({2: [(1, 2, 3)], "none": None}, "or a tuple of 2"),
        ({2: [(1, 2)]}, "a dict with the keys"),
        ({2: [(1, 2)], "none": 0}, "expected None"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            fn(tree, STATICS)
    with pytest.raises(ArgumentError, match=r"static argument 1, not 1\.0"):
        fn({2: [(1, 2)], "none": None}, (1.0, *STATICS[1:]))


def test_other_kinds_of_dict_become_plain_ones(reloaded):
    def f(p):
        return collections.OrderedDict(b=p["a"], a=collections.defaultdict(list, k=p["b"]))

    fn = reloaded(ab.trace(f, collections.OrderedDict(b=SCALAR, a=SCALAR)))
    result = fn(collections.OrderedDict(a=1, b=2))
    assert (type(result), list(result)) == (dict, ["b", "a"])
    assert ab.tree.map(float, result) == {"b": 1, "a": {"k": 2}}


def test_a_registered_class_is_checked_or_stood_in_for_by_a_tuple(reloaded):
    fn = reloaded(reloaded(ab.trace(lambda d: Dense(-d.w, "none"), Dense(SCALAR, "relu"))))
    for argument in (Dense(2, "relu"), (2,)):
        assert ab.tree.map(float, fn(argument)) == (-2,)
    with pytest.raises(ArgumentError, match="a Dense with the static data 'relu'"):
        fn(Dense(2, "tanh"))


def test_assignments_to_arguments_survive(reloaded):
    def step(x, total):
        total += x

    total = ab.asarray([1.0, 2.0])
    assert reloaded(ab.trace(step, N, N))([10, 20], total) is None
    assert total.tolist() == [11, 22]


class Mode(enum.IntEnum):
    FAST = 1


def nested(tree, depth, container=list):
    for _ in range(depth):
        tree = container([tree])
    return tree


def calls(depth, width=1):
    fn = ab.trace(ab.negative, SCALAR)
    for _ in range(depth):
        fn = ab.trace(lambda x, inner=fn: [inner(x) for _ in range(width)][-1], SCALAR)
    return fn


def halved(x, times):
    n = x.shape[0]
    for _ in range(times):
        n = n // 2
    return n


def with_op(op):
    return ab.trace(lambda x: ab.Tensor(dispatch(op, (x.handle,), op.bind({}))[0]), SCALAR)


OWN_OP = Op("negative", ("x",), dtype=OPS["negative"].dtype, shape=lambda x: x.shape)
UNSTORABLE = {
    "arguments: .*tanh.* is a function.*a lambda": lambda: ab.trace(lambda f: (), ab.tanh),
    "arguments: .* is a Mode": lambda: ab.trace(lambda mode: (), Mode.FAST),
    "arguments: .* is a function": lambda: ab.trace(lambda d: (), Dense(SCALAR, ab.tanh)),
    "results: .* is a set": lambda: ab.trace(set),
    "results: .* is not a dtype of tensors": lambda: ab.trace(lambda: np.array(["a"])),
    "neither the library's nor a plugin's": lambda: with_op(OWN_OP),
    "nesting of a tree is 33": lambda: ab.trace(lambda x: (), nested(SCALAR, 33)),
    "tree is 33, and the limit is 32": lambda: ab.trace(lambda: nested(None, 900)),
    "nesting of a value is 129": lambda: ab.trace(lambda: {nested(0, 900, tuple): None}),
    "nesting of functions is 33": lambda: calls(33),
    "with calls expanded": lambda: calls(21, width=2),
    "nesting of a size is 1,025": lambda: ab.trace(lambda x: halved(x, 1025), N),
    "elements of a tensor": lambda: ab.trace(lambda: ab.ones((2**20, 2**20 + 1))),
    "bits of an integer": lambda: ab.trace(lambda: 2**4096),
}


@pytest.mark.parametrize(("message", "make"), UNSTORABLE.items(), ids=range(len(UNSTORABLE)))
def test_save_refuses_what_could_not_be_loaded(path, message, make):
    fn = make()
    with pytest.raises(FormatError, match=f"cannot save .*model.abf.*{message}"):
        fn.save(path)
    assert not os.listdir(path.parent)


def test_what_is_just_within_the_limits_loads_and_runs(reloaded):
    fn = reloaded(ab.trace(lambda x: x, nested(SCALAR, 32)))
    assert ab.tree.map(float, fn(nested(3, 32))) == nested(3, 32)
    assert ab.jit(ab.grad(reloaded(calls(32))))(ab.asarray(1.0)).item() == -1
    assert reloaded(ab.trace(lambda x: halved(x, 1024), N))([1]) == 0


@pytest.mark.parametrize("failing", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch, failing, error):
    path.write_bytes(b"old")

    def fail(*arguments):
        assert len(os.listdir(path.parent)) == 2
        raise error

    monkeypatch.setattr(os, failing, fail)
    with pytest.raises(error):
        calls(0).save(path)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"old")


def test_saving_treats_permissions_and_links_as_open_does(path, tmp_path):
    (tmp_path / "plain").write_bytes(b"")
    calls(0).save(path)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    calls(1).save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert ab.load_function(path).operations[0].type == "call"


def test_bad_paths_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing/model"):
        calls(0).save(tmp_path / "missing" / "model")
    with pytest.raises(FileNotFoundError):
        ab.load_function(tmp_path / "missing")
    with pytest.raises(ArgumentError, match="not a regular file"):
        calls(0).save(tmp_path)
    for use in (calls(0).save, ab.load_function):
        with pytest.raises(ArgumentError, match="a path is a str"):
            use(1)


def test_the_command_describes_a_file(path, capsys):
    layer = ab.trace(lambda x: x * ab.asarray([1.0, 2.0]), ab.TensorSpec(("batch", 2)))
    fn = ab.trace(lambda x: layer(layer(x)), ab.TensorSpec(("batch", 2)))
    fn.save(path)
    assert main(["inspect", str(path)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{path}: a graph file of version 1, {path.stat().st_size:,} bytes",
        "function: <lambda>",
        "inputs: 1",
        "  x: float32[batch, 2]",
        "outputs: 1",
        "  output: float32[batch, 2]",
        "subgraphs: 1",
        "constants: 1 (8 bytes)",
        "operations: 4",
        "  call: 2",
        "  constant: 1",
        "  multiply: 1",
    ]
    assert main(["inspect", "--graph", str(path)]) == 0
    assert capsys.readouterr().out.endswith(f"\n\n{fn}\n")


def test_the_command_keeps_control_characters_from_the_terminal(path, capsys):
    name = "\x1b]0;title\a\r\n\x9b\ud800"

    def f(p):
        return p

    f.__name__ = name
    ab.trace(f, {name: ab.TensorSpec((name,))}).save(path)
    assert main(["inspect", "--graph", str(path)]) == 0
    shown = capsys.readouterr().out
    assert r"function: \x1b]0;title\x07\r\n\x9b\ud800" in shown.split("\n")
    assert shown.replace("\n", "").isprintable()

    path.write_bytes(b"\x1b[2J")
    assert main(["inspect", str(path)]) == 2
    assert capsys.readouterr().err.endswith("not a graph file: it starts with b'\\x1b[2J'\n")
