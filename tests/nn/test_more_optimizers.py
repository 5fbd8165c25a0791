import dataclasses
import pickle

import numpy as np
import pytest
import scipy.optimize
from optional_packages import torch
from under_transforms import assert_trees_close

import abstract_api as ab
from abstract_api import errors, nn, optim

RNG = np.random.default_rng(0)
START = {"tall": RNG.normal(size=(5, 3)), "wide": RNG.normal(size=(3, 4))}
GRADIENTS = [{name: RNG.normal(size=p.shape) for name, p in START.items()} for _ in range(4)]


def stepped(optimizer, gradients=GRADIENTS, mode=lambda f: f):
    params = ab.tree.map(ab.asarray, START)
    state, update = optimizer.init(params), mode(optimizer.update)
    for grads in gradients:
        params, state = update(ab.tree.map(ab.asarray, grads), state, params)
    return params


def by_torch(make, gradients=GRADIENTS):
    params = {name: torch.tensor(p) for name, p in START.items()}
    optimizer = make(*params.values())
    for grads in gradients:
        for name, p in params.items():
            p.grad = torch.tensor(grads[name])
        optimizer.step()
    return {name: p.numpy() for name, p in params.items()}


@pytest.mark.parametrize(
    "options", [{}, {"alpha": 0.9, "momentum": 0.8, "centered": True, "weight_decay": 0.1}]
)
def test_rmsprop_is_torch_s(options, device, mode):
    expected = by_torch(lambda *ps: torch.optim.RMSprop(ps, 0.1, **options))
    assert_trees_close(stepped(optim.rmsprop(0.1, **options), mode=mode), expected)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_is_torch_s(options, device, monkeypatch):
    monkeypatch.setattr(
        torch.Tensor, "bfloat16", torch.Tensor.clone
    )  # It would round its products.
    expected = by_torch(lambda *ps: torch.optim.Muon(ps, 0.1, **options))
    assert_trees_close(stepped(optim.muon(0.1, **options)), expected)


def test_lion_is_the_paper_s(mode):
    expected = dict(START)
    for name in START:
        mean = 0
        for grads in GRADIENTS:
            expected[name] = expected[name] * (1 - 0.1 * 0.5) - 0.1 * np.sign(
                0.9 * mean + 0.1 * grads[name]
            )
            mean = 0.99 * mean + 0.01 * grads[name]
    assert_trees_close(stepped(optim.lion(0.1, weight_decay=0.5), mode=mode), expected)


def test_groups_are_torch_s(mode):
    def make(tall, wide):
        return torch.optim.AdamW(
            [
                {"params": [tall], "lr": 0.5, "betas": (0.5, 0.6)},
                {"params": [wide], "weight_decay": 0},
            ],
            0.1,
        )

    ours = optim.groups({"t*": optim.adamw(0.5, betas=(0.5, 0.6)), "*": optim.adam(0.1)})
    assert_trees_close(stepped(pickle.loads(pickle.dumps(ours)), mode=mode), by_torch(make))


def test_an_optimiser_of_one_s_own():
    @dataclasses.dataclass(frozen=True)
    class Adagrad(optim.Optimizer):
        eps: float = 1e-10

        def slot_names(self):
            return ["squares"]

        def step(self, parameter, gradient, slots, now):
            squares = slots["squares"] + gradient**2
            return parameter - now.rate * gradient / (ab.sqrt(squares) + self.eps), {
                "squares": squares
            }

    assert_trees_close(
        stepped(Adagrad(0.1), mode=ab.jit), by_torch(lambda *ps: torch.optim.Adagrad(ps, 0.1))
    )


def test_accumulating_is_stepping_by_the_mean(device, mode):
    means = [ab.tree.map(lambda a, b: (a + b) / 2, *GRADIENTS[i : i + 2]) for i in (0, 2)]
    expected = by_torch(lambda *ps: torch.optim.Adam(ps, 0.1), means)
    accumulator = optim.Accumulator(optim.adam(0.1), 2)
    assert_trees_close(stepped(accumulator, GRADIENTS + GRADIENTS[:1], mode), expected)


@pytest.mark.parametrize(("decay", "expected"), [(None, 7 / 3), (0.75, 1.9375)])
def test_an_average_of_weights(decay, expected, mode):
    averager, layer = (
        optim.WeightAverage(decay),
        nn.freeze(nn.LayerNorm(1, dtype=ab.bfloat16), "bias"),
    )
    state = averager.init(layer)
    for value in (1, 2, 4):
        layer = ab.tree.map(lambda x: ab.full_like(x, value), layer)  # noqa: B023
        state = mode(averager.update)(state, layer)
    assert state.slots["weight"]["average"].item() == pytest.approx(expected)
    average = averager.average(state, layer)
    assert (average.weight.dtype, average.bias.item()) == (ab.bfloat16, 4)


def test_lbfgs_finds_rosenbrock_s_minimum_as_quickly_as_scipy(mode):
    def f(p):
        x = ab.concat([p["a"], p["b"]])
        return ab.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    start = np.array([-0.5, -1, 0, 3])
    found = mode(lambda p: optim.lbfgs(f, p, tolerance=1e-8))({"a": start[:1], "b": start[1:]})
    theirs = scipy.optimize.minimize(
        scipy.optimize.rosen, start, jac=scipy.optimize.rosen_der, method="L-BFGS-B", tol=1e-12
    )
    assert found.converged
    assert found.steps <= 1.5 * theirs.nit
    assert_trees_close(found.params, [np.ones(1), np.ones(3)], 1e-7)


def test_lbfgs_backs_away_from_nan_spares_the_frozen_and_says_when_it_failed():
    found = optim.lbfgs(
        lambda m: ab.sum(50 * m.weight - ab.log(m.weight) + m.bias),
        nn.freeze(nn.LayerNorm(1), "bias"),
    )
    assert (found.params.weight.item(), found.params.bias.item()) == (pytest.approx(0.02), 0)
    for f in (lambda x: x * ab.nan, lambda x: x):
        assert not optim.lbfgs(f, ab.asarray(0.3), max_steps=3).converged


def test_batches_cover_the_rows_once_and_keep_them_together(device):
    data = {"x": ab.arange(10), "name": np.array(list("abcdefghij"))}
    parts = ab.batches(data, 4, key=ab.random.key(0))
    assert [len(part["x"]) for part in parts] == [4, 4, 2]
    order = ab.concat([part["x"] for part in parts]).tolist()
    assert sorted(order) == list(range(10)) != order
    assert [ord(name) - 97 for part in parts for name in part["name"]] == order
    assert [x.tolist() for x in ab.batches(np.arange(7), 2, drop_last=True)[1:]] == [[2, 3], [4, 5]]
    assert ab.batches(np.ma.masked_array([1, 2, 3], [0, 1, 0]), 2)[0].tolist() == [1, None]


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("optim.muon(0.1).init({'b': x})", errors.ShapeError, "'b'.*optim.groups"),
        ("optim.groups({'heda': sgd, '*': sgd}).init({'head': x})", errors.ArgumentError, "'head'"),
        (
            "optim.groups({'a': sgd}).init({'a': x, 'b': x})",
            errors.ArgumentError,
            "'b' is in no group",
        ),
        (
            "(g := optim.groups({'*': sgd})).update(x, g.init(x), x, learning_rate=1)",
            errors.ArgumentError,
            "own rates",
        ),
        ("optim.Accumulator(sgd, 0)", errors.ArgumentError, "`every`"),
        ("ab.batches((x, x[1:]), 1)", errors.ShapeError, "one length"),
        ("ab.batches([1, 2], 1)", errors.ArgumentError, "tree of arrays"),
    ],
)
def test_bad_input_is_named(code, error, words):
    with pytest.raises(error, match=words):
        eval(code, {"ab": ab, "optim": optim, "x": ab.ones(2), "sgd": optim.sgd(0.1)})


def test_a_state_that_does_not_fit_is_refused():
    params, accumulator = {"a": ab.ones(1), "b": ab.ones(1)}, optim.Accumulator(optim.sgd(0.1), 1)
    with pytest.raises(ab.errors.ArgumentError, match="no sum for 'b'"):
        accumulator.update(params, accumulator.init({"a": ab.ones(1)}), params)
    with pytest.raises(ab.errors.ArgumentError, match="gradient of 'b' is None"):
        accumulator.update({**params, "b": None}, accumulator.init(params), params)
    average = optim.WeightAverage()
    for state in optim.adam(0.1).init(params), average.init({"c": ab.ones(1)}), params:
        with pytest.raises(ab.errors.ArgumentError, match="state from its own init"):
            average.average(state, params)
    with pytest.raises(ab.errors.ArgumentError, match="must come last"):
        optim.groups({"*": optim.sgd(0.1), "a": optim.sgd(0.2)})


def test_only_the_value_of_a_minimum_has_a_gradient(mode):
    def minimum(c):
        return optim.lbfgs(lambda p: (p - c) ** 2 + p**4, ab.asarray(1.0), history=1)

    # It starts at the minimum, where the envelope theorem gives 2 * (c - p).
    assert mode(ab.grad(lambda c: minimum(c).value))(ab.asarray(3.0)) == 4
    with pytest.raises(ab.errors.UnsupportedError, match="have no derivative"):
        mode(ab.grad(lambda c: minimum(c).params))(ab.asarray(3.0))
