"""Models from the hub, exported, against their usual exports. The benchmarks compare the speed."""

import numpy as np
import onnx
import onnxruntime
import pytest

from workloads.frameworks import onnx_export
from workloads.pretrained import encoder

pytestmark = pytest.mark.interop
each_origin = pytest.mark.parametrize("origin", ["ours", "from_torch_module", "from_onnx"])


def check(ours, usual, *arrays):
    results = []
    for model in ours, usual:
        session = onnxruntime.InferenceSession(model)
        names = [x.name for x in session.get_inputs()]
        results.append(session.run(None, dict(zip(names, arrays, strict=True)))[0])
    np.testing.assert_allclose(*results, atol=1e-4)
    assert len(ours) < 1.02 * len(usual)
    graph = onnx.shape_inference.infer_shapes(ours).graph
    assert onnx.TensorProto.DOUBLE not in {x.type.tensor_type.elem_type for x in graph.value_info}


@each_origin
def test_minilm(origin):
    tokens, mask, kinds = encoder.data((3, 11)).values()
    mask[1, 6:] = 0
    ours = onnx_export.minilm(origin, ("batch", "length"))
    check(ours, onnx_export.usual_minilm(), tokens, mask, kinds)


@each_origin
def test_resnet(origin):
    images = np.random.default_rng(0).standard_normal((3, *onnx_export.IMAGE), np.float32)
    check(onnx_export.resnet(origin, "batch"), onnx_export.usual_resnet(), images)
