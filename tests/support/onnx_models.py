"""Small ONNX models for tests, and what onnxruntime makes of them."""

import numpy as np
from optional_packages import onnx, onnxruntime

import abstract_api as ab


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def parse(text, opset=18, **initializers):
    """A model from ONNX's text syntax, which may use the domains `local` and `acme` too."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "acme": 1]>'
    model = onnx.parser.parse_model(header + text)
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def one_node(op, opset, x, *constants, outputs=1, **attributes):
    """A node of the input `x`, which may have any sizes, and of initializers or None."""
    helper, (domain, _, op_type) = onnx.helper, op.rpartition(".")
    names = ["" if value is None else f"c{i}" for i, value in enumerate(constants)]
    results = [f"y{i}" for i in range(outputs)]
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    pairs = [(value, name) for value, name in zip(constants, names, strict=True) if name]
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], results, domain=domain, **attributes)],
        op_type,
        [helper.make_tensor_value_info("x", kind, [None] * x.ndim)],
        [onnx.ValueInfoProto(name=name) for name in results],
        [onnx.numpy_helper.from_array(np.asarray(value), name) for value, name in pairs],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def expected(model, *inputs):
    """The outputs in onnxruntime, which runs the nodes as they are written."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def assert_same(found, wanted, tolerance=1e-5):
    for ours, theirs in zip(found if isinstance(found, tuple) else [found], wanted, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(np.asarray(ours), theirs, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(np.asarray(ours), theirs)


def traced(model):
    """The graph of a model, with the sizes that it declares."""

    def spec(value):
        tensor = value.type.tensor_type
        shape = [d.dim_param or d.dim_value or None for d in tensor.shape.dim]
        return ab.TensorSpec(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))

    return ab.trace(ab.interop.from_onnx(model), *map(spec, model.graph.input))
