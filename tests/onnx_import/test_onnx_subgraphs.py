"""If, Loop and Scan, eagerly and traced."""

import numpy as np
import pytest
from onnx_models import assert_same, expected, floats, parse, traced

import abstract_api as ab
from abstract_api.errors import TracingError
from abstract_api.interop import from_onnx

f4 = np.float32
X, W = floats(3), f4([1.5, 0.5, 2])

IF = """g (float[n] x) => (float[n] y) {
    s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)
    y = If(c)<then_branch = t () => (float[n] r) { r = Mul(x, w) },
              else_branch = e () => (float[n] r) <float[3] inner = {1, 2, 3}> {
                  r = Sub(inner, x) }> }"""
FOR = """g (float[n] x) => (float[n] y, float[m,n] rows) {
    y, rows = Loop(count, yes, x)<
      body = b (int64 i, bool go, float[n] x0) => (bool on, float[n] x1, float[n] row) {
        on = Identity(go)  x1 = Mul(x0, w)  f = Cast<to=1>(i)  row = Add(x1, f) }> }"""
WHILE = """g (float[n] x) => (float[n] y) {
    y = Loop(limit, yes, x)<
      body = b (int64 i, bool go, float[n] x0) => (bool on, float[n] x1) {
        x1 = Mul(x0, w)  size = ReduceL1<keepdims=0>(x1)  on = Less(size, hundred) }> }"""
GROWING = """g (float[n] x) => (float[m] y) {
    y = Loop(count, yes, x)<
      body = b (int64 i, bool go, float[k] x0) => (bool on, float[j] x1) {
        on = Identity(go)  x1 = Concat<axis=0>(x0, w) }> }"""
APPENDING = """g (float[n] x) => (float[m,n] y) {
    empty = SequenceEmpty()
    all = Loop(count, yes, empty)<
      body = b (int64 i, bool go, seq(float[n]) s0) => (bool on, seq(float[n]) s1) {
        on = Identity(go)  f = Cast<to=1>(i)  item = Mul(x, f)  s1 = SequenceInsert(s0, item) }>
    y = ConcatFromSequence<axis=0, new_axis=1>(all) }"""
BY_LENGTH = """g (float[n] x) => (float y, float[n] sums) {
    n = Size(x)
    y, sums = Loop(n, yes, zero)<
      body = b (int64 i, bool go, float t0) => (bool on, float t1, float row) {
        on = Identity(go)  item = Gather(x, i)  t1 = Add(t0, item)  row = Identity(t1) }> }"""
SCAN = """g (float[n] x) => (float[3] y, float[3,n] rows) {
    y, rows = Scan(w, x)<num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
        body = b (float[3] h0, float item) => (float[3] h1, float[3] row) {
            m = Mul(h0, w)  h1 = Add(m, item)  row = Neg(h1) }> }"""


def model_of(text, **changes):
    arrays = {
        "w": W,
        "zero": f4(0),
        "hundred": f4(100),
        "yes": True,
        "count": 4,
        "limit": 2**63 - 1,
    }
    return parse(text, **arrays | changes)


@pytest.mark.parametrize(
    ("text", "changes", "ops"),
    [
        (IF, {}, {"cond"}),
        (FOR, {}, {"scan"}),
        (WHILE, {}, {"while_loop"}),
        (WHILE, {"limit": 2}, {"while_loop"}),
        (WHILE, {"yes": False}, {"while_loop"}),
        (WHILE.replace("limit, yes,", "limit, ,"), {}, {"while_loop"}),
        (GROWING, {}, set()),
        (APPENDING, {}, set()),
        (BY_LENGTH, {}, {"scan"}),
        (SCAN, {}, {"scan"}),
    ],
    ids=[
        "if",
        "for",
        "while",
        "limited",
        "never",
        "unconditional",
        "growing",
        "appending",
        "by_length",
        "scan",
    ],
)
def test_control_flow_agrees_with_onnxruntime(text, changes, ops):
    proto = model_of(text, **changes)
    model, function = from_onnx(proto), traced(proto)
    assert {"cond", "scan", "while_loop"} & set(function.op_types) == ops
    wanted = [expected(proto, x) for x in (X, -9 * X)]
    for x, outputs in zip((X, -9 * X), wanted, strict=True):
        assert_same(model(ab.asarray(x)), outputs)
        assert_same(function(x), outputs)
    assert_same(
        ab.vmap(model)(np.stack([X, -9 * X])), list(map(np.stack, zip(*wanted, strict=True)))
    )


def test_a_loop_of_no_steps_stacks_nothing():
    proto = model_of(FOR, count=0)
    for f in from_onnx(proto), traced(proto):
        assert_same(f(X), [X, np.zeros((0, 3), f4)])


@pytest.mark.parametrize("compile", [lambda f: f, ab.jit], ids=["eager", "jit"])
def test_gradients_reach_the_weights_that_a_body_captures(compile):
    gradient = compile(ab.grad(lambda model: ab.sum(model(X)[0])))(from_onnx(model_of(FOR)))
    assert_same(gradient.named_parameters()["w"], [4 * X * W**3])


def test_the_initializers_of_a_branch_are_parameters():
    assert from_onnx(model_of(IF)).named_parameters()["inner"].tolist() == [1, 2, 3]


def test_stacking_an_unknown_number_of_rows_works_only_eagerly():
    proto = model_of(
        FOR.replace("on = Identity(go)", "s = ReduceL1<keepdims=0>(x0) on = Less(s, hundred)"),
        count=50,
    )
    assert_same(from_onnx(proto)(ab.asarray(X)), expected(proto, X))
    with pytest.raises(TracingError, match="their number depends on data"):
        traced(proto)


def test_branches_of_different_shapes_work_only_eagerly():
    proto = model_of(
        IF.replace("Mul(x, w)", "Concat<axis=0>(x, w)")
        .replace("float[n] r", "r")
        .replace("float[n] y", "y")
    )
    assert_same(from_onnx(proto)(ab.abs(X)), expected(proto, abs(X)))
    with pytest.raises(TracingError, match="agree in shape"):
        ab.jit(from_onnx(proto))(X)


def test_each_step_draws_numbers_of_its_own():
    model = from_onnx(model_of(FOR.replace("Add(x1, f)", "RandomUniformLike(x1)")))
    rows = np.asarray(model(X, key=ab.random.key(0))[1])
    assert len(np.unique(rows)) == rows.size
    assert_same(ab.jit(lambda key: model(X, key=key)[1])(ab.random.key(0)), [rows])
