"""All that can be pickled: new pickles name public paths only, and stored ones open forever.

`write` made both fixtures, the first with the first release. Never run it again for either.
"""

import collections
import importlib
import inspect
import pickle
import pickletools
import typing
from pathlib import Path

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import nn, optim

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST_RELEASE, PUBLIC = FIXTURES / "pickle_v1_all.pkl", FIXTURES / "pickle_v2.pkl"
MODULES = "", ".distributed", ".fft", ".interop", ".linalg", ".nn", ".nn.init", ".optim", ".random"


def public_names():
    """Every function and class but the interfaces, whose instances are stored by name if at all."""
    modules = [importlib.import_module(f"abstract_api{name}") for name in MODULES]
    return {
        f"{module.__name__}:{name}": value
        for module in modules
        for name in module.__all__
        if callable(value := getattr(module, name)) and not hasattr(value, "classof")
    }


def numbers(tree):
    return [np.asarray(leaf).tolist() for leaf in ab.tree.leaves(tree)]


def result(value):
    return value, lambda x: (type(x), numbers(x))


def itself(value):
    return value, lambda x: x


def schedule(value):
    return value, lambda f: [f(step).item() for step in (0, 1, 3, 9)]


def optimizer(value):
    def train(rule):
        params = {"w": ab.asarray([1.0, 2.0])}
        params, state = rule.update(params, rule.init(params), params)
        return numbers(rule.update(params, state, params))

    return value, train


def size(value):
    return value, lambda dim: str(ab.TensorSpec((dim, dim + 1)))


def sine_and_residual(x):
    return ab.sin(x), x + 3


def times_residual(residual, cotangent):
    return (residual * cotangent,)


def custom_gradient():
    f = ab.custom_vjp(ab.sin)
    f.defvjp(sine_and_residual, times_residual)
    return f, lambda f: numbers(ab.value_and_grad(f)(ab.asarray(0.0)))


def tied_and_frozen():
    layer = nn.Linear(2, 2, key=ab.random.key(0))
    return nn.freeze(nn.Sequential(layer, nn.gelu, layer, ab.linalg.inv, ab.tanh), "*.bias")


def model(value):
    return value, lambda m: (ab.tree.structure(m), nn.trainable(m), numbers(m))


def torch_module():
    import torch

    module = ab.interop.torch_module(nn.Linear(2, 1, key=ab.random.key(0)))

    def gradients(module):
        return [g.tolist() for g in torch.autograd.grad(module(torch.ones(2)), module.parameters())]

    return module, gradients


def matrix():
    return ab.asarray([[2.0, 0.0], [0.0, 4.0]])


def shape_of(f):
    return ab.infer_shapes(f, ab.TensorSpec(("n",))).shape[0]


# Each gives an object, and a function for what must be the same in a copy of it.
CASES = {
    "tensor": lambda: result(matrix()),
    "method": lambda: (matrix().to_device, lambda f: f("numpy").tolist()),
    "dtypes": lambda: itself([ab.bool, ab.bfloat16, ab.complex64]),
    "specs": lambda: itself([ab.TensorSpec(("n", None, 2)), ab.TensorSpec(None, ab.int8)]),
    "quotient": lambda: size(ab.Dim("n") // 2 + ab.Dim("m") % 3),
    "extremes": lambda: size(shape_of(lambda x: x[2:5])),
    "devices": lambda: ([ab.context("numpy"), ab.parallel(["numpy", "numpy"])], repr),
    "limits": lambda: itself([ab.finfo(ab.float16), ab.iinfo(ab.int8)]),
    "namespace info": lambda: (ab.__array_namespace_info__(), type),
    "top_k": lambda: result(ab.top_k(matrix(), 1)),
    "unique_all": lambda: result(ab.unique_all(matrix())),
    "unique_counts": lambda: result(ab.unique_counts(matrix())),
    "unique_inverse": lambda: result(ab.unique_inverse(matrix())),
    "eigh": lambda: result(ab.linalg.eigh(matrix())),
    "qr": lambda: result(ab.linalg.qr(matrix())),
    "svd": lambda: result(ab.linalg.svd(matrix())),
    "slogdet": lambda: result(ab.linalg.slogdet(ab.eye(2))),
    "model": lambda: model(tied_and_frozen()),
    "model with a dict": lambda: model(
        nn.LayerNorm(2).replace(bias={"a": [matrix(), None], "b": nn.RMSNorm})
    ),
    "structure": lambda: itself(
        ab.tree.structure([nn.LayerNorm(2), ab.top_k(matrix(), 1), collections.OrderedDict(a=1)])
    ),
    "cache": lambda: model(nn.KeyValueCache.empty(1, 2, 3, 2)),
    "statistics": lambda: result(nn.BatchNorm(2).initial_state()),
    "custom_vjp": custom_gradient,
    "sgd": lambda: optimizer(optim.sgd(0.5, momentum=0.5, nesterov=True, weight_decay=0.25)),
    "adamw": lambda: optimizer(optim.adamw(ab.asarray(0.5), betas=(0.5, 0.75))),
    "state": lambda: result(optim.adam(0.5).init(matrix())),
    "torch_module": torch_module,
}
# The first release could not pickle these.
SCHEDULES = {
    "linear": lambda: schedule(optim.linear_schedule(1, 0.5, 4)),
    "exponential": lambda: schedule(optim.exponential_schedule(1, 0.5, every=2)),
    "milestone": lambda: schedule(optim.milestone_schedule(1, 0.5, iter([1, 4]))),
    "warmup": lambda: schedule(optim.warmup_schedule(optim.cosine_schedule(1, 0, 4), 2, start=0.5)),
    "scheduled": lambda: optimizer(optim.sgd(optim.linear_schedule(1, 0.5, 4))),
}
ALL_CASES = CASES | SCHEDULES


def write(path, cases):
    values = {name: make()[0] for name, make in cases.items()}
    values |= public_names()
    path.write_bytes(pickle.dumps({name: pickle.dumps(x, 4) for name, x in values.items()}, 4))


def private_paths(value):
    # Unlike later protocols, this one writes a module and a name as the argument of one opcode.
    paths = [x for op, x, _ in pickletools.genops(pickle.dumps(value, 3)) if op.name == "GLOBAL"]
    ours = [path.replace(" ", ".") for path in paths if path.startswith("abstract_")]
    assert ours
    return [path for path in ours if "._" in path]


def test_every_public_function_and_class_is_pickled_by_a_public_path():
    names = public_names()
    assert private_paths(names) == []
    assert pickle.loads(pickle.dumps(names)) == names


@pytest.mark.parametrize("name", ALL_CASES)
def test_a_new_pickle_names_only_public_paths(name):
    value, observe = ALL_CASES[name]()
    assert private_paths(value) == []
    assert observe(pickle.loads(pickle.dumps(value))) == observe(value)


@pytest.mark.parametrize(
    ("path", "name"), [*((FIRST_RELEASE, x) for x in CASES), *((PUBLIC, x) for x in ALL_CASES)]
)
def test_a_stored_object_behaves_like_a_new_one(path, name):
    value, observe = ALL_CASES[name]()
    assert observe(pickle.loads(pickle.loads(path.read_bytes())[name])) == observe(value)


@pytest.mark.parametrize("path", [FIRST_RELEASE, PUBLIC])
def test_stored_pickles_open_in_a_process_that_has_imported_nothing(python, path):
    program = f"""if True:
        import pickle, pkgutil
        stored = pickle.load(file := open({str(path)!r}, "rb"))
        file.close()
        del stored["torch_module"], stored["custom_vjp"]  # These need torch, and this file.
        if "v1" in file.name:
            del stored["abstract_api:jit"]  # Its old module is a package now.
        loaded = {{name: pickle.loads(data) for name, data in stored.items()}}
        print([x for x in loaded if ":" in x and loaded[x] is not pkgutil.resolve_name(x)])"""
    assert python("-c", program) == "[]\n"


@pytest.mark.parametrize("name", ["svd", "model with a dict", "sgd", "structure"])
def test_a_pickle_imports_what_it_needs(python, name):
    data = pickle.dumps(CASES[name]()[0])
    python("-c", f"import pickle; pickle.loads({data!r})")


def test_cloudpickle_names_our_classes_and_does_not_copy_them(python):
    layer = "ab.nn.Linear(2, 3, key=ab.random.key(0))"
    start = "import abstract_api as ab, pathlib; file = pathlib.Path('layer'); "
    python("-c", f"{start}import cloudpickle; file.write_bytes(cloudpickle.dumps({layer}))")
    loaded = "pickle.loads(file.read_bytes())"
    same = f"print(ab.tree.structure({loaded}) == ab.tree.structure({layer}))"
    assert python("-c", f"{start}import pickle; {same}") == "True\n"


def test_source_and_annotations_are_still_found():
    assert inspect.getsource(ab.tanh).startswith("def tanh(")
    assert "def __call__(" in inspect.getsource(nn.Linear.__call__)
    assert inspect.getsource(ab.AbstractContext).startswith("class AbstractContext(")
    assert typing.get_type_hints(nn.MultiHeadAttention)["out_proj"] is nn.Linear
    assert typing.get_type_hints(optim.State)["step"] is ab.Tensor


def test_sizes_from_another_process_are_not_taken_for_other_sizes(python, tmp_path):
    # Each process numbers its unnamed symbols and its quotients in the order of their making.
    path = tmp_path / "sizes.pkl"
    start = "import pathlib, pickle, abstract_api as ab; n = ab.Dim('n'); "
    file = f"pathlib.Path({str(path)!r})"
    python("-c", f"{start}{file}.write_bytes(pickle.dumps([n // 2, ab.Dim(), n // 3 // 5]))")
    program = f"""{start}mine = n // 7, ab.Dim()
from abstract_api.backend.tracing import same, substitute
half, unnamed, nested = pickle.loads({file}.read_bytes())
print(same(unnamed, mine[1]), half == n // 2, substitute((half - mine[0], nested % 4), {{n: 100}}))
"""
    assert python("-c", program).strip() == f"False True {(100 // 2 - 100 // 7, 100 // 3 // 5 % 4)}"
