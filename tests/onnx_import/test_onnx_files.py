"""Files that are cut, malformed or hostile, and external data."""

import os
import random

import numpy as np
import pytest
from onnx_models import assert_same, floats, parse
from optional_packages import onnx

from abstract_api.errors import ArgumentError, Error, FormatError
from abstract_api.interop import from_onnx

W = floats(2, 3)
ADD = "g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }"


def saved(folder, **entries):
    """The path of a model whose weight is external, with these entries to describe it."""
    proto = parse(ADD, w=W)
    tensor = proto.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_from_the_folder_or_below(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(b"abc" + W.tobytes() + b"z")
    path = saved(tmp_path, location="data/w.bin", offset=3, length=24)
    assert_same(from_onnx(path)(W), [2 * W])
    monkeypatch.chdir(tmp_path)
    assert_same(from_onnx("model.onnx")(W), [2 * W])
    with pytest.raises(FormatError, match="Pass the model's path"):
        from_onnx(onnx.load(path, load_external_data=False))


def test_a_model_and_its_data_may_be_links_into_one_folder(tmp_path):
    blob = saved(tmp_path / "blobs", location="w.bin")
    (tmp_path / "blobs/1f").write_bytes(W.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(blob)
    (tmp_path / "snapshot/w.bin").symlink_to("../blobs/1f")
    assert_same(from_onnx(tmp_path / "snapshot/model.onnx")(W), [2 * W])


@pytest.mark.parametrize(
    "location", ["../w.bin", "{}/w.bin", "link", "up/w.bin", "a/../../w.bin", "..\\w.bin", ""]
)
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    (tmp_path / "w.bin").write_bytes(W.tobytes())
    path = saved(tmp_path / "model", location=location.format(tmp_path))
    (tmp_path / "model/link").symlink_to("../w.bin")
    (tmp_path / "model/up").symlink_to("..")
    with pytest.raises(FormatError, match="outside the model's folder"):
        from_onnx(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"offset": 4}, "from offset 4"),
        ({"offset": -4}, "from offset -4"),
        ({"offset": "ten"}, "not a number"),
        ({"length": 2**60}, "need 24"),
        ({"location": "absent"}, "No such file"),
        ({"location": "pipe"}, "not a regular file"),
    ],
)
def test_external_data_must_be_all_there(tmp_path, entries, message):
    (tmp_path / "w.bin").write_bytes(W.tobytes())
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FormatError, match=message):
        from_onnx(saved(tmp_path, **{"location": "w.bin"} | entries))


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    proto = parse(ADD, w=W)
    del proto.opset_import[1:]
    data = proto.SerializeToString()
    for size in range(len(data)):
        (tmp_path / "cut.onnx").write_bytes(data[:size])
        with pytest.raises(FormatError, match=r"cut\.onnx"):
            from_onnx(tmp_path / "cut.onnx")


def test_a_damaged_file_gives_only_our_errors():
    text = """g (float[1,2,3] x, bool c) => (y) {
        k = Constant<value_ints=[0, -1]>()  a = local.F<n=2>(x)  r = Reshape(a, k)
        y = If(c)<then_branch = t () => (p) { p = Softmax<axis=1>(r) },
                  else_branch = e () => (q) { q = Cast<to=1>(r) }> }
        <domain: "local", opset_import: ["": 18]>
        F <n> (x) => (y) { y = Concat<axis: int = @n>(x, x) }"""
    data, rng, refused = parse(text, w=W).SerializeToString(), random.Random(0), 0
    for _ in range(1500):
        damaged = bytearray(data)
        for _ in range(rng.choice([1, 1, 2])):
            damaged[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.randrange(12)])
        try:
            from_onnx(bytes(damaged))(W[None], True)
        except Error as error:
            refused += isinstance(error, FormatError)
    assert refused > 750


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(z)", "'z', which nothing before it defines"),
        ("a = Relu(y)  y = Relu(a)", "cycle"),
        ("a = Relu(x)", "an output needs the value 'y'"),
        ("y = Relu(x)  y = Relu(x)", "defined twice"),
        ("y = Relu(x, x)", "cannot have 2 inputs"),
        ("y = Add(x, )", "Add node"),
        ("y = Concat(x, x)", "lacks its attribute axis"),
        ("y = Softmax<axis=1.0>(x)", "must be INT"),
        ("y = Relu<slope=1>(x)", "unknown attribute 'slope'"),
        ("y = other.Op(x)", "no opset"),
        ("y = Cast<to=999>(x)", "unknown element type"),
        ("s = Constant<value_ints=[1000000, 1000000]>()  y = ConstantOfShape(s)", "limit"),
        ("s = Constant<value_ints=[-2]>()  y = Expand(x, s)", "negative size"),
    ],
)
def test_a_malformed_graph_is_refused(body, message):
    with pytest.raises(FormatError, match=message):
        from_onnx(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_a_huge_shape_that_is_computed_is_refused_at_the_call():
    text = "g () => (y) { s = Mul(n, n)  y = ConstantOfShape(s) }"
    with pytest.raises(FormatError, match="limit"):
        from_onnx(parse(text, n=[10**6]))()


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([2, 4], "has 24 bytes"),
        ([2**31, 2], "has 24 bytes"),
        ([2**40, 2**40], "limit"),
        ([-2, -3], "negative"),
        ([1] * 99, "over 32 axes"),
    ],
)
def test_declared_sizes_are_checked_before_they_are_used(dims, message):
    proto = parse(ADD, w=W)
    proto.graph.initializer[0].dims[:] = dims
    with pytest.raises(FormatError, match=message):
        from_onnx(proto)


def test_a_sparse_initializer_is_made_dense_within_a_limit():
    proto, array = parse(ADD), onnx.numpy_helper.from_array
    sparse = onnx.helper.make_sparse_tensor(array(W[0, :2], "w"), array(np.array([0, 1])), [2, 3])
    proto.graph.sparse_initializer.append(sparse)
    assert_same(from_onnx(proto)(0 * W), [W * np.float32([[1, 1, 0], [0, 0, 0]])])
    proto.graph.sparse_initializer[0].dims[:] = [2**16, 2**16]
    with pytest.raises(FormatError, match="limit"):
        from_onnx(proto)


def chain(count, body, last):
    """A model of functions F0, F1 and so on, each of which has this body with the next in it."""
    bodies = [body.format(f"local.F{i + 1}") for i in range(count)] + [last]
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = [f"{header} F{i} (x) => (y) {{ {each} }}" for i, each in enumerate(bodies)]
    return parse("g (float[2] x) => (float[2] y) { y = local.F0(x) }" + " ".join(functions))


@pytest.mark.parametrize(
    ("count", "body", "last", "message"),
    [
        (2, "y = {0}(x)", "y = local.F0(x)", "calls itself"),
        (30, "a = {0}(x)  y = {0}(a)", "y = Relu(x)", "524,288 nodes"),
        (2000, "y = {0}(x)", "y = Relu(x)", "32 deep"),
        (12, "a = {0}(x)  y = {0}(a)", f"y = Constant<value_ints={[0] * 10**4}>()", "operands"),
    ],
    ids=["recursive", "doubling", "deep", "wide"],
)
def test_functions_cannot_expand_without_end(count, body, last, message):
    with pytest.raises(FormatError, match=message):
        from_onnx(chain(count, body, last))


@pytest.mark.parametrize("depth", [40, 400])
def test_subgraphs_cannot_nest_without_end(depth):
    proto = parse("g (bool c) => (bool y) {}")
    graph, leaf = proto.graph, parse("g () => (bool c) {}").graph
    for _ in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=["y"])
        node.attribute.append(onnx.helper.make_attribute("else_branch", leaf))
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name="y")
    with pytest.raises(FormatError, match="32 deep"):
        from_onnx(proto)


def test_names_from_a_file_are_shown_printable():
    proto = parse(ADD, w=W)
    proto.graph.node[0].op_type = "Add\x1b[2J"
    with pytest.raises(Error, match=r"Add\\x1b") as caught:
        from_onnx(proto)
    assert "\x1b" not in str(caught.value)


def test_what_is_no_model_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="not a GraphProto"):
        from_onnx(parse(ADD).graph)
    with pytest.raises(FileNotFoundError):
        from_onnx(tmp_path / "absent.onnx")
