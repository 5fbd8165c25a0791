"""Sharded models on parallel contexts, held against the same model unsharded."""

import copy
import dataclasses
import pickle
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sharded_model import (
    Block,
    Transformer,
    assert_same,
    batch_at,
    loss,
    make,
    train,
    unsharded_run,
)

import abstract_api as ab
import sharding_cost
from abstract_api import distributed as d, errors, nn

THREE = ab.parallel(["numpy"] * 3)
KEY = ab.random.key(0)
feed = partial(d.shard, group=THREE)
X = np.random.default_rng(0).standard_normal((6, 4), np.float32)


def eager(f):
    return f


def mlp():
    return nn.Sequential(nn.Linear(4, 5, key=KEY), nn.gelu, nn.Linear(5, 2, key=KEY))


def squares(model, x):
    return ab.mean(model(x).astype(ab.float32) ** 2)


@pytest.fixture(scope="module")
def sharded():
    return d.shard_model(make, group=THREE)


@pytest.mark.parametrize("transform", [eager, ab.jit])
def test_training_matches_one_device(sharded, transform):
    found = train(sharded, None, range(2), feed, transform=transform)
    assert_same(found, unsharded_run(2, transform=eager))


def test_a_model_made_in_slices_has_the_same_bits_names_and_flags(sharded):
    whole = make()
    assert_same(sharded, whole, atol=0)
    assert isinstance(sharded, Transformer)
    assert (ab.tree.names(sharded), nn.trainable(sharded)) == (
        ab.tree.names(whole),
        nn.trainable(whole),
    )
    lengths = [x.size for x in ab.tree.leaves(sharded)]
    assert lengths == [-(-x.size // 3) for x in ab.tree.leaves(whole)]


@pytest.mark.parametrize("options", [{}, {"blocks": nn.Linear}, {"blocks": [Transformer]}])
def test_a_process_on_its_own_is_a_group_of_one_with_any_blocks(options):
    model, batch = d.shard_model(make(), **options), ab.to_device(batch_at(0), "numpy")
    assert_same(ab.grad(loss)(model, *batch), ab.grad(loss)(make(), *batch))


@pytest.mark.parametrize(
    "gradient",
    [
        lambda f: ab.grad(ab.jit(f)),
        lambda f: ab.jit(ab.grad(ab.remat(f))),
        lambda f: ab.grad(lambda m, x: ab.mean(ab.vmap(lambda row: f(m, row))(x))),
        lambda f: ab.grad(lambda m, x: f(m[:2], x) + f(m, x)),
        lambda f: lambda m, x: ab.vjp(lambda m: f(m, x), m)[1](ab.ones((), device=x.device))[0],
        lambda f: ab.grad(lambda m, x: ab.mean(ab.grad(lambda x: f(m, x) * len(x))(x) ** 2)),
    ],
)
def test_gradients_through_other_transforms(gradient):
    found = gradient(squares)(d.shard_model(mlp(), group=THREE), feed(X))
    assert_same(found, gradient(squares)(mlp(), ab.asarray(X)))


@pytest.mark.parametrize("transform", [eager, ab.jit])
def test_a_gradient_through_a_step_of_training(transform):
    def after_a_step(model, x):
        grads = ab.optim.clip_by_global_norm(ab.grad(squares)(model, x), 0.1)
        return squares(ab.tree.map(ab.subtract, model, grads), x)

    found = transform(ab.grad(after_a_step))(d.shard_model(mlp(), group=THREE), feed(X))
    assert_same(found, ab.grad(after_a_step)(mlp(), ab.asarray(X)))


@pytest.mark.parametrize(("dtype", "scale"), [(ab.bfloat16, 1), (ab.float16, 1e-9)])
def test_mixed_precision_gives_float32_gradients(dtype, scale):
    def mixed(model, x):
        return scale * squares(model.astype(dtype), x.astype(dtype))

    found = ab.grad(mixed)(d.shard_model(mlp(), group=THREE), feed(X))
    assert_same(found, ab.grad(mixed)(mlp(), ab.asarray(X)), atol=4e-3 * scale)


def test_every_rank_sees_a_gradient_that_is_not_finite():
    model = d.shard_model(nn.Linear(4, 1, key=KEY).replace(bias=ab.asarray([np.inf])), group=THREE)
    assert [x.item() for x in THREE.unpack(ab.optim.global_norm(model))] == [np.inf] * 3


def test_the_norm_counts_slices_across_ranks_and_other_leaves_once():
    model, extra = d.shard_model(mlp(), group=THREE), ab.full(2, 3.0, device=THREE)
    expected = np.sqrt(
        18 + sum(np.sum(np.square(x)) for x in map(np.asarray, ab.tree.leaves(mlp())))
    )
    for form in model, model.named_parameters(), nn.partition(model), nn.Sequential(model):
        found = THREE.unpack(ab.optim.global_norm((form, extra)))
        np.testing.assert_allclose(found, [expected] * 3, rtol=1e-6)


@pytest.mark.parametrize("transform", [eager, ab.jit])
@pytest.mark.parametrize("f", [lambda x: x + 1, lambda x: ab.where(x == 0, np.nan, x)])
def test_the_norm_leaves_out_what_a_map_makes_of_the_padding(transform, f):
    whole = nn.Sequential(nn.Linear(4, 1, key=KEY), nn.Linear(2, 5, key=KEY))
    expected = np.linalg.norm(np.concatenate([np.ravel(f(x)) for x in ab.tree.leaves(whole)]))
    found = transform(ab.optim.global_norm)(ab.tree.map(f, d.shard_model(whole, group=THREE)))
    np.testing.assert_allclose(THREE.unpack(found), [expected] * 3, rtol=1e-6)


@pytest.mark.parametrize(
    "strays",
    [
        ab.tree.leaves,
        lambda g: {name: x for name, x in g.named_parameters().items() if "bias" in name},
        lambda g: [ab.ones((2, 2), device=THREE), *(x / 2 for x in ab.tree.leaves(g))],
        lambda g: (g, ab.jit(ab.tree.leaves)(g.astype(ab.bfloat16))[0]),
    ],
)
@pytest.mark.parametrize(
    "use",
    [
        ab.optim.global_norm,
        lambda g: ab.optim.clip_by_global_norm(g, 1.0),
        ab.optim.muon(0.1).init,
        ab.optim.adamw(0.1, decays=lambda name, p: p.ndim > 1).init,
        d.average_gradients,
        d.gather_model,
        lambda g: ab.tree.map(d.all_reduce, g),
    ],
)
def test_slices_taken_out_of_their_tree_are_not_taken_for_whole(slopes, strays, use):
    for call in use, ab.jit(use), lambda g: ab.vjp(use, g):
        with pytest.raises(errors.ArgumentError, match="one rank's slice"):
            call(strays(slopes))


@pytest.fixture(scope="module")
def slopes():
    return ab.grad(squares)(d.shard_model(mlp(), group=THREE), feed(X))


def test_vectors_as_long_as_slices_are_whole(slopes):
    vectors = [ab.ones(x.size, device=THREE) for x in ab.tree.leaves(slopes)]
    found = THREE.unpack(ab.optim.global_norm(vectors))
    np.testing.assert_allclose(found, [np.sqrt(7 + 2 + 4 + 1)] * 3, rtol=1e-6)


@pytest.mark.parametrize("use", [ab.optim.global_norm, d.average_gradients, d.all_reduce])
def test_what_has_replaced_a_slice_is_not_taken_for_one(slopes, use):
    named = slopes.named_parameters()
    named["0.bias"] = ab.ones(5, device=THREE)
    with pytest.raises(errors.ArgumentError, match="takes no whole tensors"):
        use(named)
    with pytest.raises(errors.ArgumentError, match="a dict of your own"):
        use(ab.tree.map(ab.sum, slopes))


def test_the_norm_of_each_gradient(slopes):
    found = d.all_reduce({k: ab.sum(g * g) for k, g in slopes.named_parameters().items()})
    for name, g in ab.grad(squares)(mlp(), X).named_parameters().items():
        np.testing.assert_allclose(THREE.unpack(found[name]), [np.sum(g * g)] * 3, rtol=1e-5)


def test_a_whole_tensor_with_the_shape_of_a_slice_is_told_what_to_do(slopes):
    x = ab.ones(ab.tree.leaves(slopes)[0].shape, device=THREE)
    for use in ab.optim.global_norm, d.all_reduce:
        with pytest.raises(errors.ArgumentError, match="drop one of its leading axes"):
            use(x)
        use(x[0])


@pytest.mark.parametrize("tree", [ab.optim.adam(0.1).init, nn.Module.named_parameters])
def test_the_slices_of_a_process_are_copied_but_not_pickled(tree):
    slices = tree(d.shard_model(mlp()))
    with pytest.raises(errors.ArgumentError, match="cannot be pickled"):
        pickle.dumps(slices)
    assert_same(copy.deepcopy(slices), tree(mlp()))
    assert_same(pickle.loads(pickle.dumps(d.gather_model(slices))), tree(mlp()))


def test_an_elementwise_optimiser_steps_a_bare_list_of_slices():
    def stepped(model, x):
        adam, (params, structure) = ab.optim.adam(0.1), ab.tree.flatten(model)
        grads = ab.tree.leaves(ab.grad(squares)(model, x))
        return structure.unflatten(adam.update(grads, adam.init(params), params)[0])

    assert_same(stepped(d.shard_model(mlp(), group=THREE), feed(X)), stepped(mlp(), ab.asarray(X)))


def test_parts_that_choose_different_layers_do_not_mix_their_slices():
    layers = nn.Sequential(*(nn.Linear(4, 4, key=key) for key in ab.random.split(KEY, 2)))
    first, second = d.shard_model(layers, group=THREE)
    is_first = d.rank(THREE) == 0
    for use in lambda layer: layer(ab.ones(4, device=THREE)), lambda m: d.gather_model(m).bias:
        with pytest.raises(errors.BackendError, match=r"(?s)0\.weight.*1\.weight"):
            ab.cond(is_first, partial(use, first), partial(use, second))
    with pytest.raises(errors.ArgumentError, match="differ in structure"):
        ab.tree.map(partial(ab.where, is_first), first, second)


class Counting(nn.Module):
    calls: ab.Tensor

    def __call__(self):
        self.calls += 1


def test_an_assignment_to_a_gathered_weight_is_not_lost_silently():
    model = d.shard_model(Counting(ab.zeros(2)), group=THREE)
    with pytest.raises(errors.ArgumentError, match="would be lost"):
        model()
    with pytest.raises(errors.ArgumentError, match="would be lost"):
        model.calls[0] = 1
    whole = d.gather_model(model)
    whole()
    assert THREE.unpack(whole.calls)[0].tolist() == [1, 1]


def test_a_jitted_loss_may_report_the_norm():
    def gradient(model, x):
        reporting = ab.jit(lambda m: (squares(m, x), ab.optim.global_norm(m)))
        return ab.grad(reporting, has_aux=True)(model)

    model = d.shard_model(mlp(), group=THREE)
    assert_same(gradient(model, feed(X)), gradient(mlp(), ab.asarray(X)))
    with pytest.raises(errors.UnsupportedError, match="global_norm"):
        ab.grad(ab.jit(ab.optim.global_norm))(model)


def test_a_norm_in_a_loss_is_refused_and_its_remedies_work():
    def penalised(norm):
        return ab.grad(lambda m, x: squares(m, x) + norm(m))

    model, norm = d.shard_model(mlp(), group=THREE), ab.optim.global_norm
    with pytest.raises(errors.UnsupportedError, match="gather_model"):
        penalised(norm)(model, feed(X))
    for remedy in lambda m: norm(d.gather_model(m)), lambda m: ab.stop_gradient(norm(m)):
        assert_same(penalised(remedy)(model, feed(X)), penalised(remedy)(mlp(), ab.asarray(X)))


@dataclasses.dataclass(frozen=True)
class Normalized(ab.optim.Optimizer):
    def step(self, parameter, gradient, slots, now):
        return parameter - now.rate * gradient / ab.linalg.vector_norm(gradient), {}


@pytest.mark.parametrize(
    "optimizer",
    [
        Normalized(0.1),
        ab.optim.groups({lambda name, p: p.ndim > 1: ab.optim.muon(0.1), "*": ab.optim.sgd(0.1)}),
        ab.optim.Accumulator(ab.optim.sgd(0.1, momentum=0.9), 1, max_norm=0.01),
    ],
)
def test_optimisers_that_look_across_elements(optimizer):
    def stepped(model, x):
        return optimizer.update(ab.grad(squares)(model, x), optimizer.init(model), model)

    assert_same(stepped(d.shard_model(mlp(), group=THREE), feed(X)), stepped(mlp(), ab.asarray(X)))


def test_a_weight_average_is_sharded_too():
    averager, model = ab.optim.WeightAverage(), d.shard_model(ab.to_device(mlp(), THREE))
    assert_same(
        averager.update(averager.init(model), model), averager.update(averager.init(mlp()), mlp())
    )


def test_average_gradients_keeps_slices():
    model = d.shard_model(mlp(), group=THREE)
    value, same = d.average_gradients((THREE.pack([1.0, 2.0, 6.0]), model))
    assert THREE.unpack(value)[0].item() == 3
    assert_same(same, mlp(), atol=0)


def test_a_sharded_model_can_be_frozen_changed_and_copied(sharded):
    def changed(model):
        return nn.unfreeze(nn.freeze(model, "embed"), "blocks").replace(temperature=1.0)

    assert_same(copy.deepcopy(changed(sharded)), changed(make()), atol=0)
    assert "positions=TensorSpec(float32[5, 6])" in repr(sharded)


def peak_bytes(f):
    tracemalloc.start()
    try:
        f()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Square(nn.Module):
    def __init__(self, value):
        self.weight, self.bias = ab.full((300, 300), value) + ab.eye(300), ab.zeros(300)

    def __call__(self, x):
        return ab.tanh(x @ self.weight.T + self.bias)


@pytest.mark.parametrize(("transform", "frozen"), [(eager, False), (eager, True), (ab.jit, False)])
def test_the_backward_pass_gathers_weights_again_instead_of_keeping_them(transform, frozen):
    devices, layers = ab.parallel(["numpy"] * 2), [Square(i / 1e3) for i in range(24)]
    model = d.shard_model(nn.Sequential(*layers), group=devices)
    arguments = nn.freeze(model) if frozen else model, ab.ones((1, 300), device=devices)
    gradient = transform(ab.grad(squares, 1 if frozen else (0, 1)))
    gradient(*arguments)
    weights = 24 * 300 * 300 * 4
    # To keep them would take 2 more: a whole copy in each part.
    assert peak_bytes(lambda: gradient(*arguments)) < (0.9 if frozen else 1.9) * weights


def test_a_model_made_in_slices_is_never_whole():
    def layers():
        return nn.Sequential(*(Square(i / 1e3) for i in range(24)))

    # The parts' slices together are one copy, and the whole model would be a second.
    assert peak_bytes(lambda: d.shard_model(layers, group=THREE)) < 1.5 * 24 * 300 * 300 * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: d.shard_model(m), "call gather_model first"),
        (lambda m: d.shard_model({"w": ab.ones(2)}), "takes an nn.Module"),
        (lambda m: d.shard_model(lambda: 3), "takes an nn.Module"),
        (lambda m: d.shard_model(mlp(), blocks="0"), "subclasses of Module"),
        (lambda m: d.shard_model(mlp(), blocks=Block), "has no Block"),
        (lambda m: d.broadcast(m), "one rank's slice"),
        (lambda m: d.all_gather([m]), "one rank's slice"),
        (lambda m: ab.save("unused", m), "distributed.save"),
        (lambda m: nn.quantize(m), "before distributed.shard_model"),
        (lambda m: ab.optim.lbfgs(loss, m), "gather_model"),
        (lambda m: pickle.dumps(ab.tree.map(lambda x: 0, m)), "cannot be pickled"),
        (lambda m: m.replace(positions=None), "cannot gain, lose or untie"),
        (lambda m: m.replace({"blocks.0.norm": copy.deepcopy(m.blocks[1].norm)}), "other layers"),
        (lambda m: ab.jit(lambda x: x.__setitem__(0, 1))(m.positions), "would be lost"),
        (lambda m: m.replace(positions=ab.ones((5, 6))), "should be a rank's slice"),
        (lambda m: m.replace(positions=m.positions * 2), "takes no whole tensors"),
        (lambda m: ab.tree.map(ab.add, m, make()), r"Transformer \(sharded\)"),
        (lambda m: m.map_modules(lambda name, x: x if name != "embed" else mlp()), "is sharded"),
        (lambda m: ab.tree.map(lambda x: x[None], m).embed.weight, "only element by element"),
        (lambda m: d.shard_model(ab.infer_shapes(mlp))(X), "ab.load"),
    ],
)
def test_what_would_be_wrong_is_refused(sharded, call, message):
    with pytest.raises(errors.ArgumentError, match=message):
        call(sharded)


def test_the_guide_has_the_table_that_the_cost_model_gives():
    guide = Path(__file__).parents[2] / "docs" / "guide" / "sharding.md"
    assert "\n".join(sharding_cost.table()) in guide.read_text(encoding="utf-8")
