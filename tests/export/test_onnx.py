"""Exported models, as onnxruntime runs them."""

import inspect
import runpy
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import abstract_api as ab
from abstract_api.errors import UnsupportedError
from onnx_coverage import ModelFailed, load

EXAMPLE = Path(__file__).parents[2] / "examples" / "export_onnx.py"


def spec(*shape, dtype=ab.float32):
    return ab.TensorSpec(shape, dtype)


def exported(f, *specs):
    return load(ab.trace(f, *specs).to_onnx())


def counting(*shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int), dtype=dtype).reshape(shape)


def assert_same(found, expected):
    """The same dtype, shape, values and signs of zero."""
    np.testing.assert_array_equal(found, expected, strict=True)
    zeros = np.asarray(expected) == 0
    np.testing.assert_array_equal(np.signbit(found)[zeros], np.signbit(expected)[zeros])


def declared(values):
    return {
        value.name: [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]
        for value in values
    }


# The interface of a model


def test_inputs_and_outputs_have_the_functions_names_and_dimensions():
    def f(params, x):
        return {"y": x @ params["w"], "twice": ab.concat([x, x])}

    function = ab.trace(f, {"w": spec(2, 3)}, spec("batch", 2))
    model = function.to_onnx()
    assert isinstance(model, onnx.ModelProto)
    assert (model.ir_version, [entry.version for entry in model.opset_import]) == (8, [18])
    assert declared(model.graph.input) == {"params.w": [2, 3], "x": ["batch", 2]}
    assert declared(model.graph.output) == {
        "output.y": ["batch", 3],
        "output.twice": ["2*batch", 2],
    }


def test_names_can_be_chosen_even_those_that_nodes_would_have():
    function = ab.trace(lambda x, y: (x * y + 1, x), spec(2), spec(2))
    model = function.to_onnx(input_names=["v0", "y"], output_names=("v1", "x"))
    assert [*declared(model.graph.input), *declared(model.graph.output)] == ["v0", "y", "v1", "x"]
    assert [y.tolist() for y in load(model)(counting(2), counting(2) + 3)] == [[1, 5], [0, 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"opset": n}, r"`opset` is an int from 14 to \d+") for n in (13, 999, "18", 18.0, None)),
        ({"output_names": ["a"]}, r"each output, which makes 2 \(.*\), and not 1"),
        ({"input_names": []}, "each input, which makes 1"),
        ({"output_names": "ab"}, "a list of non-empty strs"),
        ({"output_names": ["a", ""]}, "a list of non-empty strs"),
        ({"output_names": ["a", "a"]}, "2 of the inputs and outputs would be called 'a'"),
        ({"output_names": ["a", "x"]}, "would be called 'x'"),
    ],
)
def test_a_bad_opset_or_name_is_refused(arguments, message):
    with pytest.raises(ab.errors.ArgumentError, match=message):
        ab.trace(lambda x: (x, -x), spec(2)).to_onnx(**arguments)


def test_an_op_that_the_opset_lacks_names_the_one_that_it_needs():
    function = ab.trace(lambda x, i: x.at[i].max(1), spec(3), spec(2, dtype=ab.int64))
    with pytest.raises(UnsupportedError, match=r"scatter_max at .* opset 17, .* Pass opset=18"):
        function.to_onnx(opset=17)


def test_sizes_that_may_differ_never_share_a_name():
    specs = spec(None, None, "size_0"), spec("n", "2*n")
    model = ab.trace(lambda x, y: (x, ab.concat([y, y])), *specs).to_onnx()
    (x, y), (same, doubled) = (
        declared(v).values() for v in (model.graph.input, model.graph.output)
    )
    assert same == x
    assert (x[2], y) == ("size_0", ["n", "2*n"])
    assert len({*x, *y, doubled[0]}) == 6


def test_the_users_names_do_not_collide_with_generated_ones():
    run = exported(lambda v0, v1, v3: (v0 + 1) * v1 - v3, *[spec()] * 3)
    assert run(*np.float32([2, 3, 4])) == [5]


def test_an_output_may_be_an_input_a_constant_or_repeated():
    def f(x, unused):
        y = x + 1
        return x, ab.asarray([1, 2]), y, y

    found = exported(f, spec("n"), spec(3))(counting(2), counting(3))
    assert [x.tolist() for x in found] == [[0, 1], [1, 2], [1, 2], [1, 2]]


def test_equal_constants_are_stored_once_and_in_their_own_dtype():
    w = np.random.default_rng(0).normal(size=(50, 50)).astype("float16")
    model = ab.trace(lambda x: x @ w @ w.copy(), spec("n", 50, dtype=ab.float16)).to_onnx()
    assert w.nbytes < model.ByteSize() < 1.5 * w.nbytes


def test_a_weight_is_stored_transposed_unless_it_is_also_read_as_it_is():
    w = np.random.default_rng(0).normal(size=(300, 100)).astype("float32")
    table, tokens = ab.asarray(w), np.array([4, 7])
    plain = ab.trace(lambda x: x @ table.T, spec(2, 100)).to_onnx()
    assert [node.op_type for node in plain.graph.node] == ["MatMul"]
    tied = ab.trace(lambda i: table[i] @ table.T, tokens).to_onnx()
    assert tied.ByteSize() < 1.1 * w.nbytes
    for found in load(plain)(w[tokens])[0], load(tied)(tokens)[0]:
        np.testing.assert_allclose(found, w[tokens] @ w.T, atol=1e-4)


@pytest.mark.parametrize("count", [1, 4])
def test_weights_are_copied_one_at_a_time_and_can_be_saved_apart(count, tmp_path):
    arrays = np.random.default_rng(0).random((count, 2100, 2100 // count), "float32")
    weights = list(map(ab.asarray, arrays))
    function = ab.trace(lambda x: sum(x @ w.T for w in weights), spec(1, 2100 // count))
    tracemalloc.start()
    model = function.to_onnx()
    peak = tracemalloc.get_traced_memory()[1]  # Protobuf's own copy is not counted.
    tracemalloc.stop()
    assert peak < 0.6 * arrays.nbytes
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    (found,) = load(onnx.load(tmp_path / "model.onnx"))(np.ones((1, 2100 // count), "float32"))
    np.testing.assert_allclose(found[0], arrays.sum((0, 2), float), rtol=1e-5)


def test_a_model_holds_no_folder_of_the_machine_and_is_reproducible():
    function = ab.trace(lambda x, y: x + y, spec("n"), spec("m"))
    data = function.to_onnx().SerializeToString()
    assert b"test_onnx.py:" in data
    assert str(Path(__file__).parent).encode() not in data
    assert data == function.to_onnx().SerializeToString()


def test_calls_are_inlined_and_unused_ops_dropped():
    inner = ab.trace(lambda x: (ab.stop_gradient(x) * 2, x * 1j), ab.TensorSpec(None))
    model = ab.trace(lambda x: inner(x)[0], spec(3)).to_onnx()
    assert [node.op_type for node in model.graph.node] == ["Mul"]


def test_a_long_chain_of_sizes_needs_no_recursion():
    def f(x):
        size = x.shape[0]
        for _ in range(sys.getrecursionlimit() // 3):
            size = size * 3 % 1009
        return ab.asarray(size, dtype=ab.int64)

    expected = 5 * pow(3, sys.getrecursionlimit() // 3) % 1009
    assert exported(f, spec("n"))(counting(5)) == [expected]


# Named dimensions


@pytest.mark.parametrize(
    "code",
    [
        "xp.reshape(x, (x.shape[1], x.shape[0]))",
        "xp.reshape(x, (-1,))",
        "x[::-1, -4:-1:2]",
        "x[-7::-1], x[2:-9:-2], x[9:0:-3]",
        "x[x.shape[1] - 2 :, : x.shape[0] // 2]",
        "x[x.shape[1] - 3 :: -1]",
        "xp.arange(x.shape[0] % 3, 2 * x.shape[1] + 1, 2)",
        "xp.asarray((x.shape[0] - 4) // 3 + (x.shape[0] - 4) % (x.shape[1] + 1), dtype=xp.int64)",
        "xp.concat([x, x[1:]]) * x.shape[0]",
        "x.T @ x, x @ x.T + 1",
        "xp.sum(x, axis=0), xp.prod(x > 1, axis=1), xp.any(x > 3, axis=0)",
        "xp.cumulative_prod(x % 2 + 1, axis=0), xp.cumulative_sum(x, axis=1)",
        "xp.argsort(x % 3, axis=0, stable=True), xp.sort(-x, axis=1)",
        "xp.searchsorted(xp.reshape(x, (-1,)), x / 2)",
        "xp.broadcast_to(xp.sum(x, keepdims=True), x.shape) + 1",
        "put(x, (slice(1, None), slice(None, None, -2)), 7)",
        "put(x, xp.arange(x.shape[0]) // 2, x + 1)",
    ],
)
def test_one_model_serves_every_size(code):
    def put(x, key, value):
        x = x * 1
        x[key] = value
        return x

    def evaluate(xp, x):
        return eval(f"({code},)", {"xp": xp, "x": x, "put": put})

    named = exported(lambda x: evaluate(ab, x), spec("n", "m"))
    for shape in [(5, 4), (0, 3), (1, 1), (3, 0), (2, 7), (0, 0)]:
        x = counting(*shape)
        fixed = exported(lambda x: evaluate(ab, x), x) if 0 in shape else named
        for a, b, expected in zip(named(x), fixed(x), evaluate(np, x), strict=True):
            np.testing.assert_array_equal(a, expected, strict=True)
            np.testing.assert_array_equal(b, expected, strict=True)


@pytest.mark.parametrize(
    ("f", "names", "good", "bad", "message"),
    [
        (lambda x, y: x + y, "nn", (3, 3), (3, 1), "axis 0 of y must be n"),
        (lambda x, y: x + y, "nm", (3, 3), (3, 1), r"test_onnx.py:\d+ needs . == ."),
        (lambda x, y: ab.arange(x.size // y.size), "nm", (4, 2), (4, 0), "divides a size by zero"),
        (lambda x, y: x[:0].reshape((0, y.size - 2)), "nm", (1, 3), (1, 1), "m - 2 >= 0"),
        (lambda x, y: ab.max(x), "nm", (1, 1), (0, 1), "no elements to choose from"),
        (lambda x, y: x[y.size], "nm", (3, 2), (3, 3), "slice at test_onnx.py"),
        (lambda x, y: ab.asarray(x.size, dtype=ab.int8), "nm", (127, 1), (128, 1), "to fit int8"),
    ],
)
def test_sizes_that_a_call_refuses_make_the_model_fail(f, names, good, bad, message):
    function = ab.trace(f, *map(spec, names))
    run = load(function.to_onnx())
    assert_same(run(*map(counting, good))[0], np.asarray(f(*(ab.arange(0.0, n) for n in good))))
    with pytest.raises(ab.errors.Error):
        function(*map(counting, bad))
    with pytest.raises(ModelFailed, match=message):
        run(*map(counting, bad))


# Where ONNX or onnxruntime means something else


@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: x[i],
        lambda x, i: x[0, i],
        lambda x, i: x.at[i].set(1),
        lambda x, i: x.at[0, i].add(1),
        lambda x, i: x.at[:, i].max(1),
        lambda x, i: x[:, :0].at[i].add(1),
    ],
)
def test_an_index_out_of_range_makes_the_model_fail(f):
    run, x = exported(f, spec(3, 3), spec(2, dtype=ab.int64)), counting(3, 3)
    assert_same(run(x, np.array([-3, 2]))[0], np.asarray(f(ab.asarray(x), ab.asarray([0, -1]))))
    for wrong in (3, -4, 2**32, -(2**63)):
        with pytest.raises(ModelFailed):
            run(x, np.array([0, wrong]))


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32", "uint8"])
def test_integers_keep_every_bit(dtype):
    def f(xp, a, b):
        sums = xp.sum(a, axis=0), xp.prod(a | 1, axis=1), xp.cumulative_sum(a, axis=0), a @ b
        orders = xp.max(a, axis=0), xp.argmin(a), xp.minimum(a, b), xp.sort(a)
        return *sums, *orders, a // b, a % b, a ** (b & 63), xp.astype(a, xp.float32)

    source, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b = source.integers(limits.min, limits.max, (2, 40, 40), dtype, endpoint=True)
    # Small divisors, and neighbours that differ only in their low 32 bits.
    b = b >> source.integers(0, limits.bits, b.shape).astype(dtype)
    a[:, :9] = source.integers(0, 2**32, (40, 9)).astype(dtype)
    a[0, 0], b[0, 0] = limits.min, np.int8(-1).astype(dtype)
    with np.errstate(all="ignore"):
        expected = f(np, a, b)
    for found, wanted in zip(exported(lambda a, b: f(ab, a, b), a, b)(a, b), expected, strict=True):
        assert_same(found, wanted)


@pytest.mark.parametrize(
    "code",
    [
        "xp.where(x < 1, x, -x), xp.where(~(x > 1), x, 2), xp.where(x < 1, -0.0, x)",
        "xp.where(x < 1, x[1], x[0]), xp.where(x > 1, 3, x[1])",
        "-(x + 0), -(0 + x), -(x - -0.0), -(x + xp.zeros(1, dtype=x.dtype))",
        "-(1 / x * x[::-1])",
        "-(x * (1 + 1e-12)), -(x + 1e-60)",
        "-xp.astype(xp.astype(x, xp.float16), x.dtype)",
        "x * 1.001 * 1.001 / 3",
        "-(x / (1 - 1e-8)), -((1 - 1e-8) * x), -(x - 1e-300), -(1e-300 + x), -(x * -(1 + 1e-9))",
        "-(x * (one + 1e-9)), -(x / (one + 1e-9)), -((one + 1e-9) * x), -(x * (-one - 1e-9))",
        "-(x + one * 1e-99), -(x + one * 0), -(x - (one - 1) * -1), -(x * (one - 1))",
        "-(one / x * x[::-1]), -(one[None] / x * 3), -(one[0] / x * x[::-1])",
        "-((x[3:4, None] * 1e25) @ (x[3:4, None] * 1e-30).T * 1e25 * 1e-25)",
        "-(x[:, None] @ x[None] / 0), -(x[:, None] @ x[None] / 3), -(0.1 * (x[:, None] @ x[None]))",
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("operand", ["x", "-x"])
def test_the_runtimes_optimiser_changes_no_bit(code, dtype, operand):
    def f(xp, x):
        # Some rewrites apply only to a computed value, and others only to a folded constant.
        one = xp.sum(xp.ones((2, 1), dtype=x.dtype), axis=0) / 2
        return eval(f"({code},)", {"xp": xp, "x": eval(operand), "one": one})

    x = np.array([0.0, -0.0, 1, 3, 1e-4, 7e3, 0.7], dtype)
    with np.errstate(all="ignore"):
        expected = f(np, x)
    found = exported(lambda x: f(ab, x), x)(x)
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("width", [16, 32, 64])
def test_bitcast_is_exact_but_for_the_bits_of_nan(width):
    def bitcast(x, dtype):
        operation = x.device.create_operation("bitcast")
        operation.add_input(x.handle)
        operation.set_attr("dtype", dtype)
        return ab.Tensor(operation.execute()[0])

    whole, real = np.dtype(f"uint{width}"), np.dtype(f"float{width}")
    limits = np.finfo(real)
    edges = np.array([0, limits.smallest_subnormal, limits.tiny, 1, limits.max, np.inf], real)
    edges = np.concatenate([edges, -edges]).view(whole)
    anything = np.random.default_rng(0).integers(0, 2**width, 2000, whole)
    bits = np.concatenate([edges - 1, edges, edges + 1, anything])
    floats = bits.view(real)
    run = exported(lambda a, b: (bitcast(a, real), bitcast(b, whole)), bits, floats)
    decoded, encoded = run(bits, floats)
    assert_same(decoded, floats)
    assert_same(encoded, np.where(np.isnan(floats), real.type("nan").view(whole), bits))


def test_the_last_of_many_writes_to_one_place_wins():
    index, values = np.arange(20000) % 3, counting(20000)
    run = exported(lambda i, v: ab.zeros(3).at[i].set(v), index, values)
    assert run(index, values)[0].tolist() == [19998, 19999, 19997]


def test_the_gradient_of_a_model_is_that_of_the_formula():
    def loss(w, x, labels):
        logits = x @ w
        picked = ab.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
        return ab.mean(ab.logsumexp(logits, axis=1) - picked)

    specs = spec(4, 3, dtype=ab.float64), spec("n", 4, dtype=ab.float64), spec("n", dtype=ab.int64)
    run, source = exported(ab.grad(loss), *specs), np.random.default_rng(0)
    for n in (1, 9):
        w, x, labels = source.normal(size=(4, 3)), source.normal(size=(n, 4)), np.arange(n) % 3
        softmax = np.exp(x @ w) / np.exp(x @ w).sum(1, keepdims=True)
        expected = x.T @ (softmax - np.eye(3)[labels]) / n
        np.testing.assert_allclose(run(w, x, labels)[0], expected, rtol=1e-12)


# Refusals


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: ab.linalg.det(x), "det on float32"),
        (lambda x: ab.linalg.pinv(x), "svd on float32, a part of pinv"),
        (lambda x: ab.sqrt(ab.fft.fft(x)), "sqrt on complex64"),
    ],
)
def test_a_refusal_names_the_op_its_dtype_and_its_line(f, message):
    function = ab.trace(ab.jit(f), spec(2, 2))
    line = inspect.getsourcelines(f)[1]
    with pytest.raises(UnsupportedError, match=f"{message}, traced at .*test_onnx.py:{line}:"):
        function.to_onnx()


@pytest.mark.parametrize(
    ("f", "x", "message"),
    [
        (lambda x: -x, ab.TensorSpec(None), "the input x .* needs its rank"),
        (lambda x: 3, spec(2), "returns no tensor"),
    ],
)
def test_an_interface_that_onnx_cannot_have_is_refused(f, x, message):
    with pytest.raises(UnsupportedError, match=message):
        ab.trace(f, x).to_onnx()


def test_a_factor_stays_outside_a_matrix_product():
    for value, factor in [(1e20, 1e-20), (1e-25, 1e25)]:
        x = np.full((1, 1), value, "float32")
        run = exported(lambda x, factor=factor: (x * factor) @ (x * factor).T, x)
        np.testing.assert_allclose(run(x)[0], [[1]], rtol=1e-6)


def test_a_name_that_is_not_unicode_is_refused():
    with pytest.raises(UnsupportedError, match="UTF-8"):
        ab.trace(ab.exp, spec("\udc80")).to_onnx()


def test_without_onnx_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(UnsupportedError, match=r"\[onnx\] extra"):
        ab.trace(ab.exp, spec()).to_onnx()


def test_the_example_exports_a_trained_model(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, str(tmp_path / "model.onnx"), "--epochs", "8"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 90
    assert declared(onnx.load(tmp_path / "model.onnx").graph.input) == {"images": ["batch", 64]}


def test_long_sums_of_any_size_keep_their_digits():
    def f(x, index):
        return ab.zeros(1).at[index].add(x)[0], x @ ab.ones_like(x)

    x = np.full(500_000, 0.1, "float32")
    found = exported(f, spec("n"), spec("n", dtype=ab.int64))(x, np.zeros(len(x), "int64"))
    np.testing.assert_allclose(found, len(x) * float(x[0]), rtol=1e-7)


def test_a_negative_token_fails_and_does_not_count_from_the_end():
    run = exported(ab.nn.Embedding(4, 2, key=ab.random.key(0)), spec(1, dtype=ab.int64))
    assert run(np.array([3]))[0].shape == (1, 2)
    with pytest.raises(ModelFailed):
        run(np.array([-1]))
