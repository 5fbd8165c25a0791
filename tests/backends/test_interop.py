"""ab.interop, held against the same models written in plain torch."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import abstract_api as ab
from abstract_api.interop import from_torch, to_torch, torch_module


def mlp(params, x):
    first, last = params["layers"]
    hidden = ab.tanh(x @ first["weight"].T + first["bias"])
    return ab.exp(hidden @ last["weight"].T + last["bias"])


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(3, 5), torch.nn.Linear(5, 2)])

    def forward(self, x):
        return self.layers[1](self.layers[0](x).tanh()).exp()


def params_of(plain):
    return from_torch({"layers": [dict(layer.state_dict()) for layer in plain.layers]})


def twins(function=mlp):
    plain = Plain()
    return torch_module(params_of(plain), function), plain


def gradients(module):
    return {name: p.grad for name, p in module.named_parameters()}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


# Tensors


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "uint32", "int64", "bfloat16", "float16", "float32", "complex64"]
)
def test_tensors_share_memory_both_ways(device, dtype):
    theirs = torch.zeros((4, 6), dtype=getattr(torch, dtype))[1:, ::2].T
    ours = from_torch(theirs, device=device)
    back = to_torch(ours)
    assert (ours.dtype, ours.shape, ours.device) == (getattr(ab, dtype), (3, 3), device)
    assert np.asarray(ours).ctypes.data == back.data_ptr() == theirs.data_ptr()
    assert (back.dtype, back.stride()) == (theirs.dtype, theirs.stride())


def test_a_computed_tensor_goes_to_torch_without_a_copy(device):
    x = ab.arange(4.0) * 2
    assert to_torch(x).data_ptr() == np.asarray(x).ctypes.data
    assert to_torch(x).tolist() == [0, 2, 4, 6]


def test_layouts_that_torch_cannot_share_keep_their_values(device):
    x = ab.arange(3)
    found = to_torch([x[::-1], ab.broadcast_to(x, (2, 3)), ab.sum(x), x[:0]])
    assert [t.tolist() for t in found] == [[2, 1, 0], [[0, 1, 2]] * 2, 3, []]
    assert from_torch(torch.tensor([1j]).conj(), device=device).tolist() == [-1j]


def test_trees_are_converted_and_other_leaves_kept():
    ours = from_torch({"x": (torch.ones(1), "text"), "n": 3})
    assert ours["x"][0].device is ab.context("torch:cpu")
    assert to_torch(ours) == {"x": (torch.ones(1), "text"), "n": 3}


def test_a_conversion_does_not_silently_cut_a_gradient():
    with pytest.raises(ab.errors.ArgumentError, match="detach"):
        from_torch(torch.ones(1, requires_grad=True))
    with pytest.raises(ab.errors.TracingError, match="stop_gradient"):
        ab.grad(to_torch)(ab.ones(()))


def test_without_torch_the_error_says_what_to_install(python):
    code = "import sys; sys.modules['torch'] = None\nimport abstract_api as ab\n"
    output = python("-c", code + "ab.interop.to_torch(ab.ones(1))", status=1)
    assert "BackendError: torch is not installed" in output


# Training


@pytest.mark.parametrize(
    "optimiser",
    [
        lambda params: torch.optim.SGD(params, 0.05, momentum=0.9),
        lambda params: torch.optim.AdamW(params, 0.01, foreach=True),
    ],
    ids=["sgd", "adamw"],
)
def test_it_trains_step_for_step_between_torch_layers(mode, optimiser):
    before, after = torch.nn.Linear(4, 3), torch.nn.Linear(2, 1)
    x, y = torch.randn(10, 8, 4), torch.randn(10, 8, 1)

    def train(middle):
        model = torch.nn.Sequential(copy.deepcopy(before), middle, copy.deepcopy(after))
        opt, losses = optimiser(model.parameters()), []
        for batch, target in zip(x, y, strict=True):
            opt.zero_grad()
            loss = torch.nn.functional.mse_loss(model(batch), target)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            opt.step()
            losses.append(loss.detach())
        return losses, dict(model.state_dict())

    assert_close(*map(train, twins(mode(mlp))))


def test_training_leaves_the_original_and_what_was_unwrapped_alone(device):
    params = {"w": ab.ones(2)}
    module = torch_module(params, lambda p: ab.sum(p["w"]))
    opt = torch.optim.SGD(module.parameters(), 1.0)
    module().backward()
    opt.step()
    midway = module.unwrap()
    opt.step()
    assert [p["w"].tolist() for p in (params, midway, module.unwrap())] == [
        [1, 1],
        [0, 0],
        [-1, -1],
    ]


def test_jit_traces_once_while_the_parameters_change():
    traces = []
    module = torch_module(ab.ones(2), ab.jit(lambda w: traces.append(1) or w * w))
    for value in (2.0, 3.0):
        torch.nn.init.constant_(module.weight, value)
        assert module().tolist() == [value**2] * 2
    assert len(traces) == 1


def test_a_tensor_in_two_places_is_one_parameter():
    w = ab.asarray([2.0])
    module = torch_module({"a": w, "b": w}, lambda p: ab.sum(p["a"] * p["b"])).double()
    module().backward()
    assert list(module.state_dict()) == ["a", "b"]
    assert [p.grad.item() for p in module.parameters()] == [4]
    assert (trained := module.unwrap())["a"] is trained["b"]


def test_unused_and_switched_off_parameters_get_no_gradient(mode):
    params = {name: ab.ones(()) for name in ("off", "unused", "used")}
    module = torch_module(params, mode(lambda p: p["used"] * p["off"]))
    module.off.requires_grad_(False)
    module().backward()
    assert gradients(module) == {"off": None, "unused": None, "used": 1}


def test_gradients_do_not_share_memory():
    module = torch_module([ab.ones(2), ab.ones(2)], lambda p: p[0] + p[1])
    cotangent = torch.ones(2)
    for _ in range(3):
        module().backward(cotangent)
    assert [p.grad.tolist() for p in module.parameters()] == [[3, 3], [3, 3]]
    assert cotangent.tolist() == [1, 1]


# Calls


def test_arguments_and_results_are_trees_with_integers_and_other_leaves(mode):
    def look_up(params, batch, *, scale, shift):
        rows = params["table"][batch["ids"]] * batch["weights"] * scale + shift
        return {"rows": rows, "best": ab.argmax(rows), "also": (rows * 2, params["label"], None)}

    table, ids = torch.randn(4, requires_grad=True), torch.tensor([1, 1, 3])
    weights = torch.randn(3, requires_grad=True)
    module = torch_module({"table": table, "label": "name"}, mode(look_up))
    found = module({"ids": ids, "weights": weights}, scale=2, shift=ab.ones(()))
    expected = table[ids] * weights * 2 + 1
    assert_close((found["rows"], found["best"]), (expected, expected.argmax()))
    assert found["also"][1:] == ("name", None)
    assert_close(
        torch.autograd.grad(found["rows"].sum(), (module.table, weights)),
        torch.autograd.grad(expected.sum(), (table, weights)),
    )


def test_strided_inputs_and_outputs_changed_in_place(mode):
    def run(module):
        x = torch.linspace(-1, 1, 24).reshape(3, 8).requires_grad_()
        y = module(x.T[::2])
        # The gradient of exp is its output, so plain torch needs a copy here.
        y = y.clone() if isinstance(module, Plain) else y
        y.sub_(1).relu_().sum().backward()
        return x.grad, gradients(module)

    assert_close(*map(run, twins(mode(mlp))))


def test_writing_to_an_output_changes_no_parameter_input_or_constant(mode):
    module = torch_module(ab.ones(2), mode(lambda w, x: (w, x, ab.broadcast_to(ab.ones(()), (2,)))))
    x = torch.ones(2)
    with torch.no_grad():
        for _ in range(2):
            assert [y.add_(1).tolist() for y in module(x)] == [[2, 2]] * 3


def test_a_write_between_the_two_passes_is_noticed():
    module, _ = twins()
    x = torch.randn(4, 3)
    y = module(x).sum()
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
def test_without_gradients_and_then_with(mode, off):
    x = torch.randn(4, 3)

    def run(module):
        with off():
            y = module(x)
        assert not y.requires_grad
        module(x).sum().backward()
        return y, gradients(module)

    assert_close(*map(run, twins(mode(mlp))))


def test_a_second_backward_pass_needs_retain_graph():
    x = torch.randn(4, 3)

    def run(module):
        y = module(x).sum()
        y.backward(retain_graph=True)
        y.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            y.backward()
        return gradients(module)

    assert_close(*map(run, twins()))


def test_activations_are_kept_only_while_torch_keeps_its_own():
    hidden = []

    def f(w):
        x = ab.sin(w)
        hidden.append(weakref.ref(ab.stop_gradient(x).handle.native))
        return ab.sum(x * x)

    module = torch_module(ab.ones(3), f)
    gc.disable()
    try:
        y = module()
        assert hidden[0]() is not None
        y.backward()
        assert [ref() for ref in hidden] == [None]
        y = checkpoint(module, use_reentrant=False)
        assert hidden[1]() is None
    finally:
        gc.enable()
    y.backward()
    assert_close(module.weight.grad, 2 * torch.full((3,), 2.0).sin())


def test_a_gradient_penalty_differentiates_twice(mode):
    x = torch.randn(4, 3, requires_grad=True)

    def run(module):
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return gradients(module)

    assert_close(*map(run, twins(mode(mlp))))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_derivatives_match_finite_differences(dtype):
    module = torch_module((), lambda _, x, y: (ab.sin(x * y), ab.abs(x), y))
    inputs = [torch.randn(2, dtype=dtype, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(module, inputs)
    assert torch.autograd.gradgradcheck(module, inputs)


# The module


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_to_changes_the_dtype(mode, dtype):
    x = torch.randn(4, 3, dtype=dtype)

    def run(module):
        y = module.to(dtype)(x)
        y.sum().backward()
        return y, gradients(module)

    # torch adds the bias before it rounds to 8 bits, and `mlp` after.
    tolerance = {"atol": 2**-7, "rtol": 2**-5} if dtype is torch.bfloat16 else {}
    assert_close(*map(run, twins(mode(mlp))), **tolerance)


def test_under_autocast_it_keeps_its_own_precision():
    module, plain = twins()
    x = torch.randn(4, 3, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu"):
        y = module(x)
    expected = plain(x.float())
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))


@pytest.mark.parametrize("assign", [False, True])
def test_it_loads_the_state_dict_of_a_torch_model(assign):
    (module, _), other = twins(), Plain()
    module.load_state_dict(other.state_dict(), assign=assign)
    x = torch.randn(4, 3)
    assert_close(module(x), other(x))


def test_dotted_keys_nest_and_integers_are_buffers():
    module = torch_module({"a.b": ab.ones(1), "a.count": np.arange(2)}, lambda p: p["a.count"])
    assert list(dict(module.named_parameters())) == ["a.b"]
    assert list(dict(module.named_buffers())) == ["a.count"]
    assert module().tolist() == [0, 1]


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_independent(duplicate):
    module, plain = twins()
    twin = duplicate(module)
    for p in module.parameters():
        torch.nn.init.zeros_(p)
    x = torch.randn(4, 3)
    assert_close((module(x), twin(x)), (torch.ones(4, 2), plain(x)))


@pytest.mark.parametrize("names", [["training"], ["forward.w"], ["a", "a.b"], ["a..b"]])
def test_a_name_that_torch_cannot_hold_is_refused(names):
    with pytest.raises(ab.errors.ArgumentError, match=f"named '{names[-1]}'.*Rename"):
        torch_module({name: ab.ones(1) for name in names}, mlp)


def test_parameters_without_a_function_are_refused():
    with pytest.raises(ab.errors.ArgumentError, match="a dict cannot be called"):
        torch_module({"w": ab.ones(1)})


# Modules


class Bigram(ab.nn.Module):
    embed: ab.nn.Embedding
    norm: ab.nn.LayerNorm
    head: ab.nn.Linear

    def __call__(self, tokens):
        return self.head(self.norm(self.embed(tokens)))


def bigram_twins():
    key = ab.random.key(0)
    embed = ab.nn.Embedding(7, 4, key=key)
    head = ab.nn.Linear(4, 7, key=key).replace(weight=embed.weight)
    model = ab.nn.freeze(Bigram(embed, ab.nn.LayerNorm(4), head), "norm.weight")

    plain = torch.nn.Sequential()
    plain.embed, plain.norm = torch.nn.Embedding(7, 4), torch.nn.LayerNorm(4)
    plain.head = torch.nn.Linear(4, 7)
    plain.head.weight = plain.embed.weight
    plain.norm.weight.requires_grad_(False)
    return model, plain


def test_a_module_with_tied_and_frozen_parameters_trains_step_for_step(device, mode):
    model, plain = bigram_twins()
    module = torch_module(model, mode(lambda model, tokens: model(tokens)))
    module.load_state_dict(plain.state_dict())
    assert list(gradients(module)) == list(gradients(plain))
    tokens = torch.randint(7, (6, 9))

    def train(module):
        opt, history = torch.optim.AdamW(module.parameters(), 0.05), []
        for step, row in enumerate(tokens):
            if step == 3:
                module.norm.weight.requires_grad_(True)
            opt.zero_grad()
            torch.nn.functional.cross_entropy(module(row[:-1]), row[1:]).backward()
            opt.step()
            history.append(copy.deepcopy(module.state_dict()))
        return history

    assert_close(train(module), train(plain))
    trained = module.unwrap()
    assert ab.tree.structure(trained) == ab.tree.structure(model)
    assert_close(to_torch(trained(from_torch(tokens))), plain(tokens))


def test_modules_inside_another_tree_keep_all_their_names():
    model, plain = bigram_twins()
    module = torch_module({"a": model, "b": ab.ones(())}, lambda p, x: p["a"](x) * p["b"])
    assert set(module.state_dict()) == {"b", *(f"a.{name}" for name in plain.state_dict())}
    assert module.b.shape == ()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_a_wrapped_module_keeps_its_ties(duplicate):
    model, _ = bigram_twins()
    twin = duplicate(torch_module(model))
    assert twin.head.weight is twin.embed.weight
    assert_close(twin(torch.arange(7)), to_torch(model(ab.arange(7))))


def test_a_convolution_and_a_batch_norm_whose_state_goes_through_the_call(mode):
    def apply(layers, x, state):
        y, state = layers[1](layers[0](x), state, training=True)
        return ab.nn.max_pool(y, 2), state

    norm = ab.nn.BatchNorm(3)
    layers = ab.nn.Conv2d(2, 3, 3, bias=False, key=ab.random.key(0)), norm
    module = torch_module(layers, mode(apply)).double()
    plain = torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 3, bias=False), torch.nn.BatchNorm2d(3), torch.nn.MaxPool2d(2)
    ).double()
    module.load_state_dict(dict(plain.named_parameters()))
    state = ab.tree.map(torch.Tensor.double, to_torch(norm.initial_state()))
    for x in torch.randn(2, 4, 2, 6, 6, dtype=torch.float64):
        y, state = module(x, state)
        y.square().sum().backward()
        plain(x).square().sum().backward()
    assert_close(gradients(module), gradients(plain))
    assert_close(tuple(state), (plain[1].running_mean, plain[1].running_var))
    assert not state.running_mean.requires_grad
