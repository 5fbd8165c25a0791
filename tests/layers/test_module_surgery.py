"""Walking, changing and showing modules and trees, and what type checkers make of them."""

import inspect
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import nn


class Net(nn.Module):
    def __init__(self):
        shared = nn.Linear(2, 2, key=ab.random.key(0))
        self.blocks = [{"a": shared, "b": nn.LayerNorm(2)}, nn.Sequential(shared, nn.relu)]
        self.tied, self.mask, self.label = shared.bias, ab.arange(2), "<script>"


def test_modules_are_named_as_their_parameters_are():
    names = ["", "blocks.0.a", "blocks.0.b", "blocks.1", "blocks.1.0"]
    assert list(Net().named_modules()) == names


def test_mapping_keeps_sharing_ties_and_freezing():
    seen, model = [], nn.freeze(Net(), "blocks.0.b")

    def widen(name, layer):
        seen.append(name)
        return layer.replace(weight=ab.ones((2, 2))) if isinstance(layer, nn.Linear) else layer

    mapped = model.map_modules(widen)
    assert seen == ["blocks.0.a", "blocks.0.b", "blocks.1.0", "blocks.1", ""]
    assert mapped.blocks[1][0].weight.tolist() == [[1, 1], [1, 1]]
    assert ab.tree.structure(mapped) == ab.tree.structure(model)
    with pytest.raises(ab.errors.ArgumentError, match="gave None"):
        model.map_modules(lambda name, layer: None)


def test_astype_and_partition_pass_over_integers():
    model = nn.freeze(Net(), "blocks.0.b").astype(ab.bfloat16)
    trainable, frozen = nn.partition(model)
    assert list(trainable) == ["blocks.0.a.weight", "blocks.0.a.bias"]
    assert [x.dtype for x in frozen.values()] == [ab.bfloat16, ab.bfloat16, ab.int64]
    assert model.replace(ab.tree.map(ab.zeros_like, trainable)).tied.tolist() == [0, 0]


@pytest.mark.parametrize(
    "code",
    [
        *(
            "Linear(2, 2, key=k,",
            "Embedding(2, 2, key=k,",
            "Conv1d(2, 2, 1, key=k,",
            "GRU(2, 2, key=k,",
        ),
        *(
            "ConvTranspose2d(2, 2, 1, key=k,",
            "LSTM(2, 2, key=k,",
            "MultiHeadAttention(2, 1, key_width=3, key=k,",
        ),
        *(
            "LayerNorm(2,",
            "RMSNorm(2,",
            "BatchNorm(2,",
            "GroupNorm(1, 2,",
            "TransformerDecoderLayer(2, 1, 2, key=k,",
        ),
    ],
)
def test_every_layer_takes_a_dtype_and_shows_its_constructor(code):
    for dtype in (ab.bfloat16, ab.float64):
        layer = eval(f"{code} dtype=d)", {**vars(nn), "k": ab.random.key(0), "d": dtype})
        assert {x.dtype for x in ab.tree.leaves(layer)} == {dtype}
    parameters = inspect.signature(type(layer)).parameters
    assert "dtype" in parameters
    assert "weight" not in parameters


def test_is_leaf_stops_the_walk():
    tree, is_pair = {"a": (1, 2), "b": [(3, 4), None]}, lambda x: isinstance(x, tuple)
    assert ab.tree.map(sum, tree, is_leaf=is_pair) == {"a": 3, "b": [7, None]}
    assert ab.tree.names(tree, is_pair) == ["a", "b.0"]
    assert ab.tree.leaves(tree, is_leaf=lambda x: x is None) == [1, 2, 3, 4, None]


def text_and_tags(html):
    texts, tags, parser = [], set(), HTMLParser()
    parser.handle_data, parser.handle_starttag = texts.append, lambda tag, _: tags.add(tag)
    parser.feed(html)
    return "".join(texts), tags


def test_a_notebook_shows_modules_and_tensors_and_text_stays_text():
    text, tags = text_and_tags(nn.freeze(Net(), "blocks.0.b")._repr_html_())
    assert "Net 12 parameters, 4 frozen" in text
    assert "weight: float32[2] frozen" in text
    assert "label: '<script>'" in text
    assert "script" not in tags
    text, _ = text_and_tags(ab.asarray([1.5, np.nan, -2] * 9000)._repr_html_())
    assert "float32[27000] on numpy, from -2 to 1.5, 9,000 not finite" in text
    assert len(text) < 400
    assert "float32[2]" in ab.jit(lambda x: x._repr_html_())(ab.ones(2))


@pytest.mark.network
def test_mypy_and_pyright_follow_the_types(python, tmp_path):
    (tmp_path / "program.py").write_text("""
from typing import assert_type
import abstract_api as ab
from abstract_api import Tensor, nn

def loss(model: nn.Linear, x: Tensor) -> Tensor:
    return model(x).max()

key, x = ab.random.key(0), ab.ones(2)
model = nn.Linear(2, 2, key=key, dtype=ab.float32)
class Mine(nn.Linear, init=False): ...

assert_type(Mine(2, 2, key=key), Mine)
assert_type(nn.Conv3d(1, 1, 3, key=key), nn.Conv3d)
assert_type(nn.LSTM(1, 1, key=key), nn.LSTM)
assert_type(nn.TransformerEncoderLayer(4, 2, key=key)(x), Tensor)
assert_type(ab.grad(loss)(model, x), nn.Linear)
assert_type(ab.jit(ab.value_and_grad(loss))(model, x), tuple[Tensor, nn.Linear])
assert_type(ab.vmap(loss, (None, 0))(model, x), Tensor)
assert_type(ab.load("f", model), nn.Linear)
assert_type(ab.load("f"), dict[str, Tensor])
assert_type(nn.quantize(nn.Sequential(model)).astype(ab.float16), nn.Sequential)
""")
    root = str(Path(ab.__file__).parents[1])
    python("-m", "mypy", "--follow-imports=silent", "program.py", MYPYPATH=root)
    python(
        "-m",
        "basedpyright",
        "--level",
        "error",
        "--pythonpath",
        sys.executable,
        "program.py",
        PYTHONPATH=root,
    )


def test_a_constructor_s_error_shows_what_it_takes():
    with pytest.raises(TypeError, match=r"TransformerEncoderLayer\(width, heads, .*'d_model'"):
        nn.TransformerEncoderLayer(d_model=8, key=ab.random.key(0))


def test_layers_that_share_weights_are_mapped_by_name():
    layer = nn.Linear(4, 4, bias=False, key=ab.random.key(0))
    for chosen in "01":
        model = nn.quantize(nn.Sequential(layer, layer), where=lambda name, _: name == chosen)  # noqa: B023
        assert [str(i) for i in (0, 1) if type(model[i]) is nn.QuantizedLinear] == [chosen]


def test_casting_a_quantised_model_keeps_its_scales():
    weight = np.random.default_rng(0).normal(0, 1e-5, (3, 64)).astype("f")
    layer = nn.Linear(64, 3, bias=False, key=ab.random.key(0)).replace(weight=ab.asarray(weight))
    half = nn.quantize(nn.Sequential(layer)).astype(ab.float16)
    y = half(ab.asarray(1e4 * np.sign(weight), dtype=ab.float16))
    assert y.dtype is ab.float16
    np.testing.assert_allclose(ab.diag(y), 1e4 * abs(weight).sum(1), 3e-3)


def test_quantised_weights_are_not_loaded_as_plain_floats(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4, key=ab.random.key(0)))
    ab.save(tmp_path / "m.safetensors", nn.quantize(model))
    with pytest.raises(ab.errors.FormatError, match=r"quantised, and means nothing .* '0.scale'"):
        ab.load(tmp_path / "m.safetensors", model, strict=False, cast=True)
