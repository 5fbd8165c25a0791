"""Small steps of the usual models. Each gives a function, a state that it advances, and a batch."""

import numpy as np

import abstract_api as ab
from abstract_api import nn, optim, random


def _drawn(make):
    """The model that `make(key)` gives, with NumPy's weights, which are quicker to draw."""
    rng = np.random.default_rng(0)
    return ab.tree.map(
        lambda spec: ab.asarray(rng.uniform(-0.5, 0.5, spec.shape).astype(np.float32)),
        ab.infer_shapes(lambda: make(random.key(0))),
    )


def _wave(*shape):
    return ab.asarray(np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape))


def _training(model, optimizer, loss, *batch):
    def step(state, *batch):
        model, slots = state
        value, grads = ab.value_and_grad(loss)(model, *batch)
        return optimizer.update(optim.clip_by_global_norm(grads, 1.0), slots, model), value

    return step, (model, optimizer.init(model)), batch


def mlp():
    def loss(model, x, labels):
        return nn.cross_entropy(model(x), labels)

    model = _drawn(lambda k: nn.Sequential(nn.Linear(4, 8, key=k), nn.relu, nn.Linear(8, 3, key=k)))
    optimizer = optim.adam(optim.cosine_schedule(0.01, 0.001, 10))
    return _training(model, optimizer, loss, _wave(3, 4), ab.asarray([0, 2, 1]))


def transformer():
    def layers(k):
        return (
            nn.Embedding(5, 8, key=k),
            nn.LayerNorm(8),
            nn.MultiHeadAttention(8, 2, key=k),
            nn.Linear(8, 5, key=k),
        )

    def loss(model, tokens, key):
        embed, norm, attend, head = model
        x = embed(tokens[:, :-1])
        x = x + nn.dropout(attend(norm(x), causal=True), 0.25, key)
        return nn.cross_entropy(head(nn.gelu(x)), tokens[:, 1:])

    tokens = ab.asarray([[0, 1, 4, 1], [3, 3, 2, 0]])
    return _training(_drawn(layers), optim.sgd(0.1), loss, tokens, random.key(1))


def cnn():
    def loss(model, x, labels):
        conv, head = model
        x = nn.max_pool(nn.relu(nn.batch_norm(conv(x))), 2)
        return nn.cross_entropy(head(nn.avg_pool(x, 2).reshape((2, 3))), labels)

    model = _drawn(lambda k: (nn.Conv2d(1, 3, 3, padding=1, key=k), nn.Linear(3, 2, key=k)))
    optimizer = optim.sgd(0.1, momentum=0.9)
    return _training(model, optimizer, loss, _wave(2, 1, 4, 4), ab.asarray([0, 1]))


def decoding():
    embed, attend = _drawn(
        lambda k: (nn.Embedding(5, 8, key=k), nn.MultiHeadAttention(8, 2, key=k))
    )

    def step(state):
        token, cache = state
        x, cache = attend(embed(token), causal=True, cache=cache)
        logits = x @ embed.weight.T
        return (ab.argmax(logits, axis=-1), cache), logits

    cache = nn.KeyValueCache.empty(batch=1, heads=2, capacity=4, head_size=4)
    return step, (ab.asarray([[1]]), cache), ()


STEPS = [mlp, transformer, cnn, decoding]


def assert_steps_agree(make, device, executor):
    """Three steps give what they give eagerly on numpy, and none changes an earlier result."""
    runs = []
    for where, wrap in ("numpy", lambda f: f), (device, lambda f: ab.jit(f, executor=executor)):
        with ab.context(where):
            step, state, batch = make()
            step, results = wrap(step), []
            for _ in range(3):
                state, value = step(state, *batch)
                results.append((state, value))
        runs.append(ab.tree.leaves(results))
    for expected, actual in zip(*runs, strict=True):
        np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-4, atol=1e-5)
