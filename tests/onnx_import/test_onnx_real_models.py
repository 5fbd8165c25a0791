"""Models from the hub, and from torch's exporter."""

import io
import types
import warnings

import numpy as np
import pytest
from onnx_models import assert_same, expected, floats, parse
from optional_packages import huggingface_hub, torch

import abstract_api as ab
from abstract_api.interop import from_onnx

pytestmark = pytest.mark.interop
TOKENS = ab.TensorSpec(("batch", "length"), ab.int64)


def sentences(batch, length):
    """Token ids, their mask and their types. Of three or more, the last is all padding."""
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    mask = np.arange(length) < np.array([length, length // 2, 0])[:batch, None]
    return ids, mask.astype(np.int64), np.zeros_like(ids)


def minilm(name):
    return huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def test_minilm_arrives_as_composites_with_symbolic_sizes(device):
    path = minilm("model")
    model = from_onnx(path)
    function = ab.trace(model, TOKENS, TOKENS, TOKENS)
    found = [operation.type for operation in function.operations]
    assert [found.count(op) for op in ("attention", "gelu", "layer_norm")] == [6, 6, 13]
    for inputs in sentences(3, 9), sentences(1, 20):
        assert_same(model(*inputs), expected(path, *inputs), 1e-4)
        assert_same(function(*inputs), expected(path, *inputs), 1e-4)


def test_a_gradient_of_minilm_agrees_with_a_difference():
    model, inputs = from_onnx(minilm("model")), sentences(2, 6)
    name, direction = "encoder.layer.0.attention.self.query.bias", floats(384)

    def loss(model):
        return ab.sum(model(*inputs) * floats(2, 6, 384))

    def moved(step):
        return float(
            loss(model.replace(**{name: model.named_parameters()[name] + step * direction}))
        )

    slope = np.asarray(ab.grad(loss)(model).named_parameters()[name]) @ direction
    assert slope == pytest.approx((moved(0.01) - moved(-0.01)) / 0.02, rel=0.01)


def test_quantised_minilm_keeps_its_bytes():
    path, inputs = minilm("model_quantized"), sentences(2, 9)
    model = from_onnx(path)
    assert sum(leaf.nbytes for leaf in ab.tree.leaves(model)) < 24e6
    ours, (theirs,) = (
        np.asarray(ab.trace(model, TOKENS, TOKENS, TOKENS)(*inputs)),
        expected(path, *inputs),
    )
    # A last bit can tip an activation into the next of its 256 steps, and later layers follow.
    cosines = (
        (ours * theirs).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1)
    )
    assert cosines.min() > 0.99


@pytest.mark.parametrize("style", ["QDQ", "QOperator"])
def test_a_network_that_onnxruntime_quantised(tmp_path, style):
    from onnxruntime import quantization

    text = """g (float[n,3,8,8] x) => (float[n,5] y) {
        a = Conv<pads=[1,1,1,1]>(x, w1, b1)  r = Relu(a)  b = Conv<pads=[1,1,1,1]>(r, w2)
        s = Add(r, b)  c = Concat<axis=1>(s, r)  m = MaxPool<kernel_shape=[2,2]>(c)
        p = GlobalAveragePool(m)  f = Flatten(p)  g = Gemm(f, w3, b3)  y = Softmax(g) }"""
    weights = {"w1": floats(4, 3, 3, 3), "b1": floats(4), "w2": floats(4, 4, 3, 3) / 9}
    source, path = tmp_path / "float.onnx", str(tmp_path / "bytes.onnx")
    proto = parse(text, w3=floats(8, 5) / 9, b3=floats(5), **weights)
    del proto.opset_import[1:]
    source.write_bytes(proto.SerializeToString())
    x = floats(4, 3, 8, 8)
    batches = iter([{"x": x}])
    reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
    options = {"quant_format": quantization.QuantFormat[style], "reduce_range": True}
    quantization.quantize_static(source, path, reader, per_channel=True, **options)
    model = from_onnx(path)
    assert not any(ab.tree.leaves(ab.nn.trainable(model)))
    assert_same(ab.jit(model)(x), expected(path, x), 1.01 / 256)  # One step of the output.


def torch_models():
    nn = torch.nn

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = nn.LSTM(8, 4, 2, bidirectional=True), nn.GRU(8, 3)

        def forward(self, x):
            return self.gru(self.lstm(x.transpose(0, 1))[0])[0]

    class Causal(nn.Module):
        def forward(self, x):
            heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
            y = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            return nn.functional.gelu(y.flatten(2)[:, :, : x.shape[1] // 2], approximate="tanh")

    convolutional = nn.Sequential(
        nn.Conv1d(8, 4, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(2, 4),
        nn.Upsample(scale_factor=2.5, mode="linear"),
        nn.MaxPool1d(3, 2, ceil_mode=True),
        nn.AvgPool1d(3, 2, 1, ceil_mode=True),
        nn.ConvTranspose1d(4, 2, 3, 2),
        nn.Hardswish(),
    )
    return {
        "recurrent": (Recurrent(), 1),
        "causal": (Causal(), 1),
        "convolutional": (convolutional, 2),
    }


@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.parametrize("name", ["recurrent", "causal", "convolutional"])
def test_an_export_of_torch_runs_at_other_sizes(name, opset):
    torch.manual_seed(0)
    (module, axis), file = torch_models()[name], io.BytesIO()
    sizes = {"x": {0: "batch", axis: "length"}}
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": sizes, "opset_version": opset}
        torch.onnx.export(module.eval(), (torch.zeros(2, 8, 8),), file, dynamo=False, **options)
    spec = ab.TensorSpec([sizes["x"].get(i, 8) for i in range(3)])
    function = ab.trace(from_onnx(file.getvalue()), spec)
    for length in 5, 12:
        x = floats(3, length, 8).swapaxes(1, axis)
        assert_same(function(x), [module(torch.tensor(x)).detach().numpy()], 1e-4)
