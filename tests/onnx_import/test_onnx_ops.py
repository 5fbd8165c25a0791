"""Ops against onnxruntime, in the opsets and with the attributes that the node tests leave out."""

import inspect
import itertools
import random

import numpy as np
import pytest
from onnx_models import assert_same, expected, floats, one_node, parse
from optional_packages import onnx

import abstract_api as ab
from abstract_api.errors import UnsupportedError
from abstract_api.interop._onnx.ops import OPS

f4, i8 = np.float32, np.int64
X, IMAGE = floats(3, 4, 5), floats(2, 4, 9, 8)
INTS = np.array([[-7, 7, -6, 0], [5, -1, 9, -(2**31)]], np.int32)
FAR = 2**63 - 1


def codes(dtype, *shape):
    info = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(info.min, info.max, shape, dtype, endpoint=True)


CODES, IN, OUT = codes(np.uint8, 3, 4, 5), (f4(0.0313), np.uint8(120)), (f4(0.0471), np.uint8(99))


def case(op, opset, *inputs, fixed=(), **attributes):
    """`fixed` are the axes of the first input that cannot be symbolic, or None if it is eager."""
    return pytest.param(op, opset, inputs, fixed, attributes, id=f"{op}-{opset}")


def pick(rng, **choices):
    return {name: rng.choice(values) for name, values in choices.items()}


def window_cases(rng):
    for _ in range(10):
        pads = [rng.randrange(2) for _ in range(4)]
        geometry = pick(rng, strides=[[1, 1], [2, 3], [3, 2]], kernel_shape=[[2, 3], [3, 3]])
        same = {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER"]), "kernel_shape": [3, 4]}
        geometry |= rng.choice([{"pads": pads}, {"pads": pads}, {"auto_pad": "VALID"}, same])
        gaps = {} if "auto_pad" in geometry else pick(rng, dilations=[[1, 1], [2, 1]])
        ceil = {} if "auto_pad" in geometry else pick(rng, ceil_mode=[0, 1])
        weight, group = floats(4, 2, *geometry["kernel_shape"]), {"group": 2, "fixed": [1]}
        yield case("Conv", 11, IMAGE, weight, floats(4), **geometry, **gaps, **group)
        yield case("ConvTranspose", 11, IMAGE, weight, floats(4), **geometry, **gaps, **group)
        order = pick(rng, storage_order=[0, 1], outputs=[1, 2])
        yield case("MaxPool", 12, IMAGE, **geometry, **gaps, **ceil, **order)
        yield case("AveragePool", 19, IMAGE, **geometry, **ceil, count_include_pad=1)
        yield case("AveragePool", 19, IMAGE, **geometry, **gaps, **ceil)
        yield case("LpPool", 18, IMAGE, **geometry, **gaps, **ceil, p=3)
        quantized = codes(np.uint8, 2, 64, 9, 8), codes(np.uint8, 4, 32, *weight.shape[2:])
        yield case("ConvInteger", 11, *quantized, np.uint8(3), np.uint8(9), **geometry, **group)


def resize_cases(rng):
    transformations = "half_pixel pytorch_half_pixel align_corners asymmetric half_pixel_symmetric"
    for mode, how in itertools.product(["nearest", "linear", "cubic"], transformations.split()):
        options = {"mode": mode, "coordinate_transformation_mode": how, "fixed": [0, 1]}
        rounding = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
        options |= pick(rng, nearest_mode=rounding, exclude_outside=[0, int(mode == "cubic")])
        scales = f4([1, 1, rng.choice([0.5, 2, 1.5]), rng.choice([0.7, 3, 0.25])])
        yield case("Resize", 19, IMAGE, None, scales, **options)
        sizes = [2, 4, rng.choice([1, 4, 18]), rng.choice([4, 16])]
        yield case("Resize", 19, IMAGE, None, None, sizes, **options)


def recurrent_cases(rng):
    for (op, gates), direction in itertools.product(
        [("RNN", 1), ("GRU", 3), ("LSTM", 4)], ["forward", "reverse", "bidirectional"]
    ):
        ways, rows = 1 + (direction == "bidirectional"), 2 * gates
        inputs = [floats(ways, rows, 5), floats(ways, rows, 2), floats(ways, 2 * rows)]
        inputs += [np.int32([3, 1, 0, 2]), floats(ways, 4, 2)]
        options = {"hidden_size": 2, "direction": direction, "outputs": 2, "fixed": [1, 2]}
        options |= rng.choice([{}, {"clip": 0.7}])
        if op == "GRU":
            options |= pick(rng, linear_before_reset=[0, 1])
        if op == "LSTM":
            inputs += [floats(ways, 4, 2, seed=1), floats(ways, 6)]
            options |= pick(rng, input_forget=[0, 1], outputs=[3])
        yield case(op, 14, X, *inputs, **options)


CASES = [
    *(
        case(op, 11, X, **axis)
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis in ({}, {"axis": 0})
    ),
    case("Softmax", 13, X, axis=1),
    case("Squeeze", 11, floats(1, 3, 1), axes=[-1], fixed=[2]),
    case("Squeeze", 13, floats(1, 3, 1), fixed=[0, 1, 2]),
    case("Unsqueeze", 11, X, axes=[-1, 1]),
    case("Split", 11, X, split=[1, 0, 3], axis=-2, outputs=3),
    case("Split", 13, X, axis=1, outputs=2),
    case("Split", 18, X, axis=2, num_outputs=3, outputs=3),
    *(
        case(f"Reduce{op}", 11, x, axes=[-1, 0], keepdims=0)
        for op in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
        for x in (X, INTS[:, :3])
    ),
    case("ReduceSum", 13, floats(2, 0), i8([1])),
    case("ReduceMean", 18, X, i8([]), noop_with_empty_axes=1),
    case("Div", 14, INTS, np.int32([2, -2, 3, 5])),
    case("Mod", 13, INTS, np.int32([2, -2, 4, 5]), fmod=1),
    case("Mod", 13, X * 5, f4(-1.5), fmod=1),
    case("Pow", 15, INTS[:, :3], f4(2)),
    case("Pow", 15, X, np.int32([1, 2, 3, -1, 0])),
    case("Clip", 10, X, min=-0.5),
    case("Clip", 13, X, f4(1), f4(-1)),
    case("Cast", 13, INTS * 100, to=3),
    case("Slice", 9, X, starts=[1], ends=[-1], axes=[2]),
    case("Slice", 13, X, [-1, 1], [-FAR, FAR], [0, -1], [-1, 2]),
    case("Slice", 13, X, [-9], [-FAR], [1], [-1]),
    case("Slice", 13, X, [9], [1], [1], [-2]),
    case("Slice", 13, X, np.int32([3]), np.int32([1])),
    case("Pad", 10, X, pads=[0, 1, 0, 0, 0, 2], value=3.0),
    case("Pad", 11, X, [0, -1, 2, 1, 2, -3], f4([7])),
    *(
        case("Pad", 19, X, [1, -1, 2, 1], None, [1, -1], mode=m)
        for m in ("edge", "reflect", "wrap")
    ),
    case("Pad", 13, X > 0, [0, 1, 0, 0, 0, 1]),
    case("Reshape", 13, X, [0, -1]),
    case("Reshape", 14, floats(0, 3), [3, 0], allowzero=1, fixed=[0]),
    case("Flatten", 13, X, axis=3),
    case("Expand", 13, X[:, :1], [2, 1, 6, 1], fixed=[1]),
    case("Tile", 13, X, [2, 0, 1]),
    case("Concat", 13, X, floats(3, 0, 5), X, axis=1),
    case("Gather", 13, X, i8(-1), axis=1),
    case("Gather", 13, X, np.int32([[0, -1], [2, 2]]), axis=-1),
    case("Gather", 13, X, i8([])),
    case("GatherElements", 13, X, i8([[[0, -1]], [[2, 1]]]), axis=1),
    case("GatherND", 13, X, i8([[[0]], [[-1]], [[2]]]), batch_dims=1),
    case(
        "ScatterElements", 18, X, i8([[[0, 1], [0, 1]]]), floats(1, 2, 2), axis=1, reduction="max"
    ),
    case("ScatterND", 18, X, i8([[0, -1], [0, -1]]), floats(2, 5), reduction="add"),
    case("CumSum", 14, INTS[:, :3], i8(-1), exclusive=1, reverse=1),
    case("TopK", 11, np.round(X), [2], axis=1, largest=0, outputs=2),
    case("ArgMax", 13, np.round(X), axis=1, select_last_index=1, keepdims=0),
    case("OneHot", 11, i8(INTS[:, :3]), i8(8), f4([-1, 2]), axis=1),
    case("Trilu", 14, X, i8(-1), upper=0),
    case("NonZero", 13, np.round(X), fixed=None),
    case("Unique", 11, np.round(X[0]).clip(0, 1), axis=1, sorted=0, outputs=4, fixed=None),
    case("Gemm", 11, X[0], floats(3, 4), floats(5, 1), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Einsum", 12, X, floats(5, 2), equation="...i, ij -> ...j"),
    case("LRN", 13, IMAGE, size=3, alpha=0.5),
    case("LayerNormalization", 17, X, floats(4, 5), axis=1, outputs=3, fixed=[1, 2]),
    case("GroupNormalization", 21, IMAGE, floats(4), floats(4, seed=1), num_groups=2, fixed=[1]),
    case("BatchNormalization", 11, X[0], floats(5), floats(5), floats(5), floats(5) ** 2),
    case("InstanceNormalization", 11, X, floats(4), floats(4, seed=1), fixed=[1]),
    case("ConvTranspose", 11, X, floats(4, 2, 3), strides=[3], output_padding=[2], pads=[1, 0]),
    case("ConvTranspose", 11, X, floats(4, 2, 3), strides=[2], output_shape=[10], fixed=[2]),
    case("MaxPool", 12, codes(np.int8, 1, 2, 7), kernel_shape=[3], pads=[1, 1]),
    case("Conv", 11, floats(0, 4, 5), floats(2, 4, 3)),
    case("Resize", 10, IMAGE, f4([1, 1, 2, 1.5]), mode="linear"),
    case("Resize", 11, IMAGE, f4([]), f4([]), [2, 4, 5, 5], fixed=[0, 1]),
    case(
        "Resize",
        18,
        IMAGE,
        None,
        None,
        [4, 3],
        axes=[2, 3],
        mode="linear",
        antialias=1,
        fixed=[2, 3],
    ),
    case("Upsample", 9, IMAGE, f4([1, 1, 2, 3])),
    case(
        "RoiAlign",
        10,
        IMAGE,
        f4([[0, 1, 6, 7], [-3, 2, 2, 12]]),
        [1, 0],
        output_height=2,
        fixed=None,
    ),
    case("RoiAlign", 16, IMAGE, f4([[0, 1, 6, 7]]), [1], output_width=3, sampling_ratio=2),
    case("DFT", 17, floats(2, 6, 1), i8(8), onesided=1, fixed=[2]),
    case("STFT", 17, floats(2, 20, 1), i8(3), floats(8), fixed=[2]),
    case("Dropout", 11, X),
    case("QuantizeLinear", 13, X * 300, f4([1, 2, 3, 0.5]), np.int8([0, 5, -5, 1])),
    case("DequantizeLinear", 13, INTS, f4(0.5)),
    case("DynamicQuantizeLinear", 11, X, outputs=3),
    case("DynamicQuantizeLinear", 11, 0 * X, outputs=3),
    case(
        "MatMulInteger",
        11,
        codes(np.uint8, 3, 900) | 0xF0,
        codes(np.uint8, 900, 2) | 0xF0,
        fixed=[1],
    ),
    case(
        "MatMulInteger",
        11,
        codes(np.uint8, 2, 3, 8),
        codes(np.uint8, 8, 2),
        np.uint8(7),
        np.uint8([1, 200]),
    ),
    case("com.microsoft.BiasGelu", 17, X, floats(5)),
    case("com.microsoft.FastGelu", 17, X, floats(5)),
    case("com.microsoft.Gelu", 17, X),
    case("com.microsoft.QuickGelu", 17, X),
    case("com.microsoft.FusedMatMul", 17, X, floats(4, 2, 5), transBatchA=1, transB=1, alpha=2.0),
    case("com.microsoft.SkipLayerNormalization", 17, X, X * X, floats(5), floats(5), floats(5)),
    case("com.microsoft.SkipSimplifiedLayerNormalization", 17, X, X * X, floats(5)),
    case(
        "com.microsoft.DynamicQuantizeMatMul", 17, X, codes(np.uint8, 5, 2), f4(0.01), np.uint8(9)
    ),
    *(
        case(
            "com.microsoft.MatMulNBits",
            17,
            floats(2, 40),
            codes(np.uint8, 3, 3, 8),
            floats(9) / 9,
            *zeros,
            K=40,
            N=3,
            block_size=16,
            bits=4,
        )
        for zeros in ([], [codes(np.uint8, 6)])
    ),
    case("SimplifiedLayerNormalization", 17, X, floats(5)),
    *(
        case(f"com.microsoft.QLinear{op}", 17, CODES, *IN, CODES[0], *OUT, *OUT)
        for op in ("Add", "Mul")
    ),
    case("com.microsoft.QLinearSigmoid", 17, CODES, *IN, f4(1 / 256), np.uint8(0)),
    case("com.microsoft.QLinearLeakyRelu", 17, CODES, *IN, *OUT, alpha=0.3),
    case("com.microsoft.QLinearAveragePool", 17, CODES, *IN, *OUT, kernel_shape=[3]),
    case("com.microsoft.QLinearGlobalAveragePool", 17, CODES, *IN, *OUT, channels_last=1),
    case(
        "com.microsoft.QGemm", 17, CODES[0], *IN, CODES[1], *OUT, np.int32([1, 2, 3, 4]), transB=1
    ),
    *window_cases(random.Random(0)),
    *resize_cases(random.Random(0)),
    *recurrent_cases(random.Random(0)),
]


@pytest.mark.parametrize(("op", "opset", "inputs", "fixed", "attributes"), CASES)
def test_an_op_agrees_with_onnxruntime(op, opset, inputs, fixed, attributes):
    x, proto = inputs[0], one_node(op, opset, *inputs, **attributes)
    model, wanted = ab.interop.from_onnx(proto), expected(proto, x)
    assert_same(model(ab.asarray(x)), wanted, 2e-5)
    if fixed is not None:
        sizes = [size if axis in fixed else None for axis, size in enumerate(x.shape)]
        function = ab.trace(model, ab.TensorSpec(sizes, x.dtype))
        assert_same(function(x), wanted, 2e-5)


def test_the_defaults_of_attributes_are_the_standards():
    checked = 0
    for schema in onnx.defs.get_all_schemas():
        if schema.domain or schema.name not in OPS or schema.deprecated:
            continue
        parameters = inspect.signature(OPS[schema.name].function).parameters
        for name, attribute in schema.attributes.items():
            known = OPS[schema.name].attributes
            assert known is None or name in known, (schema.name, name)
            ours = parameters[name].default if name in parameters else None
            if attribute.default_value.type and ours is not None:
                theirs = onnx.helper.get_attribute_value(attribute.default_value)
                theirs = theirs.decode() if isinstance(theirs, bytes) else theirs
                theirs = theirs if isinstance(theirs, str) else pytest.approx(theirs, 1e-6, 0)
                assert ours == theirs, (schema.name, name)
                checked += 1
    assert checked > 100


@pytest.mark.parametrize(
    "name", ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT4E2M1"]
)
@pytest.mark.parametrize("saturate", [0, 1])
def test_a_cast_to_a_small_float_rounds_as_ml_dtypes_does(name, saturate, device):
    import ml_dtypes

    code = getattr(onnx.TensorProto, name)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)[::4]
    x = x[~np.isnan(x)].astype(f4)
    body = f"small = Cast<to={code}, saturate={saturate}>(x)  y = Cast<to=1>(small)"
    model = ab.interop.from_onnx(parse(f"g (float[n] x) => (float[n] y) {{ {body} }}", 23))
    largest = float(ml_dtypes.finfo(dtype).max) if saturate else np.inf
    np.testing.assert_array_equal(model(x), x.clip(-largest, largest).astype(dtype).astype(f4))


@pytest.mark.parametrize("raw", [False, True])
def test_weights_of_four_bits_are_stored_leaves(raw):
    proto = parse(
        "g (float[n,3] x) => (float[n,3] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }",
        21,
        s=f4(0.5),
    )
    values = [-8, 7, 0, -1, 3, 2, 1, -5, 4]
    data = bytes([0x78, 0xF0, 0x23, 0xB1, 0x04]) if raw else values
    proto.graph.initializer.append(onnx.helper.make_tensor("q", 22, [3, 3], data, raw=raw))
    model = ab.interop.from_onnx(proto)
    assert model.named_parameters()["q"].reshape(-1).tolist() == values
    assert_same(model(X[0, :, :3]), expected(proto, X[0, :, :3]))


@pytest.mark.parametrize(
    ("name", "count", "size"),
    [
        ("q4_0", 32, 18),
        ("q4_1", 32, 20),
        ("q5_0", 32, 22),
        ("q5_1", 32, 24),
        ("q8_0", 32, 34),
        ("iq4_nl", 32, 18),
        ("mxfp4", 32, 17),
        ("q2_k", 256, 84),
    ],
)
def test_packed_weights_decode_as_in_onnx(name, count, size):
    from onnx.reference import ReferenceEvaluator

    x = codes(np.uint8, 3 * size) & 0xBB  # With these bits, no scale is infinite.
    proto = one_node("DequantizePacked", 29, x, format=f"gguf:{name}", shape=[3, count])
    assert_same(ab.interop.from_onnx(proto)(x), ReferenceEvaluator(proto).run(None, {"x": x}), 0)


def test_quantizing_takes_a_narrow_type_from_the_zero_point():
    body = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    proto = parse(f"g (float[n] x) => (float[n] y) {{ {body} }}", 21, s=f4(0.25))
    proto.graph.initializer.append(onnx.helper.make_tensor("z", onnx.TensorProto.UINT4, [], [3]))
    x = np.linspace(-5, 5, 99, dtype=f4)
    assert_same(ab.interop.from_onnx(proto)(x), expected(proto, x))


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("g (float[2] x) => (float[2] y) { y = Relu(x) }", 99, "opset 99"),
        ("g (float[2] x) => (float[2] y) { y = Add<broadcast=1>(x, x) }", 6, "Add-6"),
        ("g (string[2] x) => (string[2] y) { y = Identity(x) }", 18, "'x' is of string"),
        ("g (float[2] x) => (float8e5m2[2] y) { y = Cast<to=19>(x) }", 19, "float8_e5m2"),
        ("g (float[2] x) => (float[2] y) { s = Cast<to=19>(x) y = Relu(s) }", 19, "float8_e5m2"),
    ],
)
def test_what_cannot_be_computed_is_refused(text, opset, message):
    with pytest.raises(UnsupportedError, match=message):
        ab.interop.from_onnx(parse(text, opset))


@pytest.mark.parametrize(
    ("node", "mean", "spread"),
    [
        ("RandomNormalLike<mean=2.0, scale=3.0>(x)", 2, 3),
        ("RandomNormal<shape=[4000]>()", 0, 1),
        ("RandomUniformLike<low=-3.0, high=3.0>(x)", 0, 3**0.5),
        ("RandomUniform<shape=[4000]>()", 0.5, 12**-0.5),
        ("Bernoulli(x)", 0.25, 0.433),
        ("Dropout(x, ratio, yes)", 0.25, 0.125),
        ("Multinomial<sample_size=4000>(logits)", 0.75, 0.433),
    ],
)
def test_a_random_op_draws_from_the_key(node, mean, spread):
    text = f"g (float[n] x) => (float[n] y, float[n] z) {{ y = {node} z = {node} }}"
    constants = {"ratio": f4(0.2), "yes": True, "logits": np.log(f4([[1, 3]]))}
    model, x = ab.interop.from_onnx(parse(text, **constants)), np.full(4000, 0.25, f4)
    with pytest.raises(UnsupportedError, match=r"key=ab\.random\.key"):
        model(x)
    y, z = map(np.asarray, model(x, key=ab.random.key(0)))
    assert (y.mean(), y.std()) == pytest.approx((mean, spread), abs=0.06 * spread)
    assert (y != z).any()
    assert (y != np.asarray(model(x, key=ab.random.key(1))[0])).any()
    np.testing.assert_array_equal(model(x, key=ab.random.key(0))[0], y)
