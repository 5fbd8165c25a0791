"""torch's layers, control flow and ways of steering gradients."""

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops.map import map as torch_map
from torch._higher_order_ops.scan import scan
from torch.nn import functional as F
from torch_models import DYNAMIC, assert_same, assert_same_gradients, module_of, ours, randn

import abstract_api as ab
from abstract_api.errors import UnsupportedError
from abstract_api.interop import from_torch_module

long = pytest.mark.interop


def first_cubed(result):
    return ((result[0] if isinstance(result, tuple) else result) ** 3).sum()


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding="same", padding_mode="reflect"), nn.BatchNorm2d(4)),
        *(nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2)),
        *(nn.GroupNorm(2, 4), nn.GELU(), nn.Upsample(scale_factor=1.5, mode="bilinear")),
        *(nn.AvgPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 8)),
        *(nn.LayerNorm(8), nn.RMSNorm(8), nn.Softmax(-1)),
    )


LAYERS = {
    "convolutional": (convolutional, [(2, 2, 6, 6)]),
    "lstm": (lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), [(5, 2, 3)]),
    "gru": (lambda: nn.GRU(3, 4, 2, bias=False, batch_first=True), [(2, 5, 3)]),
    "rnn": (lambda: nn.RNN(3, 4, nonlinearity="relu"), [(5, 3)]),
    "cell": (lambda: nn.LSTMCell(3, 4), [(2, 3)]),
    "attention": (lambda: nn.MultiheadAttention(4, 2, kdim=3), [(5, 4), (6, 3), (6, 4)]),
    "transformer": (
        lambda: nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        [(2, 5, 8), (2, 3, 8)],
    ),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), [(2, 5)]),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), [(2, 3)]),
    "instance norm": (lambda: nn.InstanceNorm1d(2, affine=True), [(3, 2, 5)]),
    "prelu": (lambda: nn.Sequential(nn.PReLU(4), nn.PixelShuffle(2), nn.Mish()), [(1, 4, 2, 2)]),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[long] * (i > 1)) for i, name in enumerate(LAYERS)]
)
def test_a_layer_gives_torchs_results_and_gradients(name):
    torch.manual_seed(0)
    make, shapes = LAYERS[name]
    module, args = make().eval(), tuple(randn(*shape, seed=i) for i, shape in enumerate(shapes))
    imported = from_torch_module(module, args)
    for device in "numpy", "torch:cpu":
        with ab.context(device):
            model = ab.to_device(imported, device)
            assert_same(model(*ours(args)), module(*args), 1e-4)
            assert_same_gradients(model, module, first_cubed, args)


def test_layers_arrive_as_composites():
    def forward(self, x, labels):
        y = self.net(x)[None]
        return F.cross_entropy(F.scaled_dot_product_attention(y, y, y)[0], labels)

    args = randn(2, 2, 6, 6), torch.tensor([1, 2])
    model = from_torch_module(module_of(forward, net=convolutional().eval()), args)
    expected = {
        "attention",
        "conv",
        "gelu",
        "layer_norm",
        "max_pool",
        "relu",
        "rms_norm",
        "softmax",
    }
    assert expected <= set(ab.trace(model, *ours(args)).op_types)


def test_attention_has_torchs_alignment_groups_and_empty_rows():
    def forward(self, q, k, v, mask):
        attend = F.scaled_dot_product_attention
        return attend(q, k, v, is_causal=True, enable_gqa=True), attend(q[:, :2], k, v, mask)

    mask = torch.tensor([[False] * 5, [True] * 5, [False, True] * 2 + [False]])
    args = randn(1, 4, 3, 2), randn(1, 2, 5, 2, seed=1), randn(1, 2, 5, 2, seed=2), mask
    module = module_of(forward)
    assert_same(from_torch_module(module, args)(*ours(args)), module(*args))


def test_types_promote_as_in_torch():
    def forward(self, byte, half, whole):
        wide = torch.tensor(3.0, dtype=torch.float64)
        return byte + (-1), byte * whole[0], half * wide, half * 1e5 / 1e5, whole / 2, byte.sum()

    args = torch.tensor([0, 200], dtype=torch.uint8), randn(2).half() / 9, torch.tensor([3, 4])
    module = module_of(forward)
    assert_same(from_torch_module(module, args)(*ours(args)), module(*args), 1e-3)


def test_strides_are_those_that_torch_had():
    def forward(self, x):
        y = x.T + 1  # Its memory is in the order of `x`.
        return y.as_strided((2, 2), (1, 2)), x[1:, 1:].as_strided((2,), (1,)), x.unfold(1, 2, 1)

    module, x = module_of(forward), randn(3, 4)
    assert_same(from_torch_module(module, (x,))(ours(x)), module(x))


def test_questions_about_memory_get_torchs_answers():
    def forward(self, x):
        y, aten = x[1:].T, torch.ops.aten
        return x * aten.sym_stride(y, 1) + aten.sym_storage_offset(y) + aten.sym_numel(y)

    module = module_of(forward)
    model = from_torch_module(module, (randn(3, 4),), dynamic_shapes=[{1: DYNAMIC}])
    assert_same(model(ours(randn(3, 7))), module(randn(3, 7)))


@pytest.mark.parametrize("is_grad_enabled", [True, False])
def test_no_grad_and_detach_stop_gradients(is_grad_enabled):
    def forward(self, x):
        y = self.f(x)
        kept = y + 1
        with torch.no_grad():
            fixed, part = y * self.f.bias, y[0]
            kept[0].add_(y[1])
        with torch.inference_mode():
            unseen = y.sin()
        return y * fixed * unseen.clone() + y.detach() * part + kept * y.data

    torch.manual_seed(0)
    module, x = module_of(forward, f=nn.Linear(2, 2)), randn(2, 2)
    with torch.set_grad_enabled(is_grad_enabled):
        model = from_torch_module(module, (x,))
    assert_same(model(ours(x)), module(x))
    assert_same_gradients(model, module, first_cubed, (x,))


def test_a_write_that_would_lose_a_gradient_is_refused():
    def forward(self, x):
        y = x * 2
        y.data.clamp_(0, 1)
        return y + 1

    with pytest.raises(UnsupportedError, match="through detach"):
        from_torch_module(module_of(forward), (randn(2),))


def test_an_autocast_region_has_its_dtypes():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.f(x)

    module, x = module_of(forward, f=nn.Linear(3, 2)), randn(2, 3)
    found = from_torch_module(module, (x,))(ours(x))
    assert found.dtype == ab.bfloat16
    assert_same(found.astype(ab.float32), module(x).float(), 1e-2)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, gain):
        ctx.save_for_backward(x)
        ctx.gain = gain
        return (x * scale).round(), x > 0

    @staticmethod
    def backward(ctx, g, _):
        return (
            g * (ctx.saved_tensors[0].abs() < 1) * ctx.gain,
            g if ctx.needs_input_grad[1] else None,
            None,
        )


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return -g


class Untraceable(Reversed):
    @staticmethod
    def backward(ctx, g):
        return g if g.sum() > 0 else -g


def test_a_custom_function_keeps_its_backward(tmp_path):
    def forward(self, x):
        return Rounded.apply(Reversed.apply(self.f(x)), self.scale, 3.0)[0] + 0.5

    torch.manual_seed(0)
    module, x = module_of(forward, f=nn.Linear(3, 3), scale=nn.Parameter(randn(3) * 3)), randn(4, 3)
    before = vars(Rounded)["forward"]
    model = from_torch_module(module, (x,), dynamic_shapes=[{0: DYNAMIC}])
    assert vars(Rounded)["forward"] is before
    assert "forward" not in vars(Untraceable)
    assert_same(model(ours(x)), module(x))
    assert_same_gradients(model, module, first_cubed, (x,))
    ab.trace(model, ab.TensorSpec((None, 3))).save(tmp_path / "model.abf")
    found = ab.grad(lambda x: ab.load_function(tmp_path / "model.abf")(x).sum())(ours(x))
    assert_same(found, torch.autograd.grad(module(x.requires_grad_()).sum(), x))


class Quantised(nn.Module):
    def forward(self, x):
        return Rounded.apply(x, torch.tensor(1.0), 1.0)[0] * 2


@pytest.mark.parametrize("name", ["Rounded", "Untraceable"])
def test_a_backward_that_is_lost_is_not_replaced(name):
    if name == "Rounded":
        model = from_torch_module(torch.export.export(Quantised(), (randn(2),)))
    else:
        model = from_torch_module(module_of(lambda _, x: Untraceable.apply(x) * 2), (randn(2),))
    x = ab.asarray([0.0, 2.0])
    assert ab.jit(model)(x).tolist() == [0, 4]
    with pytest.raises(UnsupportedError, match=f"cannot differentiate {name}"):
        ab.grad(lambda x: model(x).sum())(x)


def branching(self, x):
    return torch.cond(x.sum() > 0, lambda x: x.sin() * self.w, lambda x: x * x, (x,))


def looping(self, x):
    def body(count, x):
        return count + 1, x * 2 + self.w

    return torch.while_loop(lambda _, x: x.abs().sum() < 50, body, (torch.tensor(0), x))[1]


def scanning(self, x):
    return scan(lambda total, row: (total * self.w + row, total.sin()), torch.ones(2), x)[1]


def mapping(self, x):
    return torch_map(lambda row, w: row.cos() * w, x, self.w)


def unrolled(name, w, x):
    if name == "branching":
        return x.sin() * w if x.sum() > 0 else x * x
    while name == "looping" and x.abs().sum() < 50:
        x = x * 2 + w
    if name == "scanning":
        totals = [torch.ones(2)]
        for row in x[:-1]:
            totals.append(totals[-1] * w + row)
        return torch.stack(totals).sin()
    return x if name == "looping" else x.cos() * w


@pytest.mark.parametrize(
    ("forward", "op"),
    [
        (branching, "cond"),
        pytest.param(looping, "while_loop", marks=long),
        pytest.param(scanning, "scan", marks=long),
        pytest.param(mapping, "scan", marks=long),
    ],
)
def test_control_flow_becomes_ours(forward, op):
    w = nn.Parameter(torch.tensor([0.5, 1.5]))
    model = from_torch_module(module_of(forward, w=w), (randn(3, 2),))
    reference = module_of(lambda self, x: unrolled(forward.__name__, self.w, x), w=w)
    graph = ab.trace(model, ab.TensorSpec((3, 2)))
    assert op in graph.op_types
    for x in randn(3, 2).abs(), -randn(3, 2).abs():
        assert_same([model(ours(x)), graph(ours(x))], [reference(x)] * 2)
    assert_same_gradients(model, reference, first_cubed, (x.abs(),))


def test_random_ops_have_their_distributions():
    def forward(self, x):
        drawn = torch.rand(4000), torch.randn_like(x), torch.randint(2, 5, (4000,))
        return *drawn, torch.bernoulli(x / 4), torch.randperm(4000), x.clone().uniform_(2, 4)

    model = from_torch_module(module_of(forward), (torch.ones(4000),))
    found = [np.asarray(y) for y in model(ab.ones(4000), key=ab.random.key(0))]
    assert sorted(found.pop(4)) == list(range(4000))
    moments = [(0.5, 12**-0.5), (0, 1), (3, (2 / 3) ** 0.5), (0.25, 0.1875**0.5), (3, 3**-0.5)]
    np.testing.assert_allclose([(y.mean(), y.std()) for y in found], moments, atol=0.05)
