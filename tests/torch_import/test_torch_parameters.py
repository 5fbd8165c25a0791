"""An imported module's parameters and buffers, and what can be done with the module."""

import copy
import pickle
import pickletools
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from optional_packages import safetensors
from torch import nn
from torch_models import DYNAMIC, assert_same, assert_same_gradients, module_of, ours, randn

import abstract_api as ab
from abstract_api.errors import ArgumentError, UnsupportedError
from abstract_api.interop import from_torch_module

TOKENS = torch.tensor([[1, 0, 3], [4, 4, 2]])
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import pickle, abstract_api as ab\n"


def language_model():
    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens) * self.scale + self.shift))

    torch.manual_seed(0)
    module = module_of(
        forward,
        embed=nn.Embedding(5, 4, padding_idx=0),
        norm=nn.LayerNorm(4),
        head=nn.Linear(4, 5),
        unused=nn.Linear(1, 1),
        scale=randn(4),
    )
    module.head.weight = module.embed.weight
    module.norm.bias.requires_grad_(False)
    module.register_buffer("shift", randn(4, seed=1), persistent=False)
    return module


@pytest.fixture(scope="module")
def pair():
    module = language_model()
    return from_torch_module(module, (TOKENS,), dynamic_shapes=[{0: DYNAMIC}]), module


def test_parameters_keep_their_names_ties_and_frozen_state(pair):
    model, module = pair
    names = [name for name, _ in module.named_parameters()]
    assert list(model.named_parameters()) == [*names, "scale"]
    assert getattr(model, "head.weight") is getattr(model, "embed.weight")
    flags = dict(zip(ab.tree.names(model), ab.tree.leaves(ab.nn.trainable(model)), strict=True))
    assert [name for name, flag in flags.items() if not flag] == ["norm.bias", "scale"]


def test_results_and_gradients_are_torchs(pair, device, mode):
    model, module = ab.to_device(pair[0], device), pair[1]
    assert_same(mode(lambda m, x: m(x))(model, ours(TOKENS)), module(TOKENS))
    assert_same_gradients(model, module, lambda y: (y**3).sum(), (TOKENS,))


def test_the_import_leaves_the_module_alone_and_shares_no_memory_with_it(device):
    module = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())
    before, rng = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    model = from_torch_module(module, (randn(3, 2),))
    assert_same(ours(dict(module.state_dict())), dict(before))
    assert module.training
    assert not module._forward_hooks
    assert torch.equal(torch.get_rng_state(), rng)
    module[0].weight.data.zero_()
    weight = model.named_parameters()["0.weight"]
    assert (weight.tolist(), weight.device) == ([1, 1], device)


def test_a_step_of_an_optimiser_is_torchs(pair):
    model, module, rule = pair[0], language_model(), ab.optim.sgd(0.1)
    gradients = ab.grad(lambda m: (m(TOKENS.numpy()) ** 2).mean())(model)
    model, _ = rule.update(gradients, rule.init(model), model)
    (module(TOKENS) ** 2).mean().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert_same(model(TOKENS.numpy()), module(TOKENS))


def test_vmap_maps_over_calls(pair):
    model, module = pair
    batches = torch.stack([TOKENS, TOKENS.flip(1)])
    assert_same(ab.vmap(model)(ours(batches)), module(batches))


def test_a_checkpoint_of_torchs_loads_by_name(pair, tmp_path):
    module = language_model()
    for tensor in module.state_dict().values():
        tensor += 0.5
    safetensors.torch.save_model(module, tmp_path / "model.safetensors")
    model = ab.load(tmp_path / "model.safetensors", pair[0])
    assert_same(model(TOKENS.numpy()), module(TOKENS))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("bfloat16", 0.1)])
def test_astype_gives_what_torchs_conversion_does(pair, dtype, tolerance):
    found = pair[0].astype(getattr(ab, dtype))(TOKENS.numpy())
    expected = language_model().double()(TOKENS)
    assert found.dtype == dtype
    assert_same(found.astype(ab.float64), expected, tolerance)


def test_a_bfloat16_model_can_be_widened():
    module = module_of(lambda self, x: self.f(x).to(x.dtype) + 1, f=nn.Linear(3, 2)).bfloat16()
    x = randn(2, 3)
    model = from_torch_module(module, (x.bfloat16(),))
    assert model(ab.zeros((2, 3), dtype=ab.bfloat16)).dtype == ab.bfloat16
    assert_same(model.astype(ab.float32)(ours(x)), module.float()(x))


def test_a_pickle_and_a_graph_file_run_without_torch(pair, python, tmp_path):
    model, module = pair
    data = pickle.dumps(model)
    texts = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
    assert [text for text in texts if text.startswith("abstract_") and "._" in text] == []
    assert pickle.loads(data)._program == model._program
    (tmp_path / "model.pkl").write_bytes(data)
    ab.trace(model, ab.TensorSpec((None, 3), ab.int64)).save(tmp_path / "model.abf")
    program = """
with open("model.pkl", "rb") as file:
    functions = pickle.load(file), ab.load_function("model.abf")
print([f(ab.asarray([[3, 1, 2]])).tolist() for f in functions])"""
    found = np.float32(eval(python("-c", WITHOUT_TORCH + program)))
    assert_same(list(found), [module(torch.tensor([[3, 1, 2]]))] * 2)


def test_a_pickle_of_the_first_release_still_runs():
    # It holds `Sequential(Linear(2, 1), ReLU())`, with the weights [[1, -2]] and the bias [3].
    model = pickle.loads((Path(__file__).parents[1] / "fixtures/torch_import_v1.pkl").read_bytes())
    assert model(ab.asarray([[1.0, 1], [0, 2], [5, 0]])).tolist() == [[2], [0], [8]]


def test_a_program_from_a_file_keeps_ties_and_guards(tmp_path):
    def forward(self, tokens):
        y = self.inner(tokens)
        return y if tokens.shape[0] % 2 else -y

    module, shapes = module_of(forward, inner=language_model()), [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(module, (TOKENS.repeat(2, 1),), dynamic_shapes=shapes)
    with warnings.catch_warnings(action="ignore"):  # torch's own, which vary by release.
        torch.export.save(program, tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
    model = from_torch_module(program)
    assert getattr(model, "inner.head.weight") is getattr(model, "inner.embed.weight")
    assert_same(model(tokens=ours(TOKENS.repeat(3, 1))), module(TOKENS.repeat(3, 1)))
    with pytest.raises(ab.errors.ShapeError, match="% 2"):
        model(ours(TOKENS.repeat(3, 1)[:5]))


@pytest.mark.parametrize("differentiated", [False, True])
def test_a_call_updates_buffers_as_in_torch(mode, differentiated):
    module = nn.BatchNorm1d(2)
    model = from_torch_module(module, (randn(4, 2),))

    def call(model, x):
        return (model(x) ** 3).sum()

    step = mode((lambda *args: ab.value_and_grad(call)(*args)[0]) if differentiated else call)
    for seed in range(2):
        x = randn(4, 2, seed=seed)
        assert_same(step(model, ours(x)), call(module, x))
    assert_same(model.named_parameters(), dict(module.state_dict()))


def test_a_buffer_that_is_not_saved_is_updated_too():
    def forward(self, x):
        before = self.total.clone()
        self.total.data.add_(x)
        return before

    module = module_of(forward)
    module.register_buffer("total", torch.zeros(2), persistent=False)
    model = from_torch_module(module, (torch.ones(2),))
    assert [y.tolist() for y in [model(ab.ones(2)) for _ in range(3)]] == [[0, 0], [1, 1], [2, 2]]


def test_an_update_that_the_export_would_miss_is_refused():
    def forward(self, x):
        self.total.data = self.total + x
        return self.total * 2

    with pytest.raises(UnsupportedError, match=r"assigns to a tensor's \.data"):
        from_torch_module(module_of(forward, total=torch.zeros(2)), (torch.ones(2),))
    assert "data" not in vars(torch.Tensor)


def test_a_result_is_not_the_parameter_itself():
    model = from_torch_module(module_of(lambda self: self.w[:1], w=nn.Parameter(torch.ones(2))))
    model()[0] = 5
    assert model.w.tolist() == [1, 1]


def test_a_write_to_an_argument_reaches_the_caller(mode):
    def forward(self, x, y):
        x[0] += y[1]
        return x * 2

    model = from_torch_module(module_of(forward), (torch.ones(2), torch.ones(2)))
    x = ab.asarray([1.0, 2.0])
    assert mode(lambda x, y: model(x, y))(x, ab.asarray([3.0, 4.0])).tolist() == [10, 4]
    assert x.tolist() == [5, 2]
    with pytest.raises(ArgumentError, match="writes to x, which must therefore be a tensor"):
        model(np.ones(2, "f4"), x)
    with pytest.raises(ArgumentError, match="the same tensor"):
        model(x, x)


def test_dropout_in_training_mode_takes_a_key(mode):
    module = module_of(lambda self, x: (self.drop(x), self.drop(x)), drop=nn.Dropout(0.25))
    model, x = from_torch_module(module, (torch.ones(4000),)), ab.ones(4000)
    call = mode(lambda key: model(x, key=key))
    first, second = map(np.asarray, call(ab.random.key(0)))
    assert set(first) == {0, np.float32(4 / 3)}
    assert abs((first == 0).mean() - 0.25) < 0.03
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06
    assert np.array_equal(call(ab.random.key(0))[0], first)
    assert not np.array_equal(call(ab.random.key(1))[0], first)
    with pytest.raises(ArgumentError, match=r"key=ab.random.key.*module.eval\(\)"):
        model(x)


def test_a_model_with_an_argument_named_key_takes_random_key():
    x = randn(3, 4)
    module = nn.MultiheadAttention(4, 2, dropout=0.5)
    model = from_torch_module(module, (x, x, x), {"need_weights": False})
    calls = [
        model(ours(x), key=ours(x), value=ours(x), need_weights=False, random_key=ab.random.key(i))
        for i in range(2)
    ]
    assert not np.allclose(calls[0][0], calls[1][0])


def test_a_model_without_values_is_refused():
    with pytest.raises(UnsupportedError, match="meta device"):
        from_torch_module(nn.Linear(2, 2, device="meta"), (torch.ones(2, device="meta"),))
