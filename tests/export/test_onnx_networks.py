"""Networks export as ONNX's own ops, and keep their meaning where those ops have another."""

from collections import Counter
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

import abstract_api as ab
from abstract_api import nn
from onnx_coverage import ModelFailed, load

NEWEST = onnx.defs.onnx_opset_version()
INF, NAN = np.inf, np.nan


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def kinds(model):
    return Counter(node.op_type for graph in graphs(model.graph) for node in graph.node)


def element_types(model):
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    return {x.data_type for x in inferred.initializer} | {
        x.type.tensor_type.elem_type for g in graphs(inferred) for x in (*g.value_info, *g.output)
    }


def check(f, *arrays, specs=None, tolerance=1e-5, **options):
    """The model of `f`, once it has agreed with the numpy backend."""
    model = ab.trace(f, *(specs or arrays)).to_onnx(**options)
    expected = ab.tree.leaves(f(*map(ab.asarray, arrays)))
    for found, wanted in zip(load(model)(*arrays), expected, strict=True):
        wanted = np.asarray(wanted)
        np.testing.assert_allclose(found, wanted, tolerance, tolerance, strict=True)
    return model


def weight(dtype, *shape):
    return ab.asarray(normal(*shape, dtype=dtype) / 8)


def vision(dtype):
    first, second, bias = weight(dtype, 16, 3, 3, 3), weight(dtype, 16, 16, 3, 3), weight(dtype, 16)
    norm, head = nn.BatchNorm(16, dtype=dtype), nn.Linear(16, 5, dtype=dtype, key=ab.random.key(0))
    state = nn.BatchNormState(weight("float32", 16), weight("float32", 16) + 1)

    def f(x):
        x = nn.relu(norm(nn.conv(x, first, padding=1), state, training=False)[0])
        x = nn.max_pool(x, 3, 2, 1)
        x = nn.avg_pool(nn.silu(nn.conv(x, second, bias, padding=1)) + x, 2)
        return nn.log_softmax(head(ab.mean(x, axis=(2, 3))))

    return f, normal(2, 3, 12, 12, dtype=dtype), ab.TensorSpec(("batch", 3, 12, 12), dtype)


def encoder(dtype):
    table, scale = weight(dtype, 50, 16), weight(dtype, 16) + 1
    layers = [
        nn.Linear(16, 16, dtype=dtype, key=key) for key in ab.random.split(ab.random.key(0), 4)
    ]

    def f(tokens, table=table):
        x = nn.layer_norm(table[tokens], scale, scale)
        q, k, v = (layer(x) for layer in layers[:3])
        x = nn.rms_norm(x + nn.attention(q, k, v, mask=tokens[:, None] > 0), scale)
        x = nn.layer_norm(x + nn.gelu(layers[3](x)), scale, scale)
        return nn.softmax(ab.tanh(ab.mean(x, axis=1)) @ table.T)

    tokens = np.array([[3, 9, 0, 0], [0, 0, 0, 0], [49, 1, 2, 7]])
    return f, tokens, ab.TensorSpec(("batch", "length"), ab.int64)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (nn.relu, "Relu"),
        (nn.sigmoid, "Sigmoid"),
        (ab.tanh, "Tanh"),
        (ab.erf, "Erf"),
        (nn.gelu, "Clip Gelu"),
        (lambda x: nn.gelu(ab.tanh(x), approximate=True), "Tanh Gelu"),
        (nn.silu, "Clip Sigmoid Mul"),
        (nn.leaky_relu, "LeakyRelu"),
        (lambda x: nn.elu(x, 0.5), "Elu"),
        (nn.softplus, "Softplus"),
        (lambda x: ab.clip(x, 0, 6), "Clip"),
        (lambda x: ab.where(x < 0, x * normal(4, 1, 1), x), "PRelu"),
        (lambda x: ab.clip(0.2 * x + 0.5, 0, 1), "HardSigmoid"),
        (lambda x: x * ab.clip(ab.clip(x + 3, min=0), max=6) / 6, "HardSigmoid Mul"),
        (lambda x: nn.softmax(x, 1), "Softmax"),
        (nn.log_softmax, "LogSoftmax"),
        (lambda x: nn.layer_norm(ab.tanh(x), normal(6), normal(6)), "Tanh LayerNormalization"),
        (lambda x: nn.rms_norm(ab.tanh(x), normal(6)), "Tanh RMSNormalization"),
        (lambda x: nn.conv(x, normal(6, 2, 3, 2), normal(6), stride=2, groups=2), "Conv"),
        (lambda x: nn.conv_transpose(x, normal(4, 3, 2, 2), stride=2), "ConvTranspose"),
        (lambda x: nn.avg_pool(x, 3, 2, 1), "AveragePool"),
        (lambda x: ab.mean(x, axis=(2, 3), keepdims=True), "GlobalAveragePool"),
        (lambda x: ab.mean(x, axis=1), "ReduceMean"),
        (
            lambda x: (x - normal(4, 1, 1)) / 3 ** normal(4, 1, 1) + normal(4, 1, 1),
            "BatchNormalization",
        ),
        (lambda x: ab.take(x, ab.asarray([[3, -1]]), axis=2), "Gather"),
        (lambda x: nn.interpolate(x, scale_factor=(2, 3)), "Resize"),
        (lambda x: nn.interpolate(x, (8, 13), mode="bilinear"), "Resize"),
        (lambda x: nn.interpolate(x, (3, 9), mode="bilinear", align_corners=True), "Resize"),
        (lambda x: ab.where(x <= 0, 0, ab.where(x >= 1, 1, x)), "Clip"),
        (lambda x: ab.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)], constant_values=3), "Pad"),
        (lambda x: ab.pad(x, [(0, 0), (0, 0), (1, 2), (0, 5)], "reflect"), "Pad"),
        (lambda x: ab.pad(x, [(0, 0), (0, 0), (0, 2), (3, 1)], "edge"), "Pad"),
        (lambda x: ab.pad(x, [(0, 0), (0, 0), (0, 0), (7, 1)], "reflect"), "Gather"),
        (lambda x: ab.pad(x, [(0, 0), (0, 0), (0, 0), (2, 1)], "symmetric"), "Gather"),
        (lambda x: (x @ normal(6, 6)) / 8, "MatMul Div"),
    ],
)
def test_a_layer_is_the_op_that_onnx_has_for_it(f, expected):
    spec = ab.TensorSpec((2, 4, 5, 6))
    model = check(f, normal(*spec.shape), specs=[spec], opset=min(NEWEST, 23))
    if NEWEST >= 23:
        assert [node.op_type for node in model.graph.node] == expected.split()


@pytest.mark.parametrize("network", [vision, encoder])
@pytest.mark.parametrize("opset", range(14, NEWEST + 1))
def test_every_opset_is_valid_and_right(network, opset):
    f, x, spec = network("float32")
    model = ab.trace(f, spec).to_onnx(opset=opset)
    assert [entry.version for entry in model.opset_import] == [opset]
    onnx.checker.check_model(model, full_check=True)
    if opset <= 22:  # Every supported onnxruntime has these.
        np.testing.assert_allclose(load(model)(x)[0], f(ab.asarray(x)), atol=1e-5)


@pytest.mark.parametrize("network", [vision, encoder])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 4e-3)])
def test_a_network_and_its_gradient_need_no_float64(network, dtype, tolerance):
    f, x, spec = network(dtype)
    forward = check(f, x, specs=[spec], tolerance=tolerance)
    if network is vision:
        gradient = ab.grad(lambda x: ab.sum(f(x)[:, 0]))
    else:

        def gradient(tokens):
            return ab.grad(lambda table: ab.sum(f(tokens, table)[:, 0]))(weight(dtype, 50, 16))

    backward = check(gradient, x, specs=[spec], tolerance=tolerance)
    assert onnx.TensorProto.DOUBLE not in element_types(forward) | element_types(backward)
    matrices = [w for w in forward.graph.initializer if sum(n > 1 for n in w.dims) > 1]
    assert {onnx.helper.tensor_dtype_to_np_dtype(w.data_type).name for w in matrices} == {dtype}
    # They go to the products as they are.
    casts = {node.input[0] for node in forward.graph.node if node.op_type == "Cast"}
    assert casts.isdisjoint(w.name for w in matrices)


def test_no_function_of_float32_needs_float64():
    def f(x, i):
        names = "expm1 log1p log2 log10 erfc acos tanh sum prod cumulative_sum cumulative_prod std"
        unary = [getattr(ab, name)(x) for name in names.split()]
        noise = ab.random.uniform(ab.random.key(0) + ab.astype(i[0], ab.uint32), (3,))
        return *unary, ab.hypot(x, x), ab.atan2(x, x), x @ x, x.at[i].add(x), noise

    model = ab.trace(f, ab.TensorSpec(("n",)), ab.TensorSpec(("n",), ab.int64)).to_onnx()
    assert onnx.TensorProto.DOUBLE not in element_types(model)


def test_values_that_come_from_weights_need_no_guard():
    f, tokens, _ = encoder("float32")
    assert not {"If", "Clip", "ReduceL1"} & set(kinds(check(f, tokens)))


def test_onnxruntime_fuses_what_is_written_out(tmp_path):
    def f(x, images):
        y = nn.conv(images, normal(16, 16, 3, 3))
        y = (y - normal(16, 1, 1)) * normal(16, 1, 1) + normal(16, 1, 1)
        return nn.gelu(x), -nn.gelu(-x, approximate=True), nn.rms_norm(x, normal(8)), y

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    model = check(f, normal(2, 3, 8), normal(1, 16, 5, 5), tolerance=1e-4)
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    fused = set(kinds(onnx.load(tmp_path / "fused.onnx")))
    assert {"Gelu", "FastGelu", "SimplifiedLayerNormalization"} <= fused
    assert "BatchNormalization" not in fused


# Where ONNX's op means something else


@pytest.mark.parametrize("special", [NAN, INF, -INF, np.finfo("float32").min])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: nn.max_pool(x, 2),
        lambda x: nn.max_pool(nn.relu(x), 3, 2, 1),
        lambda x: nn.max_pool(nn.relu(nn.conv(x, np.ones((16, 1, 1, 1), "f4"), groups=16)), 2),
        lambda x: nn.relu(nn.conv(x, np.full((16, 16, 1, 1), 0.01, "f4"))),
        lambda x: ab.clip(nn.conv(x, np.full((16, 16, 1, 1), 0.01, "f4")), 0, 6),
        lambda x: nn.silu(nn.conv(x, np.full((16, 16, 1, 1), 0.01, "f4"))),
        lambda x: nn.leaky_relu(nn.conv(x, np.full((16, 16, 1, 1), 0.01, "f4"))),
        lambda x: ab.clip(nn.conv(x, np.full((16, 16, 1, 1), 0.01, "f4")) + 0.5, 0, 1),
        lambda x: ab.grad(lambda x: ab.sum(nn.max_pool(x, 2)))(x),
        lambda x: (nn.gelu(x), nn.gelu(x, True), nn.silu(x), nn.elu(x), nn.softplus(x)),
        lambda x: (nn.softmax(x), nn.log_softmax(x), nn.layer_norm(x), nn.rms_norm(x)),
    ],
)
def test_nan_and_the_infinities_go_where_they_should(f, special):
    x = normal(1, 16, 4, 4)
    x[0, 0, :2, :2] = x[0, 1, 0, 0] = x[0, 2, 2, 3] = x[0, 3, 1] = special
    check(f, x)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: ab.where(x > 1, x, x * 0.1),
        lambda x: ab.where(x < 0, x, x * 0.1),
        lambda x: ab.where(x > 0, x, ab.expm1(ab.where(x > 0, x, 0)) * 0.5),
        lambda x: ab.where(x <= 0, -1, ab.where(x >= 1, 1, x)),
        lambda x: ab.where(x <= 1, 1, ab.where(x >= 0, 0, x)),
        lambda x: ab.clip(x + 3, 0, 4) / 6,
        lambda x: ab.clip(ab.clip(x + 0.5, 2, 3), 0, 1),
        lambda x: (normal(4, 1, 1) - x) * normal(4, 1, 1) + normal(4, 1, 1),
        lambda x: ((x + 1e6) - np.full((4, 1, 1), 1e6, "f4")) * normal(4, 1, 1) + normal(4, 1, 1),
        lambda x: ab.take(x, ab.asarray([0, 1, 0, 1, 2, 2, 3, 3]), axis=3),
        lambda x: nn.interpolate(x, scale_factor=1.6, mode="bilinear"),
        lambda x: ab.zeros((2, 4, 4, 9)).at[..., -5:-1].set(x),
        lambda x: ab.zeros((2, 4, 4, 9)).at[..., 1:5].set(x[..., :1]),
    ],
)
def test_what_only_resembles_an_op_of_onnx_is_not_taken_for_it(f):
    check(f, normal(2, 4, 4, 4) * 3)


def below(x, limit, a, b, nan_goes_below):
    return ab.where(x >= limit, b, a) if nan_goes_below else ab.where(x < limit, a, b)


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_an_activation_written_with_where_sends_nan_where_its_comparisons_do(outer, inner):
    def relu6(x):
        return below(x, 0, 0, below(x, 6, x, 6, inner), outer)

    def elu(x):
        return below(x, 0, 0.5 * ab.expm1(below(x, 0, x, 0, inner)), x, outer)

    x = np.float32([NAN, -INF, -1, 0, 2, 7, INF])
    model = check(lambda x: (relu6(x), relu6(x + 3) / 6, elu(x)), x)
    assert kinds(model)["Clip"] == kinds(model)["HardSigmoid"] == (inner and not outer)
    assert kinds(model)["Elu"] == (inner or not outer)


def test_an_infinite_slope_gives_nan_at_zero():
    check(lambda x: ab.where(x > 0, x, x * np.float32([INF, INF])), np.float32([0, 1]))


def test_shifts_that_cancel_still_round():
    big, scale = np.full((2, 1), 2**23, "f4"), np.full((2, 1), 2, "f4")
    model = check(lambda x: (x + big - big) * scale, np.float32([[[1.25], [2.75]]]))
    assert not kinds(model)["BatchNormalization"]


@pytest.mark.parametrize("pool", [nn.max_pool, nn.avg_pool])
def test_zeros_that_were_padded_count_in_a_pool(pool):
    check(lambda x: pool(ab.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), 3), -abs(normal(1, 2, 4, 4)))


@pytest.mark.parametrize("special", [1, NAN, INF, 1e30])
@pytest.mark.parametrize("operand", [1, 2])
def test_a_hidden_key_has_no_effect_and_a_blind_query_gives_zeros(special, operand):
    arrays = [*normal(3, 2, 3, 4), np.array([[1, 1, 0], [0, 0, 0], [0, 1, 0]], bool)]
    arrays[operand][:, 2] = special
    model = check(lambda q, k, v, mask: nn.attention(q, k, v, mask=mask), *arrays)
    (found,) = load(model)(*arrays)
    assert np.isfinite(found).all()
    assert not found[:, 1].any()


def test_a_weight_that_is_not_finite_brings_the_guards_back():
    table = normal(5, 4)
    table[0], table[1, 0], table[2] = NAN, -INF, table[2] * 1e30

    def f(tokens):
        x = ab.asarray(table)[tokens]
        return nn.attention(x, x, x, mask=tokens > 2), nn.gelu(x), nn.layer_norm(x)

    check(f, np.array([4, 0, 1, 2, 3]))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: nn.max_pool(x, 3),
        lambda x: nn.avg_pool(x, 3),
        lambda x: nn.conv(x, normal(2, 2, 3), stride=2),
    ],
)
def test_a_window_that_does_not_fit_makes_the_model_fail(f):
    run = load(check(f, normal(1, 2, 3), specs=[ab.TensorSpec((1, 2, "n"))]))
    with pytest.raises(ModelFailed):
        run(normal(1, 2, 2))


def test_activations_take_a_number():
    check(lambda x: [nn.gelu(x) + 1, nn.gelu(x, approximate=True) + 1, nn.silu(x)], normal())


def test_a_network_takes_an_empty_batch():
    for f, x, spec in vision("float32"), encoder("float32"):
        check(f, x[:0], specs=[spec])
    for mode in "nearest", "bilinear":
        f = partial(nn.interpolate, scale_factor=2, mode=mode)
        check(f, normal(0, 2, 3, 3), specs=[ab.TensorSpec(("batch", 2, 3, 3))])


def test_long_running_sums_of_float32_keep_their_digits():
    x = np.full(300_001, 0.1, "float32")
    (found,) = load(ab.trace(ab.cumulative_sum, ab.TensorSpec(("n",))).to_onnx())(x)
    np.testing.assert_allclose(found, np.cumsum(x, dtype=float), rtol=1e-6)


@pytest.mark.parametrize("opset", [14, 17])
def test_old_opsets_have_bitwise_ops_and_repeated_writes(opset):
    a, b = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 9))

    def f(a, b):
        return a & b, a | b, a ^ b, ~a, a >> (b % 70), a.at[b % 4].set(b)

    found = load(ab.trace(f, a, b).to_onnx(opset=opset))(a, b)
    written = a.copy()
    written[b % 4] = b
    np.testing.assert_array_equal(found, [a & b, a | b, a ^ b, ~a, a >> (b % 70), written])


@pytest.mark.parametrize("side", [4, 128, 400])
def test_group_norm_is_instance_normalization_and_keeps_its_digits(side):
    x = normal(1, 6, side, side)
    flat = np.where(x > 3.5, 0, np.float32(0.9))
    model = ab.trace(lambda x: nn.group_norm(x, 3), ab.TensorSpec(("n", 6, "h", "w"))).to_onnx()
    assert kinds(model)["InstanceNormalization"] == 1
    run, size = load(model), 2 * side * side
    bound = 3e-6 + 2e-9 * size * (size <= 2**18)
    for image in x, x + 1000, x * 1e30, flat, np.float32(x > 0):
        rows = image.astype("f8").reshape(3, size)
        exact = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
        np.testing.assert_allclose(run(image)[0].reshape(3, size), exact, bound, bound)


@pytest.mark.parametrize("special", [NAN, INF, -INF])
def test_group_norm_keeps_what_is_not_finite_in_its_group(special):
    x = normal(2, 4, 3, 3)
    x[1, 2, 1, 1] = special
    check(lambda x: nn.group_norm(x, 2, normal(4), normal(4)), x)


@pytest.mark.parametrize("shape", [(0, 4, 2, 3), (1, 4, 0, 3)])
def test_group_norm_and_reflection_take_an_empty_tensor(shape):
    def f(x):
        return nn.group_norm(x, 2), ab.pad(x, [(0, 0), (0, 0), (0, 0), (1, 2)], "reflect")

    check(f, normal(*shape), specs=[ab.TensorSpec(("n", 4, "h", 3))])
