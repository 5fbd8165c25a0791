"""The suite's stored results for whole models are what torch gives in float64.

Run this file to write them again.
"""

import json
import math
from importlib import resources

import numpy as np
from optional_packages import torch

from abstract_conformance._samples import models
from abstract_conformance._samples.models import CLASSES, HEADS, LAYERS, STEPS, tokens, values

STORED = resources.files("abstract_conformance._samples").joinpath("model_results.json")


def parameters(shapes):
    arrays = {k: values(k, *shape) / math.sqrt(math.prod(shape[1:])) for k, shape in shapes.items()}
    return {k: torch.tensor(x, dtype=torch.float64, requires_grad=True) for k, x in arrays.items()}


def trained(shapes, forward, make_optimizer, x, labels):
    p, before, losses = parameters(shapes), parameters(shapes), []
    optimizer = make_optimizer(p.values())
    x = torch.tensor(x).double() if x.dtype.kind == "f" else torch.tensor(x)
    for _ in range(STEPS):
        optimizer.zero_grad()
        logits = forward(p, x).reshape(-1, CLASSES)
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels).reshape(-1))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    changes = {f"change in {k}": models.digest((p[k] - before[k]).detach().numpy()) for k in p}
    return {"value at each step": losses, **changes}


def mlp():
    def forward(p, x):
        return ((x @ p["first"].T + p["bias"]).relu() @ p["second"].T).tanh() @ p["head"].T

    shapes = {"first": (20, 20), "bias": (20,), "second": (20, 20), "head": (CLASSES, 20)}
    batch = values("x", 12, 20), tokens(12)
    return trained(shapes, forward, lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3), *batch)


def cnn():
    def forward(p, x):
        f = torch.nn.functional
        x = f.max_pool2d(f.conv2d(x, p["first"], p["bias"], padding=1).relu(), 2)
        return f.conv2d(x, p["second"], stride=2, padding=1).tanh().mean((2, 3)) @ p["head"].T

    shapes = {"first": (4, 3, 3, 3), "bias": (4,), "second": (4, 4, 3, 3), "head": (CLASSES, 4)}
    batch = values("x", 3, 3, 12, 12), tokens(3)
    return trained(shapes, forward, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), *batch)


def language_model(p, ids):
    f, (batch, length) = torch.nn.functional, ids.shape
    x = p["tokens"][ids] + p["positions"][:length]
    for i in range(LAYERS):
        parts = (f.layer_norm(x, [16], p[f"norm {i}"]) @ p[f"qkv {i}"].T).chunk(3, -1)
        q, k, v = (y.reshape(batch, length, HEADS, -1).transpose(1, 2) for y in parts)
        y = f.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + y.transpose(1, 2).reshape(x.shape) @ p[f"out {i}"].T
        x = x + f.gelu(f.layer_norm(x, [16]) @ p[f"up {i}"].T) @ p[f"down {i}"].T
    return f.layer_norm(x, [16]) @ p["tokens"].T


def transformer():
    text, shapes = tokens(3, 7), models._transformer_shapes(16, 6)
    return trained(
        shapes, language_model, lambda p: torch.optim.SGD(p, 0.1), text[:, :-1], text[:, 1:]
    )


def decoding():
    """With no cache."""
    p, text, found = parameters(models._transformer_shapes(16, 8)), torch.tensor(tokens(2, 1)), []
    for _ in range(STEPS):
        found.append(logits := language_model(p, text)[:, -1:].detach())
        least = logits.sort().values
        assert (least[..., 1] - least[..., 0] > 0.01).all(), "rounding could change the choice"
        text = torch.cat([text, logits.argmin(-1)], 1)
    return {"value at each step": torch.stack(found).numpy()}


def results():
    return {f.__name__: f() for f in (mlp, cnn, transformer, decoding)}


def test_the_stored_results_are_torchs():
    stored, computed = json.loads(STORED.read_text()), results()
    assert list(stored) == list(models.MODELS)
    for name, found in computed.items():
        assert list(stored[name]) == list(found)
        for key, array in found.items():
            np.testing.assert_allclose(stored[name][key], array, atol=1e-7)


if __name__ == "__main__":
    lines = (
        f' "{name}": {{\n'
        + ",\n".join(f'  "{k}": {np.round(x, 8).tolist()}' for k, x in found.items())
        + "\n }"
        for name, found in results().items()
    )
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
