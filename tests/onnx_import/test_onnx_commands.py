"""`abstract-api convert`, and `inspect` of an ONNX file."""

import pytest
from onnx_models import assert_same, expected, floats, parse
from optional_packages import onnx

import abstract_api as ab
from abstract_api._cli import main

LAYER = """layer (float[batch,3] "in/x") => (float[batch,2] probabilities, float[batch,2] logits) {
    logits = MatMul("in/x", w)  probabilities = Softmax(logits) }"""


def written(path, text):
    path.write_bytes(parse(text, w=floats(3, 2)).SerializeToString())
    return str(path)


def test_convert_goes_there_and_back(tmp_path):
    first, x = written(tmp_path / "a.onnx", LAYER), floats(5, 3)
    graph, second = str(tmp_path / "b.abf"), str(tmp_path / "c.onnx")
    assert main(["convert", first, graph]) == main(["convert", graph, second, "--opset", "20"]) == 0
    assert_same(ab.load_function(graph)(x), expected(first, x))
    assert_same(tuple(expected(second, x)), expected(first, x))
    model = onnx.load(second)
    values = [*model.graph.input, *model.graph.output]
    assert [value.name for value in values] == ["in/x", "probabilities", "logits"]
    assert {value.type.tensor_type.shape.dim[0].dim_param for value in values} == {"batch"}
    assert (model.graph.name, model.opset_import[0].version) == ("layer", 20)


def test_our_own_export_comes_back_with_its_checks(tmp_path):
    paths = [str(tmp_path / name) for name in ("a.abf", "b.onnx", "c.abf")]
    specs = [*[ab.TensorSpec(("n", 2))] * 2, ab.TensorSpec(("m",), ab.int64)]
    ab.trace(lambda x, y, i: ab.reshape(x + y, (-1,))[i], *specs).save(paths[0])
    onnx.save(ab.load_function(paths[0]).to_onnx(), paths[1])
    assert main(["convert", *paths[1:]]) == 0
    function, x = ab.load_function(paths[2]), floats(3, 2)
    assert_same(function(x, x, [5, -2]), [2 * x[2, ::-1]])
    with pytest.raises(ab.errors.ShapeError):
        function(x, x[:1], [0])
    with pytest.raises(ab.errors.IndexingError):
        function(x, x, [6])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[n] x) => (y) { y = NonZero(x) }", "in the NonZero node 'y'"),
        ("g (float[] x) => (y) { y = Relu(x) }", "known rank"),
        ("g (float[n] x) => (y) { y = acme.Op(x) }", "acme.Op"),
    ],
)
def test_a_conversion_that_fails_leaves_the_old_file(tmp_path, capsys, text, message):
    (tmp_path / "old.abf").write_text("old")
    assert main(["convert", written(tmp_path / "a.onnx", text), str(tmp_path / "old.abf")]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "old.abf").read_text() == "old"


@pytest.mark.parametrize("name", ["model.onnx", "model"])
def test_inspect_reads_onnx(tmp_path, capsys, name):
    path = written(tmp_path / name, LAYER.replace("Softmax", "acme.Squash"))
    assert main(["inspect", path, "--graph"]) == 0
    assert {
        "opsets: ai.onnx 18, local 1, acme 1",
        "  in/x: float32[batch, 3]",
        "  logits: float32[batch, 2]",
        "initializers: 1 (6 values, 24 bytes)",
        "  MatMul: 1",
        "missing ops: acme.Squash",
        "logits = MatMul(in/x, w)",
    } <= set(capsys.readouterr().out.splitlines())


def test_a_cut_file_is_reported(tmp_path, capsys):
    (tmp_path / "cut.onnx").write_bytes(parse(LAYER).SerializeToString()[:40])
    assert main(["inspect", str(tmp_path / "cut.onnx")]) == 2
    assert "cut short" in capsys.readouterr().err


def test_sizes_that_an_exporter_did_not_know_need_not_be_equal(tmp_path):
    proto, paths = parse("g (float[a,b] x) => (y) { y = Relu(x) }"), ["a.onnx", "b.abf"]
    for dim in proto.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = "?"
    onnx.save(proto, tmp_path / paths[0])
    assert main(["convert", *(str(tmp_path / name) for name in paths)]) == 0
    x = floats(2, 3)
    assert_same(ab.load_function(tmp_path / paths[1])(x), expected(proto, x))


def test_fixing_a_size_converts_a_model_whose_rank_depends_on_it(tmp_path, capsys):
    squeeze = """g (float[batch,n] x) => (y) <int64[1] one = {1}> {
        n = Shape<start=1>(x)  is_one = Equal(n, one)
        y = If(is_one) <then_branch = a () => (p) { p = Squeeze(x, one) },
                        else_branch = b () => (q) { q = Identity(x) }> }"""
    paths = written(tmp_path / "a.onnx", squeeze), str(tmp_path / "b.abf")
    for options, message in [([], "with that size fixed"), (["--size", "m=1"], "no size 'm'")]:
        assert main(["convert", *paths, *options]) == 2
        assert message in capsys.readouterr().err
    assert main(["convert", *paths, "--size", "n=1"]) == 0
    x = floats(3, 1)
    assert_same(ab.load_function(paths[1])(x), [x[:, 0]])
