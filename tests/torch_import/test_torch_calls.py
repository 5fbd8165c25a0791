"""An imported module is called as the original is, and refuses what its export cannot serve."""

import collections
import dataclasses
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch_models import DYNAMIC, assert_same, module_of, ours, randn

import abstract_api as ab
from abstract_api.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from abstract_api.interop import from_torch_module

X, Y = randn(2, 3), randn(2, 3, seed=1)
x, y = X.numpy(), Y.numpy()
Pair = collections.namedtuple("Pair", "low high")


@pytest.fixture(scope="module")
def model():
    def forward(self, x, y=None, scale=1.0, mask=None, *, flip=False):
        return (x - y) * scale

    return from_torch_module(module_of(forward), (X,), {"scale": 2.0, "y": Y})


def test_arguments_go_by_position_or_by_name_whichever_the_example_did(model):
    calls = model(x, y, 2.0), model(scale=2, y=y, x=x), model(x, y, 2.0, None, flip=False)
    assert_same(calls, [(X - Y) * 2] * 3)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((x, y, 3.0), {}, ArgumentError, "imported with scale=2.0, and is called with 3.0"),
        ((x, y), {}, ArgumentError, "needs the argument 'scale', which was 2.0"),
        ((x, None, 2.0), {}, ArgumentError, "y must be a tensor"),
        ((x, y, 2.0, x), {}, ArgumentError, "without the argument 'mask'"),
        ((x, y, 2.0), {"flip": True}, ArgumentError, "without the argument 'flip'"),
        ((x, y), {"scal": 2.0}, ArgumentError, "'scal'.*'scale'"),
        ((x, y, 2.0), {"x": x}, ArgumentError, "two values"),
        ((x, y, 2.0, None, 1), {}, ArgumentError, r"args\[4\]"),
        ((x, y.astype("f8"), 2.0), {}, DTypeError, "y must be float32"),
        ((x, y[0], 2.0), {}, ShapeError, "y must have 2 axes"),
        ((x, y[:1], 2.0), {}, ShapeError, r"y.shape\[0\] is 1.*needs 2.*dynamic_shapes"),
    ],
)
def test_a_call_unlike_the_example_is_refused(model, args, kwargs, error, message):
    with pytest.raises(error, match=message):
        model(*args, **kwargs)


def test_trees_go_in_and_come_out():
    @dataclasses.dataclass
    class Result:
        total: torch.Tensor

    def forward(self, batch, *rest):
        a, (b,) = batch["a"], batch["b"]
        return {
            "pair": Pair(a, [b, None]),
            "count": 3,
            "result": Result(a + rest[0]),
            "top": a.max(0),
        }

    model = from_torch_module(module_of(forward), ({"a": X, "b": [Y]}, X))
    found = model({"b": (x,), "a": y}, x)
    assert list(found) == ["pair", "count", "result", "top"]
    assert_same([found["pair"].low, found["pair"].high, found["count"]], [Y, [X, None], 3])
    assert_same([found["result"]["total"], found["top"].indices], [X + Y, Y.argmax(0)])
    with pytest.raises(ArgumentError, match="batch must be a mapping with the keys"):
        model({"a": x}, x)


def test_one_tensor_may_be_the_example_of_several_arguments():
    module = module_of(lambda self, a, b: a - 2 * b)
    assert_same(from_torch_module(module, (X, X))(x, y), X - 2 * Y)
    try:
        model = from_torch_module(torch.export.export(module, (X, X)))
    except UnsupportedError as error:
        assert "export it with copies" in str(error)  # noqa: PT017
    else:
        assert_same(model(x, y), X - 2 * Y)


@pytest.fixture(scope="module")
def dynamic():
    def forward(self, a, b):
        rows, columns = a.shape
        half = a[:, : math.ceil(columns / 2)].reshape(-1) / math.sqrt(2)
        steps = torch.arange(columns) / columns + b.sum(0)
        return half, steps, torch.ones(rows, columns).triu(columns - 3), a * rows**0.5

    module, rows = module_of(forward), torch.export.Dim("rows", max=6)
    shapes = {"a": {0: rows, 1: DYNAMIC}, "b": {0: 2 * rows + 1}}
    return from_torch_module(module, (randn(3, 6), randn(7, 1)), dynamic_shapes=shapes), module


@pytest.mark.parametrize("is_traced", [False, True])
def test_dynamic_sizes_are_ints_or_dims(dynamic, is_traced):
    model, module = dynamic
    if is_traced:
        model = ab.trace(model, ab.TensorSpec((None, None)), ab.TensorSpec((None, 1)))
    for rows, columns in (1, 5), (6, 8):
        args = randn(rows, columns), randn(2 * rows + 1, 1)
        assert_same(model(*ours(args)), module(*args))
    for rows, other in (7, 15), (2, 4):
        with pytest.raises(ShapeError):
            model(ab.ones((rows, 6)), ab.ones((other, 1)))


@pytest.mark.parametrize(
    ("forward", "good", "bad", "message"),
    [
        (lambda self, x: x + 1 if len(x.shape) and x.shape[0] > 4 else x, 9, 4, ">"),
        (lambda self, x: x + 1 if x.shape[0] == 1 else x, 2, 1, "== 1"),
        (lambda self, x: x.squeeze(0), 2, 1, "!= 1"),
    ],
)
def test_a_size_that_would_take_another_path_is_refused(forward, good, bad, message):
    module = module_of(forward)
    model = from_torch_module(module, (randn(6),), dynamic_shapes=[{0: DYNAMIC}])
    traced = ab.trace(model, ab.TensorSpec((None,)))
    assert_same([f(ours(randn(good))) for f in (model, traced)], [module(randn(good))] * 2)
    with pytest.raises(ShapeError, match=rf"{message}.*x.shape\[0\] is {bad}"):
        model(ab.ones(bad))
    with pytest.raises(ShapeError):
        traced(ab.ones(bad))


def test_traced_arithmetic_on_numbers_is_pythons():
    def numbers(n, item):
        quotients = n / -2, (4 - n) / (n - 20) * 8, n / 49 * 49, n / 25 * 25, (n - 1) / 3 + 1
        rounded = (f(q) for q in quotients for f in (math.floor, math.ceil, math.trunc))
        return n & 2, n | 1, round(n / 2), math.floor(n * 0.35), math.floor(item * 100), *rounded

    def forward(self, x):
        return torch.stack([torch.zeros(()) + k for k in numbers(x.shape[0], x[0].item())])

    model = from_torch_module(module_of(forward), (torch.ones(6),), dynamic_shapes=[{0: DYNAMIC}])
    graph = ab.trace(model, ab.TensorSpec(("n",)))
    for n in (2, 3, 4, 5, 7):
        x = np.full(n, 0.29, np.float32)
        assert graph(x).tolist() == model(x).tolist() == list(numbers(n, x[0].item()))


def test_a_size_from_a_rounded_quotient_stays_symbolic():
    def forward(self, x):
        n = x.shape[0]
        return x.new_zeros(math.floor((n + 7) / 3 * 2 + torch.sym_ite((n == 4) | (n != 5), 1, 0)))

    model = from_torch_module(module_of(forward), (torch.ones(6),), dynamic_shapes=[{0: DYNAMIC}])
    assert ab.trace(model, ab.TensorSpec(("n",)))(ab.ones(4)).shape == (8,)


def test_a_complex_number_keeps_its_parts():
    parts = torch.tensor([[1, math.inf], [-0.0, 1], [1, -0.0], [2, math.nan]])
    model = from_torch_module(module_of(lambda self, x: torch.view_as_complex(x)), (parts,))
    assert np.asarray(model(parts.numpy())).tobytes() == parts.numpy().tobytes()


def test_an_int_argument_may_be_dynamic():
    module = module_of(lambda self, x, n: x.repeat(n, 1) * n)
    model = from_torch_module(module, (X, 3), dynamic_shapes=[None, DYNAMIC])
    assert_same(model(x, 4), module(X, 4))


def test_shapes_that_data_decides_work_eagerly():
    def forward(self, x):
        return x.nonzero(), x[x > 0], x.masked_select(x < 0), x * (x > 0).sum().item()

    module = module_of(forward)
    model = from_torch_module(module, (X,))
    assert_same(model(y.clip(max=0.5) - 0.5), module(Y.clip(max=0.5) - 0.5))
    with pytest.raises(ab.errors.TracingError):
        ab.jit(model)(ab.asarray(y))


def test_the_checks_of_a_model_are_kept(mode):
    def forward(self, x):
        torch._check(x.sum().item() > 0)
        return x * x.max().item()

    model = mode(from_torch_module(module_of(forward), (torch.ones(2),)))
    assert model(ab.asarray([1.0, 2.0])).tolist() == [2, 4]
    with pytest.raises(ab.errors.Error):
        model(ab.asarray([1.0, -2.0])).tolist()


@pytest.fixture(scope="module")
def library():
    library = torch.library.Library("import_test", "DEF")
    for name in "double", "halve":
        library.define(f"{name}(Tensor x, float factor=2.) -> Tensor")
        library.impl(name, lambda x, factor=2.0: x * factor, "CompositeExplicitAutograd")
    yield torch.ops.import_test
    library._destroy()


def test_missing_ops_are_listed_at_once_and_can_be_supplied(library):
    module = module_of(
        lambda self, x: nn.Mish()(torch.special.airy_ai(library.halve(library.double(x))))
    )
    names = "aten.special_airy_ai, import_test.double, import_test.halve"
    with pytest.raises(UnsupportedError, match=names):
        from_torch_module(module, (X,))
    ops = {
        "import_test.double": lambda x, factor: x * factor,
        "import_test::halve": lambda x, factor: x * factor,
        "aten.special_airy_ai.default": ab.sin,
        "aten.mish": lambda x: x + 0.5,  # torch would decompose this one.
    }
    assert_same(from_torch_module(module, (X,), ops=ops)(x), (4 * X).sin() + 0.5)


def test_a_supplied_op_that_would_not_be_called_is_refused():
    with pytest.raises(UnsupportedError, match=r"always rewrites aten\.reshape"):
        from_torch_module(module_of(lambda self, x: x.reshape(6)), (X,), ops={"aten.reshape": abs})


def test_a_failure_of_the_export_gives_torchs_cause():
    with pytest.raises(UnsupportedError, match=r"(?s)could not trace the Model.*data-dependent"):
        from_torch_module(module_of(lambda self, x: x if x.sum() > 0 else -x), (X,))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("model.pt2",), "unpickles"),
        ((np.sin, (X,)), "not a ufunc"),
        ((nn.ReLU(), X), r"as in \(x,\)"),
        ((nn.ReLU(), (X,), [X]), "kwargs a mapping"),
    ],
)
def test_wrong_arguments_are_refused(args, message):
    with pytest.raises(ArgumentError, match=message):
        from_torch_module(*args)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
def test_torchscript_is_refused():
    with pytest.raises(UnsupportedError, match="TorchScript"):
        from_torch_module(torch.jit.script(nn.ReLU()), (X,))
