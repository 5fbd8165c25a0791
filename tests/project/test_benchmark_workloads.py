"""At tiny sizes, our side of each benchmark agrees with the peers in numpy and torch."""

import dataclasses

import pytest
import tokenizers
import torch

from harness.agreement import Disagreement
from harness.turns import checked_contestants
from workloads import gpu
from workloads.distributed import data_parallel
from workloads.overhead import eager_ops, import_time
from workloads.pretrained import decoding
from workloads.training import adam, cnn, gelu, mlp, transformer

# These need the `bench` extra, or a C++ compiler and many seconds.
ELSEWHERE = "jax.jit", "mx.compile", "autograd", "Keras", "torch.compile"
ROWS = [
    *eager_ops.rows(),
    *mlp.rows(mlp.Size(4, 8), mlp.Size(8, 4)),
    gelu.row(100),
    adam.row(100),
    transformer.row(transformer.TINY),
    cnn.row(cnn.Size(batch=2, side=8, channels=2)),
    next(data_parallel.rows(mlp.Size(4, 8))),
    import_time.row(),
    *gpu.rows("cpu", transformer.TINY),
]


def check(row):
    pairs = [pair for pair in row.pairs if not pair.peer.startswith(ELSEWHERE)]
    assert checked_contestants(dataclasses.replace(row, pairs=pairs))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_our_side_agrees_with_its_peers(row):
    check(row)


def test_decoding_agrees_with_transformers(tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "n_positions": 32, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.5)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(tmp_path / "tokenizer.json"))
    check(decoding.row(str(tmp_path), timed=2))


def test_a_step_that_leaves_out_one_bias_is_caught(monkeypatch):
    descending = mlp.descending

    def careless(value_and_grad):
        def without_the_first_bias(*arguments):
            value, [(dw, db), *rest] = value_and_grad(*arguments)
            return value, [(dw, 0 * db), *rest]

        return descending(without_the_first_bias)

    monkeypatch.setattr(mlp, "descending", careless)
    with pytest.raises(Disagreement, match=r"differ in 0\."):
        check(mlp.rows()[0])
