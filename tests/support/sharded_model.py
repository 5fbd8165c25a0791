"""A small transformer with all that is awkward to shard, and its training step."""

import numpy as np

import abstract_api as ab
from abstract_api import distributed as d, nn

WIDTH, WORDS, LENGTH, BATCH = 6, 11, 5, 12
# The gradient of the keys' bias is rounding noise, which the usual eps would turn into steps.
ADAMW = ab.optim.adamw(1e-2, eps=1e-3, weight_decay=0.3, decays=lambda name, p: p.ndim > 1)


class Block(nn.Module):
    def __init__(self, key):
        keys = ab.random.split(key, 3)
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiHeadAttention(WIDTH, 2, key=keys[0])
        self.up = nn.Linear(WIDTH, 7, key=keys[1])
        self.down = nn.Linear(7, WIDTH, key=keys[2])
        self.gate = ab.full((), 0.5)
        self.order = ab.arange(WIDTH)[::-1]

    def __call__(self, x):
        x = x + self.attention(self.norm(x), causal=True)
        return x + self.gate * self.down(nn.gelu(self.up(x[..., self.order])))


class Transformer(nn.Module):
    def __init__(self, key):
        keys = ab.random.split(key, 4)
        self.embed = nn.Embedding(WORDS, WIDTH, key=keys[0])
        self.positions = ab.random.normal(keys[1], (LENGTH, WIDTH))
        first, second = Block(keys[2]), Block(keys[3])
        self.blocks = first, second.replace({"up.weight": first.up.weight})
        self.unused = ab.zeros((0, 3))
        self.temperature = 2.0

    def __call__(self, tokens):
        x = self.embed(tokens) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.logits(x)

    def logits(self, x):
        return x @ self.embed.weight.T / self.temperature


def make(device="numpy"):
    return nn.freeze(Transformer(ab.random.key(0, device=device)), "blocks.1.down")


def loss(model, tokens, labels):
    return nn.cross_entropy(model(tokens), labels)


def batch_at(number):
    tokens = np.random.default_rng(number).integers(WORDS, size=(BATCH, LENGTH + 1))
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


def train(model, state, steps, feed, optimizer=ADAMW, transform=ab.jit):
    """`feed` gives the model its part of a batch."""

    @transform
    def step(model, state, batch):
        grads = ab.optim.clip_by_global_norm(ab.grad(loss)(model, *batch), 0.1)
        return optimizer.update(grads, state, model)

    state = optimizer.init(model) if state is None else state
    for number in steps:
        model, state = step(model, state, feed(batch_at(number)))
    return model, state


def unsharded_run(steps, **options):
    return train(make(), None, range(steps), lambda batch: ab.to_device(batch, "numpy"), **options)


def assert_same(found, expected, atol=1e-5):
    """`found`, gathered, is `expected`: in every part, if it is packed."""
    found = d.gather_model(found)
    assert ab.tree.structure(found) == ab.tree.structure(expected)
    for name, x, y in zip(
        ab.tree.names(found), *map(ab.tree.leaves, (found, expected)), strict=True
    ):
        for part in x.device.unpack(x) if hasattr(x.device, "unpack") else [x]:
            assert part.spec == y.spec, name
            np.testing.assert_allclose(part, y, rtol=0, atol=atol, err_msg=name)
