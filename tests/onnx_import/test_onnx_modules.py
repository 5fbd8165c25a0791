"""An imported model as a module: its calls, its parameters, its transforms and its files."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_models import assert_same, expected, floats, parse, traced
from optional_packages import onnx

import abstract_api as ab
from abstract_api.errors import (
    ArgumentError,
    DTypeError,
    ShapeError,
    TracingError,
    UnsupportedError,
)
from abstract_api.interop import from_onnx

FIXTURE = Path(__file__).parents[1] / "fixtures" / "onnx_module_v1.pkl"
f4 = np.float32
W, B, X = floats(3, 2), floats(2), floats(4, 3)


def layer():
    text = """g (float[n,3] x, float[n,2] "skip/in") => (float[n,2] y, float[n,2] h) {
        h = Gemm(x, "fc.weight", "fc.bias")  t = Tanh(h)  y = Add(t, "skip/in") }"""
    return parse(text, **{"fc.weight": W, "fc.bias": B})


def test_inputs_go_by_position_or_name(device):
    model, skip = from_onnx(layer()), floats(4, 2)
    wanted = [np.tanh(X @ W + B) + skip, X @ W + B]
    assert_same(model(X, skip), wanted)
    assert_same(model(ab.asarray(X), **{"skip/in": skip.tolist()}), wanted)
    assert model(**{"skip/in": skip, "x": X})[0].device is ab.zeros(1).device


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ([X], {}, ArgumentError, "not given the input 'skip/in'"),
        ([X] * 3, {}, ArgumentError, "given 3 inputs"),
        ([X], {"x": X}, ArgumentError, "'x' twice"),
        ([X], {"z": X}, ArgumentError, r"no input 'z'. It takes \(x: float32\[n, 3\], "),
        ([X.astype("f8"), X], {}, DTypeError, r"takes x: float32\[n, 3\], not a float64"),
        ([X[0], X], {}, ShapeError, "takes x"),
        ([X, X], {}, ShapeError, "takes skip/in"),
    ],
)
def test_a_bad_call_says_what_the_model_takes(args, kwargs, error, message):
    with pytest.raises(error, match=message):
        from_onnx(layer())(*args, **kwargs)


def test_an_input_with_an_initializer_is_optional():
    model = from_onnx(parse("g (float[2] b, float[2] x) => (float[2] y) { y = Sub(x, b) }", b=B))
    assert_same(model(B * 3), [B * 2])
    assert_same(model(B, b=B * 3), [B * -2])
    assert list(model.named_parameters()) == ["b"]


def test_assigning_to_a_result_changes_no_input_and_no_parameter():
    model = from_onnx(parse("g (float[2] x) => (float[2] x, float[2] b) {}", b=B))
    x = ab.zeros(2)
    for result in model(x):
        result += 1
    assert_same(model(x), [0 * B, B])


def test_only_weights_are_trained():
    text = """g (float[n,2,2] x) => (float[n,2,4] y) {
        a = BatchNormalization(x, gamma, beta, mean, var)
        all = Concat<axis=0>(ones, two)  b = Resize(a, , all)
        w = DequantizeLinear(q, step)  c = Mul(b, w)  d = Mul(c, literal)
        y = Reshape(d, shape) }"""
    arrays = {"gamma": B, "beta": B, "mean": B, "var": B * B, "ones": f4([1, 1]), "two": f4([2])}
    arrays |= {"q": np.int8([1, 2, 3, 4]), "step": f4([0.5]), "literal": f4(3), "shape": [0, 2, 4]}
    proto, x = parse(text, **arrays), floats(3, 2, 2)
    model = from_onnx(proto)
    flags = dict(zip(model.named_parameters(), ab.tree.leaves(ab.nn.trainable(model)), strict=True))
    frozen = dict.fromkeys(["mean", "var", "q", "step", "literal"], False)
    assert flags == {"gamma": True, "beta": True, **frozen}
    assert_same(ab.jit(lambda model, x: model(x))(model, x), expected(proto, x))


def test_weights_stay_parameters_when_a_shape_depends_on_them():
    text = """g (float[2] x) => (float[m] y) {
        h = Mul(x, w)  total = ReduceSum<keepdims=0>(h)  y = Range(zero, total, one) }"""
    model = from_onnx(parse(text, w=f4([1, 2]), zero=f4(0), one=f4(1)))
    assert list(model.named_parameters()) == ["w"]
    assert model(ab.ones(2)).tolist() == [0, 1, 2]
    with pytest.raises(TracingError, match="depends on data"):
        ab.jit(model)(ab.ones(2))


def test_gradients_and_vmap(device):
    model, skip = from_onnx(layer()), np.zeros((4, 2), f4)
    grads = ab.jit(ab.grad(lambda model: ab.sum(model(X, skip)[0])))(model).named_parameters()
    slopes = 1 - np.tanh(X @ W + B) ** 2
    assert_same((grads["fc.weight"], grads["fc.bias"]), [X.T @ slopes, slopes.sum(0)])
    batch = floats(5, 4, 3)
    assert_same(ab.vmap(lambda x: model(x, skip)[1])(batch), [batch @ W + B])


SHAPE_PROGRAMS = {
    "reshape": "p = Mul(b, n)  t = Concat<axis=0>(p, minus)  y = Reshape(x, t)",
    "product": "p = ReduceProd(s)  y = Reshape(x, p)",
    "expand": """t = Concat<axis=0>(b, minus, n)  e = Equal(t, minus)  u = Where(e, one, t)
        r = Slice(x, zero, one, one)  c = Slice(r, zero, one, two)  y = Expand(c, u)""",
    "halves": "m = Add(n, one)  h = Div(m, two)  y = Slice(x, h, n, one)",
    "towards zero": "m = Sub(two, n)  h = Div(m, two)  y = Slice(x, zero, h, one)",
    "as floats": """f = Cast<to=1>(n)  g = Mul(f, ratio)  h = Ceil(g)  m = Cast<to=7>(h)
        t = Concat<axis=0>(b, m)  y = ConstantOfShape(t)""",
    "as a number": "f = Cast<to=1>(n)  r = Sqrt(f)  y = Div(x, r)",
    "range": """m = Squeeze(n)  z = Squeeze(zero)  o = Squeeze(two)  r = Range(z, m, o)
        y = Gather<axis=1>(x, r)""",
    "look-up": "i = Mod(n, two)  m = Gather(s, i)  y = ConstantOfShape(m)",
    "pads": """r = Mod(n, two)  k = ConstantOfShape<value=int64[1]{0}>(two)
        p = Concat<axis=0>(k, zero, b, r, zero)  y = Pad(x, p)""",
    "comparison": "c = Greater(n, b)  m = Where(c, b, n)  y = Slice(x, zero, m, one)",
    "last": "m = Sub(n, one)  i = Squeeze(m)  y = Gather<axis=1>(x, i)",
}


@pytest.mark.parametrize("body", SHAPE_PROGRAMS.values(), ids=SHAPE_PROGRAMS)
def test_shape_arithmetic_stays_symbolic(body):
    start = "s = Shape(x)  b = Gather(s, zero)  n = Gather(s, one)"
    numbers = {"zero": [0], "one": [1], "two": [2], "minus": [-1], "ratio": f4([0.75])}
    proto = parse(f"g (float[batch,length,2] x) => (y) {{ {start} {body} }}", **numbers)
    function = traced(proto)
    for x in floats(2, 5, 2), floats(7, 4, 2), floats(1, 1, 2):
        assert_same(function(x), expected(proto, x))
        assert_same(from_onnx(proto)(x), expected(proto, x))


def test_a_shape_that_is_an_input_is_traced_only_from_the_host():
    model = from_onnx(parse("g (float[4,3] x, int64[2] s) => (float[a,b] y) { y = Reshape(x, s) }"))
    assert model(X, ab.asarray([2, 6])).shape == (2, 6)
    assert ab.jit(lambda x: model(x, np.array([6, 2])))(X).shape == (6, 2)
    with pytest.raises(
        TracingError, match=r"Reshape node 'y' needs the values of its input 'shape'"
    ):
        ab.jit(model)(X, ab.asarray([2, 6]))


NORM = """m = ReduceMean<axes=[{0}]>(x)  c = Sub(x, m)  q = Pow(c, two)
    v = ReduceMean<axes=[{1}]>(q)
    e = Add(v, eps)  r = Sqrt(e)  n = Div(c, r)  s = Mul(n, w)  y = Add({2}, s)"""
GELU = "d = Div(x, {0})  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)"
ATTENTION = """k = Transpose<perm=[0,2,1]>(x)  d = MatMul(x, k)  s = Div(d, root)  m = Add(s, {0})
    p = Softmax<axis={1}>(m)  y = MatMul(p, x)"""


@pytest.mark.parametrize(
    ("body", "composite", "is_found"),
    [
        (NORM.format(-1, -1, "w"), "layer_norm", True),
        (NORM.format(-1, -1, "x"), "layer_norm", True),
        (NORM.format(1, 1, "w"), "layer_norm", True),
        (NORM.format(1, -1, "w"), "layer_norm", False),
        (
            "q = Mul(x, x) v = ReduceMean<axes=[2]>(q) e = Add(v, eps) r = Sqrt(e) y = Div(x, r)",
            "rms_norm",
            True,
        ),
        (GELU.format("root"), "gelu", True),
        (GELU.format("two"), "gelu", False),
        ("s = Sigmoid(x)  y = Mul(s, x)", "silu", True),
        (ATTENTION.format("mask", 2), "attention", True),
        (ATTENTION.format("mask", 1), "attention", False),
        (ATTENTION.format("wide", -1), "attention", False),
    ],
)
def test_small_ops_arrive_as_a_composite_where_they_are_one(body, composite, is_found):
    mask = np.triu(np.full((4, 4), np.finfo(f4).min))  # Its first row hides everything.
    scalars = {"one": f4(1), "two": f4(2), "half": f4(0.5), "root": f4(2**0.5), "eps": f4(0.1)}
    arrays = {"w": floats(3), "mask": mask, "wide": floats(5, 1, 4, 4), **scalars}
    proto, x = parse(f"g (float[n,4,3] x) => (y) {{ {body} }}", 11, **arrays), floats(2, 4, 3)
    function = traced(proto)
    assert (composite in function.op_types) == is_found
    assert_same(function(x), expected(proto, x))


def test_all_missing_ops_are_listed_at_once():
    text = """g (float[2] x, bool c) => (float[2] y) {
        a = acme.First(x)  b = local.F(a)
        y = If(c)<then_branch = t () => (float[2] r) { r = acme.Inner(b) },
                  else_branch = e () => (float[2] r) { r = Unheard(b) }> }
        <domain: "local", opset_import: ["acme": 1]> F (p) => (q) { q = acme.Deep(p) }"""
    with pytest.raises(UnsupportedError, match=r"Unheard, acme\.Deep, acme\.First, acme\.Inner\. "):
        from_onnx(parse(text))


@pytest.mark.parametrize("name", ["acme.Scale", "Scale"])
def test_ops_can_be_supplied_and_replaced(name):
    body = 'a, b = acme.Scale<by=2.0, how="up">(x)  s = Sigmoid(a)  m = Mul(a, s)  y = Add(m, b)'
    proto = parse(f"g (float[2] x) => (float[2] y) {{ {body} }}")
    ops = {name: lambda x, *, by, how: (x * by, x * len(how)), "Sigmoid": ab.ones_like}
    assert_same(ab.jit(from_onnx(proto, ops=ops))(B), [4 * B])
    with pytest.raises(ArgumentError, match="must return 2 tensor"):
        from_onnx(proto, ops={name: lambda x, **_: x})(B)


def test_functions_take_attributes_defaults_overloads_and_each_other():
    text = """g (float[2] x) => (float[2] y) {
        a = local.Twice<slope=0.5>(x)  b = local.Leak(a)  c = local.Leak:other(b)
        y = local.Twice(c) }
        <domain: "local", opset_import: ["": 18]>
        Leak <alpha: float = 0.25> (x, low) => (y) {
            a = LeakyRelu<alpha: float = @alpha>(x)  y = Clip(a, low) }
        <domain: "local", overload: "other", opset_import: ["": 18]>
        Leak (x) => (y) { y = Add(x, x) }
        <domain: "local", opset_import: ["local": 1]>
        Twice <slope> (x) => (y) {
            a = local.Leak<alpha: float = @slope>(x)  y = local.Leak<alpha: float = @slope>(a) }"""
    assert from_onnx(parse(text))([-256.0, 1.0]).tolist() == [-2, 2]


def test_an_op_that_the_standard_defines_by_a_function_is_expanded():
    if not onnx.defs.has("Pack"):
        pytest.skip("this release of onnx has no Pack")
    text = "g (uint8[4] x) => (uint8[2] y) { a = Add(x, x)  y = Pack<bits=4>(a) }"
    assert from_onnx(parse(text, 29))([1, 2, 3, 4]).tolist() == [0x42, 0x86]
    with pytest.raises(ab.errors.FormatError, match="axis is out of range"):
        from_onnx(parse(text.replace("bits=4", "bits=4, axis=5"), 29))


def test_any_names_survive_a_checkpoint(tmp_path):
    names = ["a", "a.b", "0", "w[0]", "/x/y:0", "onnx::MatMul_7", "*", "é .", "self"]
    operands = ", ".join(f'"{name}"' for name in names)
    arrays = {name: floats(2, seed=i) for i, name in enumerate(names)}
    model = from_onnx(parse(f"g () => (y) {{ y = Sum({operands}) }}", **arrays))
    assert list(model.named_parameters()) == names
    ab.save(tmp_path / "weights.safetensors", model)
    loaded = ab.load(tmp_path / "weights.safetensors", like=ab.tree.map(ab.zeros_like, model))
    assert_same(ab.jit(loaded)(), [sum(arrays.values())])


def test_two_imports_are_one_structure_and_the_proto_is_left_alone():
    proto = layer()
    before = proto.SerializeToString()
    assert ab.tree.structure(from_onnx(proto)) == ab.tree.structure(from_onnx(before))
    assert proto.SerializeToString() == before
    other = copy.deepcopy(proto)
    other.graph.node[1].op_type = "Relu"
    assert ab.tree.structure(from_onnx(proto)) != ab.tree.structure(from_onnx(other))


def test_what_is_saved_runs_without_onnx(tmp_path):
    model = ab.tree.map(lambda leaf: 2 * leaf, from_onnx(layer()))
    ab.save(tmp_path / "weights.safetensors", model)
    ab.trace(model, ab.TensorSpec(("n", 3)), ab.TensorSpec(("n", 2))).save(tmp_path / "graph.abf")
    (tmp_path / "module.pkl").write_bytes(pickle.dumps(from_onnx(layer())))
    program = """if True:
        import pickle, sys
        sys.modules.update(onnx=None, torch=None)
        import abstract_api as ab
        model = ab.load("weights.safetensors", like=pickle.load(open("module.pkl", "rb")))
        for f in model, ab.load_function("graph.abf"):
            print(*f(ab.ones((1, 3)), ab.ones((1, 2)))[1][0].tolist())
    """
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    np.testing.assert_allclose(f4(output.split()), np.tile(2 * (W.sum(0) + B), 2), rtol=1e-5)


def test_a_pickle_of_the_first_format_still_opens():
    """It is `If(c, Gelu(x) * w, Reshape(x, [-1]))` with `w = [2, 3]`. Never write it again."""
    data = FIXTURE.read_bytes()
    model, x = pickle.loads(data), f4([10, -10])
    assert b"._" not in data.replace(b"numpy._core", b"")
    assert_same((model(x, True), model(x, False)), [f4([20, 0]), x])


def test_a_range_may_step_by_a_symbolic_size():
    proto = parse(
        """g (float[n,m] x) => (y) <int64 one = {1}> {
            all = Size(x)  shape = Shape(x)  m = Gather(shape, one)  y = Range(one, all, m) }"""
    )
    for x in floats(3, 4), floats(2, 1), floats(0, 2):
        assert_same(traced(proto)(x), expected(proto, x))


@pytest.mark.parametrize("fill", [-1e9, 1e9])
def test_a_row_of_a_mask_swamps_the_scores_whatever_its_sign(fill):
    proto = parse("""g (float[3,3] x, float[3,3] mask) => (y) {
        dots = MatMul(x, x)  scores = Add(dots, mask)  w = Softmax(scores)  y = MatMul(w, x) }""")
    inputs = floats(3, 3), np.array([[0] * 3, [fill] * 3, [0, fill, 0]], f4)
    assert_same(from_onnx(proto)(*inputs), expected(proto, *inputs))


@pytest.mark.parametrize("mode", ["half_pixel", "pytorch_half_pixel", "align_corners"])
def test_a_bilinear_resize_is_exported_as_it_came(mode):
    text = f"""g (float[1,2,5,6] x) => (y) {{
        y = Resize<mode="linear", coordinate_transformation_mode="{mode}">(x, "", "", sizes) }}"""
    proto, x = parse(text, sizes=np.array([1, 2, 10, 9])), floats(1, 2, 5, 6)
    again = traced(proto).to_onnx()
    assert [node.op_type for node in again.graph.node] == ["Resize"]
    assert_same(tuple(expected(again, x)), expected(proto, x))


@pytest.mark.parametrize(("bias_shape", "count"), [((3, 3), 1), ((2, 3, 3), 0)])
def test_attention_may_add_a_position_bias_before_its_mask(bias_shape, count):
    text = """g (float[3,3] x, float[3,3] mask) => (y) {
        dots = MatMul(x, x)  biased = Add(dots, bias)  scores = Add(biased, mask)
        w = Softmax(scores)  y = MatMul(w, x) }"""
    proto = parse(text, bias=floats(*bias_shape, seed=1))
    inputs = floats(3, 3), np.array([[0] * 3, [-3e38] * 3, [0, -3e38, 0]], f4)
    function = traced(proto)
    assert [operation.type for operation in function.operations].count("attention") == count
    assert_same(function(*inputs), expected(proto, *inputs))


def test_the_right_factor_of_a_product_is_held_with_dense_columns():
    model = from_onnx(parse("g (float[n,3] x) => (y) { y = MatMul(x, w) }", w=W))
    assert np.asarray(model.named_parameters()["w"]).flags.f_contiguous


def test_weights_with_dense_columns_train_in_place_and_are_saved(device, tmp_path):
    model = from_onnx(parse("g (float[n,3] x) => (y) { y = MatMul(x, w) }", w=W))
    ab.save(tmp_path / "w.safetensors", model)
    assert_same(ab.load(tmp_path / "w.safetensors", like=model)(X), [X @ W])

    def step(model):
        return ab.tree.map(ab.subtract, model, ab.grad(lambda m: ab.sum(m(X)))(model))

    step = ab.jit(step, donate_argnums=0)
    assert_same(step(step(model)).named_parameters()["w"], [W - 2 * X.sum(0)[:, None]])
