import math

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab
from abstract_api.errors import ArgumentError, DTypeError, ShapeError

optim = ab.optim
SHAPES = {"bias": (3,), "empty": (0, 2), "scale": (), "weight": (3, 2)}


def arrays(seed, dtype="float64"):
    random = np.random.default_rng(seed)
    return {name: np.array(random.normal(size=shape), dtype) for name, shape in SHAPES.items()}


def torch_params(dtype="float64"):
    return {name: torch.tensor(p, requires_grad=True) for name, p in arrays(0, dtype).items()}


def give_gradients(params, grads):
    for name, p in params.items():
        p.grad = torch.tensor(grads[name])


def assert_same_steps(ours, theirs, reference, device, mode, dtype="float64", scheduler=None):
    params = ab.to_device(arrays(0, dtype), device)
    state, update = ours.init(params), mode(ours.update)
    # Schedules are computed in float32.
    tolerance = 1e-13 if dtype == "float64" and scheduler is None else 1e-6
    for step in range(1, 13):
        grads = arrays(step, dtype)
        params, state = update(ab.to_device(grads, device), state, params)
        give_gradients(reference, grads)
        theirs.step()
        if scheduler:
            scheduler.step()
        for name, expected in reference.items():
            assert (params[name].dtype.name, params[name].device) == (dtype, device)
            np.testing.assert_allclose(params[name], expected.detach(), rtol=0, atol=tolerance)
    assert state.step.item() == 12


@pytest.mark.parametrize(("dtype", "mode"), [("float32", ab.jit), ("float64", lambda f: f)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {}),
        ("Adam", {"betas": (0.0, 0.9), "eps": 0.1, "weight_decay": 0.1}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.8, 0.99999), "weight_decay": 0.3}),
    ],
)
def test_each_step_is_torchs(name, options, dtype, device, mode):
    reference = torch_params(dtype)
    theirs = getattr(torch.optim, name)(reference.values(), lr=0.03, **options)
    ours = getattr(optim, name.lower())(0.03, **options)
    assert_same_steps(ours, theirs, reference, device, mode, dtype)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_exemption_from_decay_is_a_parameter_group(name, device, mode):
    reference = torch_params()
    exempt = [p for key, p in reference.items() if key != "weight"]
    groups = [{"params": [reference["weight"]]}, {"params": exempt, "weight_decay": 0}]
    theirs = getattr(torch.optim, name)(groups, lr=0.03, weight_decay=0.5)
    ours = getattr(optim, name.lower())(
        0.03, weight_decay=0.5, decays=lambda name, p: name != "bias" and p.ndim > 0
    )
    assert_same_steps(ours, theirs, reference, device, mode)


def warmed_cosine(o):
    parts = [
        torch.optim.lr_scheduler.LinearLR(o, 0.25, 1, 4),
        torch.optim.lr_scheduler.CosineAnnealingLR(o, 8),
    ]
    return torch.optim.lr_scheduler.SequentialLR(o, parts, [4])


SCHEDULES = {
    "linear": (
        optim.linear_schedule(0.1, 0.02, 7),
        lambda o: torch.optim.lr_scheduler.LinearLR(o, 1, 0.2, 7),
    ),
    "cosine": (
        optim.cosine_schedule(0.1, 0.01, 12),
        lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 12, 0.01),
    ),
    "exponential": (
        optim.exponential_schedule(0.1, 0.9),
        lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.9),
    ),
    "steps": (
        optim.exponential_schedule(0.1, 0.5, every=5),
        lambda o: torch.optim.lr_scheduler.StepLR(o, 5, 0.5),
    ),
    "milestones": (
        optim.milestone_schedule(0.1, 0.5, [3, 8, 8]),
        lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [3, 8, 8], 0.5),
    ),
    "warmup": (
        optim.warmup_schedule(0.1, 5),
        lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda step: min(step / 5, 1)),
    ),
    "warmup and cosine": (
        optim.warmup_schedule(optim.cosine_schedule(0.1, 0, 8), 4, start=0.025),
        warmed_cosine,
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_steps_as_torchs_scheduler(name, device):
    schedule, make_scheduler = SCHEDULES[name]
    reference = torch_params()
    theirs = torch.optim.AdamW(reference.values(), lr=0.1)
    scheduler = make_scheduler(theirs)
    assert_same_steps(optim.adamw(schedule), theirs, reference, device, ab.jit, scheduler=scheduler)


@pytest.mark.parametrize(
    ("schedule", "step", "expected"),
    [
        (optim.cosine_schedule(1, 0.25, 10), 15, 0.25),
        (optim.cosine_schedule(1, 0, 10**6), 10**6 - 1, (1 + math.cos(math.pi * 0.999999)) / 2),
        (optim.linear_schedule(1, 0, 10**6), 10**6 - 1, 1e-6),
        (optim.exponential_schedule(1, 0.999999), 10**6, 0.999999**10**6),
        (optim.exponential_schedule(2, 0), 0, 2),
        (optim.exponential_schedule(2, 0), 1, 0),
        (optim.milestone_schedule(2, 0.5, []), 9, 2),
        (optim.warmup_schedule(2, 0), 0, 2),
    ],
)
def test_schedules_are_accurate_at_their_ends(schedule, step, expected, device):
    assert schedule(step).item() == pytest.approx(expected, rel=1e-5, abs=0)


def test_a_changing_learning_rate_is_traced_once(device):
    optimizer, traces = optim.sgd(optim.linear_schedule(1, 0, 4)), []

    @ab.jit
    def step(state, p, rate=None):
        traces.append(rate)
        return optimizer.update(ab.ones(()), state, p, learning_rate=rate)

    p = ab.zeros(())
    state = optimizer.init(p)
    for _ in range(3):
        p, state = step(state, p)
    assert (p.item(), len(traces)) == (-2.25, 1)
    for rate in (1.0, 2.0, 4.0):
        p, state = step(state, p, ab.asarray(rate))
    assert (p.item(), len(traces)) == (-9.25, 2)
    assert optimizer.update(p, state, p, learning_rate=np.array(1.0))[0].item() == 0


def test_a_step_can_be_batched_and_differentiated_by_its_rate(device, mode):
    def after(rate):
        optimizer, p = optim.adam(rate, eps=0), ab.asarray(1.0)
        return optimizer.update(ab.asarray(-3.0), optimizer.init(p), p)[0] ** 2

    # Adam's first step has the size of the rate, so this is (1 + rate) ** 2.
    slopes = mode(ab.vmap(ab.grad(after)))(ab.asarray([0.5, 1.0]))
    np.testing.assert_allclose(slopes, [3, 4], rtol=1e-6)


def test_a_parameter_may_have_a_named_size(device):
    optimizer = optim.sgd(0.5, momentum=0.5)
    step = ab.trace(lambda p: optimizer.update(p, optimizer.init(p), p)[0], ab.TensorSpec(("n",)))
    assert step(ab.asarray([2.0, 4.0])).tolist() == [1, 2]


class Pair(ab.nn.Module):
    first: ab.Tensor
    second: ab.Tensor


def half_frozen(first, second):
    return Pair(ab.nn.freeze(Pair(ab.asarray(first), None)), ab.asarray(second))


@pytest.mark.parametrize("make", [optim.sgd, optim.adam, optim.adamw])
def test_frozen_parameters_are_neither_moved_nor_decayed(make, device, mode):
    optimizer, model = make(0.1, weight_decay=0.5), half_frozen(3.0, 3.0)
    state = optimizer.init(model)
    assert list(state.slots) == ["second"]
    model, _ = mode(optimizer.update)(ab.tree.map(ab.ones_like, model), state, model)
    assert model.first.first.item() == 3
    assert model.second.item() < 3
    assert ab.nn.trainable(model) == [False, True]


def test_a_parameter_can_be_frozen_midway_but_unfreezing_needs_init():
    optimizer, model = optim.adam(0.1), half_frozen(3.0, 3.0)
    state, frozen, thawed = optimizer.init(model), ab.nn.freeze(model), ab.nn.unfreeze(model)
    assert optimizer.update(frozen, state, frozen)[0].second.item() == 3
    with pytest.raises(ArgumentError, match=r"'first\.first'.*holds nothing. Call init again"):
        optimizer.update(thawed, state, thawed)


def test_a_tied_parameter_takes_one_step_and_stays_tied(device, mode):
    shared, optimizer = ab.asarray(1.0), optim.sgd(0.125)
    model = Pair(shared, shared)
    grads = ab.grad(lambda m: m.first + 3 * m.second)(model)
    model, _ = mode(optimizer.update)(grads, optimizer.init(model), model)
    assert (model.first.item(), model.second.item(), len(ab.tree.leaves(model))) == (0.5, 0.5, 1)


def test_integers_and_parameters_without_a_gradient_stay(device):
    params = {"count": ab.asarray(7), "idle": ab.ones(()), "name": "a", "w": np.ones((), "f4")}
    grads = {"count": ab.asarray(1), "idle": None, "name": None, "w": np.ones((), "f4")}
    optimizer = optim.sgd(0.25, weight_decay=1)
    new, _ = optimizer.update(grads, optimizer.init(params), params)
    assert new == {"count": 7, "idle": 1, "name": "a", "w": 0.5}


def test_a_saved_state_continues_on_another_backend(tmp_path):
    optimizer, reference = optim.adamw(0.1), torch_params()
    theirs = torch.optim.AdamW(reference.values(), lr=0.1)
    params = arrays(0)
    state = optimizer.init(params)
    for seed, device in enumerate(["torch:cpu", "numpy", "torch:cpu"], 1):
        ab.save(tmp_path / "run.safetensors", (params, state))
        like = arrays(9), optimizer.init(arrays(9))
        params, state = ab.load(tmp_path / "run.safetensors", like=like, device=device)
        params, state = optimizer.update(arrays(seed), state, params)
        give_gradients(reference, arrays(seed))
        theirs.step()
    np.testing.assert_allclose(params["weight"], reference["weight"].detach(), rtol=1e-13)


# 16-bit parameters


@pytest.mark.parametrize("dtype", [ab.bfloat16, ab.float16])
@pytest.mark.parametrize("gradient", [2.0**-20, 2.0**15])
def test_16_bit_parameters_take_small_steps_from_extreme_gradients(dtype, gradient, device):
    # Each step is under half the spacing of the dtype, and neither square fits in float16.
    optimizer, p = optim.adam(2e-4, eps=0), ab.ones(2, dtype=dtype)
    state, update = optimizer.init(p), ab.jit(optimizer.update)
    for _ in range(100):
        p, state = update(ab.full_like(p, gradient), state, p)
    assert p.dtype is dtype
    assert p.tolist() == np.full(2, 0.98, dtype.numpy).tolist()
    np.testing.assert_allclose(p + state.slots[""]["residual"], 0.98, rtol=1e-5)


def test_a_change_to_a_16_bit_parameter_between_steps_is_kept(device):
    optimizer, p = optim.sgd(0.5), ab.ones((), dtype=ab.bfloat16)
    p, state = optimizer.update(p, optimizer.init(p), p)
    assert optimizer.update(p, state, p + 4)[0].item() == 4.25


def test_mixed_precision_follows_torchs_autocast(device):
    random = np.random.default_rng(0)
    x, start = random.normal(size=(32, 4)).astype("f4"), random.normal(size=(4, 2)).astype("f4")
    y = x @ (start + 0.25)
    optimizer = optim.adamw(1e-3)

    def loss(w, x, y):
        w, x = ab.tree.map(lambda t: t.astype(ab.bfloat16), (w, x))
        return ab.mean(((x @ w).astype(ab.float32) - y) ** 2)

    @ab.jit
    def step(w, state):
        return optimizer.update(ab.grad(loss)(w, ab.asarray(x), y), state, w)

    w, reference = ab.asarray(start), torch.tensor(start, requires_grad=True)
    state, theirs = optimizer.init(w), torch.optim.AdamW([reference], lr=1e-3)
    for _ in range(50):
        w, state = step(w, state)
        theirs.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            prediction = torch.tensor(x) @ reference
        ((prediction.float() - torch.tensor(y)) ** 2).mean().backward()
        theirs.step()
    assert w.dtype is ab.float32
    assert np.all(np.asarray(w) - start > 0.04)
    np.testing.assert_allclose(w, reference.detach(), atol=1e-4, rtol=0)


# Clipping


@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_clipping_is_torchs(limit, device, mode):
    grads, reference = ab.to_device(arrays(1), device), torch_params()
    give_gradients(reference, arrays(1))
    norm = torch.nn.utils.clip_grad_norm_(reference.values(), limit)
    assert mode(optim.global_norm)(grads).item() == pytest.approx(norm.item(), rel=1e-14)
    for name, g in mode(optim.clip_by_global_norm)(grads, limit).items():
        np.testing.assert_allclose(g, reference[name].grad, rtol=1e-14)

    give_gradients(reference, arrays(1))
    torch.nn.utils.clip_grad_value_(reference.values(), limit)
    for name, g in mode(optim.clip_by_value)(grads, ab.asarray(limit)).items():
        np.testing.assert_array_equal(g, reference[name].grad)


@pytest.mark.parametrize(("dtype", "size"), [(ab.float16, 60000.0), (ab.float32, 1e30)])
def test_huge_gradients_are_clipped_without_overflow(dtype, size, device, mode):
    grads = [ab.full(2, size, dtype=dtype), ab.full(2, -size, dtype=dtype)]
    clipped = mode(optim.clip_by_global_norm)(grads, 1.0)
    assert clipped[0].dtype is dtype
    np.testing.assert_allclose(ab.stack(clipped), [[0.5, 0.5], [-0.5, -0.5]], rtol=1e-6)


def test_frozen_and_absent_gradients_do_not_count_towards_the_norm(device):
    assert optim.global_norm(half_frozen(3.0, 4.0)).item() == 4
    assert optim.global_norm({"w": None}).item() == 0
    assert optim.clip_by_global_norm([ab.zeros(1)], 1.0)[0].tolist() == [0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.sgd(-1), "sgd: `learning_rate`.*not -1"),
        (lambda: optim.sgd(math.nan), "not nan"),
        (lambda: optim.sgd(ab.ones(2)), r"a real scalar, not float32\[2\]"),
        (lambda: optim.sgd(0.1, nesterov=True), "needs a momentum"),
        (lambda: optim.adam(0.1, betas=(0.9, 1)), "`betas`.*below 1, not 1"),
        (lambda: optim.adam(0.1, betas=0.9), "a pair"),
        (lambda: optim.adamw(0.1, decays=["bias"]), "a function of a name"),
        (lambda: optim.cosine_schedule(1, 0, 0), "`steps` must be an int of 1 or more, not 0"),
        (lambda: optim.clip_by_value([], -1), "`limit`"),
        (lambda: optim.sgd(1).init({"a.b": 1.0, "a": {"b": 1.0}}), r"the names \['a.b'\]"),
    ],
)
def test_bad_settings_are_refused(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


def test_arguments_that_do_not_fit_are_named():
    optimizer, params = optim.adam(0.1), {"w": ab.ones(3)}
    state = optimizer.init(params)
    with pytest.raises(ArgumentError, match=r"\(grads, state, params\).*is a dict"):
        optimizer.update(params, params, state)
    with pytest.raises(ArgumentError, match="differ in structure"):
        optimizer.update({"v": ab.ones(3)}, state, params)
    with pytest.raises(ShapeError, match=r"'w' has shape \(3,\).*shape \(1,\)"):
        optimizer.update({"w": ab.ones(1)}, state, params)
    with pytest.raises(ArgumentError, match=r"holds mean of shape \(1,\)"):
        optimizer.update(params, optimizer.init({"w": ab.ones(1)}), params)
    with pytest.raises(DTypeError, match="'z' is complex64"):
        optimizer.init({"z": ab.asarray(1j)})


def test_init_refuses_specs_and_infer_shapes_takes_them():
    optimizer, specs = optim.adam(0.1), {"w": ab.TensorSpec((3, 2))}
    with pytest.raises(ArgumentError, match=r"'w' is a TensorSpec.*infer_shapes\(optimizer.init"):
        optimizer.init(specs)
    state = ab.infer_shapes(optimizer.init, specs)
    assert list(state.slots["w"].values()) == [ab.TensorSpec((3, 2))] * 2


@pytest.mark.parametrize("dtype", [ab.bfloat16, ab.float16])
@pytest.mark.parametrize("make", [optim.sgd, optim.adam])
def test_an_infinite_16_bit_parameter_stays_infinite(device, make, dtype):
    optimizer, w = make(0.1), ab.asarray([-math.inf, 1, math.inf], dtype=dtype)
    state = optimizer.init(w)
    for _ in range(3):
        w, state = optimizer.update(ab.zeros_like(w), state, w)
    assert w.tolist() == [-math.inf, 1, math.inf]
