"""Damaged and hostile graph files, written from docs/reference/file-formats.md."""

import contextlib
import copy
import io
import json
import random
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import abstract_api as ab
from abstract_api._plugins import registry
from abstract_api.backend import OPS
from abstract_api.errors import Error, FormatError

FIXTURE = Path(__file__).parents[1] / "fixtures" / "graph_v1.abf"
SEEDS = 200


def operation(name, op, *inputs, outputs=1, **attrs):
    return {
        "name": name,
        "op": op,
        "inputs": list(inputs),
        "outputs": outputs,
        "attrs": attrs,
        "source": 0,
    }


def function(*operations, shape=({"dim": 0},), equalities=()):
    """A function of `x` that returns `y`."""
    return {
        "name": "f",
        "inputs": [{"name": "x", "dtype": "float32", "shape": shape}],
        "operations": list(operations),
        "outputs": [{"name": "output", "value": "y"}],
        "equalities": [{"sizes": sizes, "source": 0} for sizes in equalities],
    }


NEGATE = operation("y", "negative", "x")


def document(*functions, dims=(), **changes):
    return {
        "format": "abstract_api.function",
        "version": 1,
        "convention": None,
        "functions": functions or [function(NEGATE)],
        "dims": [{"symbol": ["n"]}, *dims],
        "arrays": [],
        "sources": [{"file": "model.py", "line": 1, "gradient_of": None}],
        **changes,
    }


def graph(*operations, **changes):
    return document(function(*operations), **changes)


def zipped(content, constants=b"", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        archive.writestr("graph.json", content if type(content) is bytes else json.dumps(content))
        if constants is not None:
            archive.writestr("constants.bin", constants)
    return buffer.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "model.abf").write_bytes(content if type(content) is bytes else zipped(content))
        return ab.load_function(tmp_path / "model.abf")

    return load


WITH_CONSTANTS = zipped(
    graph(
        operation("w", "constant", value={"array": 0}),
        operation("mask", "constant", value={"array": 1}),
        operation("product", "multiply", "x", "w"),
        operation("masked", "multiply", "product", "mask"),
        operation("y", "sum", "masked"),
        arrays=[{"dtype": "float32", "shape": [3]}, {"dtype": "bool", "shape": [3]}],
    ),
    struct.pack("<3f", 1.5, 2, 4) + bytes([1, 0, 7]),
)


def test_a_file_written_by_hand_loads_with_defaults_and_promotion(load, device):
    fn = load(WITH_CONSTANTS)
    assert fn([2, 10, 100]).item() == 403
    assert [op.name for op in fn.operations] == ["w", "mask", "product", "astype_0", "masked", "y"]
    assert np.asarray(fn.operations[1].attrs["value"]).tobytes() == bytes([1, 0, 1])


def calling(number, times=1):
    names = [f"call_{i}" for i in range(times - 1)] + ["y"]
    return function(
        *(operation(name, "call", "x", function={"function": number}) for name in names)
    )


def chain(depth, times):
    return document(function(NEGATE), *(calling(i, times) for i in range(depth)))


def dims_of(step, count):
    return document(dims=[step({"dim": i}) for i in range(count)])


def squaring():
    """Each pair of operations squares a size, which no entry of `dims` declares."""
    operations, last = [], "x"
    for i in range(40):
        operations.append(operation(f"column{i}", "slice", last, key=[{"ellipsis": None}, None]))
        operations.append(operation(f"square{i}", "add", last, f"column{i}"))
        operations.append(operation(last := f"flat{i}", "reshape", f"square{i}", shape=[-1]))
    return graph(*operations, operation("y", "negative", last))


def product_of_sums():
    """The number of elements is a product of 24 sums, which has 2**24 terms."""
    symbols = [{"fresh": ["?"]}] * 24
    sums = [{"sum": [[1, [{"dim": i}]], [1, []]]} for i in range(1, 25)]
    f = function(operation("y", "reshape", "z", shape=[-1]))
    for name, first in [("y0", 1), ("z", 25)]:
        shape = [{"dim": first + i} for i in range(24)]
        f["inputs"].append({"name": name, "dtype": "float32", "shape": shape})
    return document(f, dims=symbols + sums)


def convention(arguments=("tensor",), results="tensor", assigned=()):
    trees = {"arguments": {"tuple": arguments}, "results": results, "assigned": assigned}
    return document(convention=trees)


def deep_tree(depth):
    return {"list": [deep_tree(depth - 1)]} if depth else "tensor"


def with_member_size(size):
    data = bytearray(zipped(document()))
    struct.pack_into("<II", data, data.index(b"PK\x01\x02") + 20, size, size)
    return bytes(data)


def named_tuple(name, *fields):
    return {"namedtuple": {"name": name, "static": fields, "children": ["tensor"]}}


BAD = [
    (b"", "cut short"),
    (WITH_CONSTANTS[:-1], "cut short"),
    (b"\x80\x04pickle", "not a graph file"),
    (WITH_CONSTANTS.replace(b'"sum"', b'"max"'), "graph.json is corrupt.*CRC"),
    (WITH_CONSTANTS.replace(bytes([1, 0, 7]), bytes([1, 1, 7])), "constants.bin is corrupt.*CRC"),
    (zipped(document(), None), "has no constants.bin"),
    (zipped(document(), compression=zipfile.ZIP_DEFLATED), "is compressed"),
    (with_member_size(2**31), "declared as 2,147,483,648 bytes"),
    (zipped(b'{"format": '), "not valid JSON"),
    (zipped(b"[NaN]"), "not valid JSON"),
    (zipped(b"\xff"), "not valid JSON"),
    (zipped(b"1" * 100_000), "not valid JSON"),
    (zipped(b'["\\\\",' + b"[" * 100_000), "nesting of the JSON is 100,001, and the limit is 128"),
    (zipped([]), "not a graph file"),
    ({"format": "abstract_api.function", "version": 2}, "version 2, which is newer.*Upgrade"),
    (document(version=0), "no version 0"),
    (document(version=True), "version must be an integer"),
    (document(extra=1), "unknown field 'extra'"),
    (document(functions=[]), "holds no function"),
    (graph({"name": "y"}), "an operation lacks the field 'op'"),
    (graph(operation("y", "os.system", "x")), "'y' names the unknown op 'os.system'"),
    (graph(operation("y", "negative", "z")), "'y' has a dangling input: no value is named 'z'"),
    (graph(operation("z", "negative", "x")), "output 'output' is dangling"),
    (graph(operation("y", "negative", "y")), "form a cycle"),
    (graph(operation("z", "add", "x", "y"), operation("y", "exp", "z")), r"cycle: \['z', 'y', 'z'"),
    (graph(operation("z", "exp", "y"), NEGATE), "'z' reads 'y', which comes after it"),
    (graph(NEGATE, NEGATE), "'y' is given twice"),
    (document(calling(0)), "functions form a cycle"),
    (document(calling(5)), "the function 5 is not among"),
    (document(function(NEGATE), function(NEGATE)), "nothing uses function 0"),
    (graph(operation("y", "add", "x")), "operation 'y': add takes 2 inputs"),
    (graph(operation("y", "sum", "x", axis=[3])), "operation 'y': sum: axis 3 is out of range"),
    (graph(operation("y", "sum", "x", axes=[0])), "sum has no attribute 'axes'"),
    (graph(operation("y", "sum", "x", axis={"eval": "1"})), "is not a value"),
    (graph(operation("y", "constant", value=[1, 2])), "`value`, which is an array"),
    (graph(operation("y", "constant", value={"array": -1})), "the array -1 is not among"),
    (graph(operation("z", "exp", "x", outputs=2), NEGATE), "it has 1 outputs, not 2"),
    (graph(operation("y", "iota", size={"dim": 1}), dims=[{"symbol": ["m"]}]), "dimension m"),
    (document(function(NEGATE, equalities=[[1, 2]])), "1 can never equal 2"),
    (document(function(NEGATE, equalities=[[{"dim": 1}, 2]]), dims=[{"fresh": ["m"]}]), "nsion m"),
    (document(dims=[{"max": [{"dim": 1}, 1]}]), "dimension 1: the dimension 1 is not among"),
    (document(dims=[{"//": [{"dim": 0}, 0]}]), "by zero"),
    (document(arrays=[{"dtype": "object", "shape": []}]), "'object' is not a dtype"),
    (document(arrays=[{"dtype": "int8", "shape": [-1]}]), "negative size"),
    (document(arrays=[{"dtype": "int8", "shape": [2**35]}]), "declared as 34,359,738,368 bytes"),
    (document(arrays=[{"dtype": "int8", "shape": [0, 2**50]}]), "elements of a tensor"),
    (graph(operation("y", "iota", size=2**50)), "elements of a tensor"),
    (graph(operation("y", "iota", size=2**5000)), "bits of an integer is 5,001"),
    (graph(operation("y", "exp", "x", outputs=10**9)), "number of values"),
    (chain(33, times=1), "nesting of functions is 33, and the limit is 32"),
    (chain(30, times=2), "number of values, with calls expanded"),
    (dims_of(lambda last: {"//": [last, 2]}, 1025), "nesting of a size is 1,025"),
    (dims_of(lambda last: {"sum": [[1, [last, last]]]}, 60), "degree of a size is 512"),
    (dims_of(lambda last: {"sum": [[1, [last] * 3], [1, []]]}, 60), "terms of a size"),
    (squaring(), "degree of a size is 512"),
    (product_of_sums(), "would have 2,048 terms"),
    (convention(results=deep_tree(33)), "nesting of a tree is 33"),
    (convention(arguments=[]), "it takes 0 tensors.*but the graph has 1 inputs"),
    (
        {
            **convention(results={"list": ["tensor", {"static": {"dim": 1}}]}),
            "dims": [{"fresh": ["?"]}] * 2,
        },
        r"returns the dimension \?, which no input has",
    ),
    (convention(results=None, assigned=[1]), "the assigned input 1 is not among"),
    (convention(results=named_tuple("a(exit())", "x")), "valid identifiers"),
    (convention(results=named_tuple("Pair", "x", "y")), "a distinct key for each"),
]


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("content", "cause"), BAD, ids=[cause[:30] for _, cause in BAD])
def test_a_bad_file_is_refused_with_its_name_and_the_cause(load, content, cause):
    with little_memory(), pytest.raises(FormatError, match=f"cannot load '.*model.abf': .*{cause}"):
        load(content)


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.multiple], ids=lambda op: op.name)
def test_no_op_makes_more_outputs_than_the_file_declares(load, op):
    counts = [name for name, kind in op.attrs.items() if kind.description == "an int"]
    for large in [None, *counts]:
        attrs = {name: 2**24 if name == large else 0 for name in counts}
        hostile = operation("z", op.name, "x", outputs=7, **attrs)
        with little_memory(), pytest.raises(FormatError):
            load(document(function(hostile, NEGATE, shape=[2**24])))


def test_a_document_past_the_size_limit_is_not_read(load, monkeypatch):
    monkeypatch.setattr("abstract_graph._files.limits.DOCUMENT_BYTES", 100)
    content = zipped(document())
    monkeypatch.delattr(zipfile.ZipFile, "read")
    with pytest.raises(FormatError, match=r"size of graph\.json in bytes is .* the limit is 100"):
        load(content)


def test_an_array_that_is_named_many_times_is_held_once(load):
    uses = [operation(f"c{i}", "constant", value={"array": 0}) for i in range(3)]
    fn = load(zipped(graph(*uses, NEGATE, arrays=[{"dtype": "int8", "shape": [4]}]), bytes(4)))
    assert np.shares_memory(*(op.attrs["value"] for op in fn.operations[:2]))


def test_a_file_cannot_start_a_backend(load, monkeypatch):
    started = []
    monkeypatch.setattr(registry, "_create", lambda *arguments: started.append(arguments))
    with pytest.raises(FormatError, match="'y' is a to_device"):
        load(graph(operation("y", "to_device", "x", device="torch")))
    assert not started


def test_a_field_of_a_named_tuple_is_never_code(load):
    fn = load(convention(results=named_tuple("Result", "x=exit()")))
    assert fn([1.0])._fields == ("_0",)


def test_a_size_with_many_nested_parts_prints_briefly(load):
    dims = []
    for level in range(5):
        below = {"dim": len(dims)}
        dims += [{"%": [below, 7 + i]} for i in range(40)]
        dims.append({"sum": [[1, [{"dim": 41 * level + 1 + i}]] for i in range(40)]})
    fn = load(document(function(operation("y", "iota", size={"dim": len(dims)})), dims=dims))
    assert len(str(fn)) < 50_000


def test_a_file_that_is_cut_anywhere_is_refused(load):
    for length in range(1, len(WITH_CONSTANTS), 5):
        with pytest.raises(FormatError, match="cut short"):
            load(WITH_CONSTANTS[:length])


def test_damage_to_the_bytes_is_refused_or_harmless(load):
    source, harmless = random.Random(0), 0
    # Outside the document, whose checksum is tested above, lies all that the zip reader trusts.
    places = [*range(40), *range(WITH_CONSTANTS.index(b"constants.bin") - 30, len(WITH_CONSTANTS))]
    for _ in range(600):
        data = bytearray(WITH_CONSTANTS)
        for _ in range(source.randint(1, 3)):
            at, width = source.choice(places), source.choice([1, 1, 1, 2, 4])
            new = source.choice([source.randbytes(width), b"\xff" * width, bytes(width)])
            data[at : at + source.choice([width] * 9 + [0])] = new
        try:
            fn = load(bytes(data))
        except FormatError:
            continue
        assert fn([2, 10, 100]).item() == 403
        harmless += 1
    assert 0 < harmless < 300


def slots(tree):
    """Each container of a document with each of its keys."""
    for key, child in tree.items() if type(tree) is dict else enumerate(tree):
        yield tree, key
        if type(child) in (dict, list):
            yield from slots(child)


ODD = [None, True, 0, 1, -1, 2, 33, 2**31, 2**63, 10**400, 0.5, "", "x", "tensor", [], {}, [[]]]


def mutate(tree, source):
    places = list(slots(tree))
    container, key = source.choice(places)
    old = container[key]
    alike = [c[k] for c, k in places if type(c[k]) is type(old) and (k == key or type(key) is int)]
    match source.randrange(8):
        case 0:
            del container[key]
        case 1:
            container[key] = copy.deepcopy(source.choice(ODD))
        case 2 if type(key) is int:
            container.insert(key, copy.deepcopy(old))
        case 3 | 4 if type(old) is int:
            container[key] += source.choice([-2, -1, 1, 2])
        case 3 | 4 | 5 if key == "op":
            container[key] = source.choice(sorted(OPS))
        case _:
            container[key] = copy.deepcopy(source.choice(alike))


def loops(fn):
    """The text of each subgraph that may run more than once."""
    return {
        str(value)
        for op in fn.operations
        for value in op.attrs.values()
        if isinstance(value, ab.AbstractFunction) and "while_loop" in {op.type, *value.op_types}
    }


def exercise(fn, path, finite):
    """Do all that a function offers. Running it may raise only what a graph can raise."""
    assert str(fn)
    assert fn.to_dot()
    fn.save(path)
    specs = [*fn.input_specs, *(s for op in fn.operations for s in op.output_specs)]
    if loops(fn) - finite or any(type(n) is int and n > 1000 for s in specs for n in s.shape or ()):
        return
    shapes = [[n if type(n) is int else 3 for n in spec.shape or ()] for spec in fn.input_specs]
    call = ab.context("numpy").create_operation("call")
    call.set_attr("function", fn)
    call.add_input_list(
        ab.ones(shape, dtype=spec.dtype).handle
        for shape, spec in zip(shapes, fn.input_specs, strict=True)
    )
    with contextlib.suppress(Error):
        for output in call.execute():
            array = np.asarray(output)
            assert (array.shape, array.dtype) == (output.shape, output.dtype.numpy)


def test_damage_to_the_document_is_refused_or_gives_a_working_function(load, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    with zipfile.ZipFile(FIXTURE) as archive:
        text, constants = archive.read("graph.json"), archive.read("constants.bin")
    loaded, finite = 0, loops(ab.load_function(FIXTURE))
    for seed in range(SEEDS):
        source, tree = random.Random(seed), json.loads(text)
        for _ in range(source.choice([1, 1, 2])):
            mutate(tree, source)
        try:
            fn = load(zipped(tree, constants))
        except FormatError:
            continue
        exercise(fn, tmp_path / "again.abf", finite)
        loaded += 1
    assert 0.1 < loaded / SEEDS < 0.9
