"""examples/gpt2.py, held against transformers."""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch

import abstract_api as ab

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpt2.py"
PROMPT = "The naïve cat<|endoftext|> sat on the"
END = "<|endoftext|>"


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


@pytest.fixture
def gpt2(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    return importlib.import_module("gpt2")


@pytest.fixture
def write(transformers, tmp_path):
    """Writes a tiny GPT-2 with random weights, and gives its folder."""

    def write(dtype=torch.float32, shard="1GB", **options):
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator([PROMPT] * 2, 270, special_tokens=[END], show_progress=False)
        folder = tmp_path / "modèle"
        folder.mkdir()
        tokenizer.save(str(folder / "tokenizer.json"))
        tokenizer.save_model(str(folder))

        torch.manual_seed(0)
        sizes = {"vocab_size": 270, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **options)
        model = transformers.GPT2LMHeadModel(config)
        # Biases and norms too, whose usual zeros and ones would hide a mix-up.
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.7)
        model.to(dtype).save_pretrained(folder, max_shard_size=shard)
        return folder

    return write


def edit_json(path, **changes):
    before = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    path.write_text(json.dumps(before | changes), encoding="utf-8")


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    weights = {name: x.clone() for name, x in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(change(weights), path, {"format": "pt"})


def reference(transformers, source, prompt, count):
    """The prompt's tokens, those that follow, the logits of each, and the whole text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.GPT2LMHeadModel.from_pretrained(source, dtype=torch.float32)
    given = tokenizer(prompt, return_tensors="pt")
    result = model.generate(
        **given,
        do_sample=False,
        max_new_tokens=count,
        output_logits=True,
        return_dict_in_generate=True,
    )
    (ids,), (whole,) = given["input_ids"].tolist(), result.sequences.tolist()
    text = tokenizer.decode(whole, skip_special_tokens=True)
    return ids, whole[len(ids) :], torch.cat(result.logits).numpy(), text


def check(gpt2, transformers, source, prompt=PROMPT, count=8, backends=("numpy", "torch:cpu")):
    ids, expected, logits, _ = reference(transformers, source, prompt, count)
    for backend in backends:
        with ab.context(backend) as device:
            model, tokenizer, stops = gpt2.load(str(source))
        assert tokenizer.encode(prompt).ids == ids
        tokens, found = zip(*gpt2.generate(model, ids, count, stops), strict=True)
        assert found[0].device is device
        assert list(tokens) == expected
        difference = np.abs(np.stack(found) - logits).max()
        print(f"{source} on {backend}: logits differ by {difference:.1e}")
        np.testing.assert_allclose(np.stack(found), logits, rtol=0, atol=1e-3)
    return expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shard": "8KB", "dtype": torch.bfloat16},
        {"dtype": torch.float16, "tie_word_embeddings": False},
        {"n_inner": 24, "activation_function": "relu", "layer_norm_epsilon": 0.1},
        {"scale_attn_weights": False, "activation_function": "gelu"},
        {"scale_attn_by_inverse_layer_idx": True, "activation_function": "silu"},
    ],
    ids=lambda options: ",".join(options) or "plain",
)
def test_logits_and_tokens_are_those_of_transformers(gpt2, transformers, write, options):
    assert len(check(gpt2, transformers, write(**options))) == 8


def test_every_activation_is_that_of_transformers(gpt2, transformers):
    x = np.linspace(-4, 4, 33, dtype=np.float32)
    for name, f in gpt2.ACTIVATIONS.items():
        expected = transformers.activations.ACT2FN[name](torch.tensor(x))
        np.testing.assert_allclose(f(ab.asarray(x)), expected, atol=1e-6, err_msg=name)


def test_an_old_checkpoint_has_no_prefix_stray_buffers_and_two_tokenizer_files(
    gpt2, transformers, write
):
    folder = write()
    stray = {
        "h.0.attn.bias": torch.ones(1, 1, 32, 32, dtype=torch.bool).tril(),
        "h.0.attn.masked_bias": torch.tensor(-1e4),
    }
    edit_weights(folder, lambda w: {k.removeprefix("transformer."): w[k] for k in w} | stray)
    for name in "tokenizer.json", "generation_config.json":
        (folder / name).unlink()
    edit_json(folder / "tokenizer_config.json", add_prefix_space=True)
    check(gpt2, transformers, folder)


def test_tied_weights_may_be_stored_under_the_name_of_the_head(gpt2, transformers, write):
    folder = write()
    renamed = {"transformer.wte.weight": "lm_head.weight"}
    edit_weights(folder, lambda w: {renamed.get(k, k): w[k] for k in w})
    check(gpt2, transformers, folder, backends=["numpy"])


def test_padding_and_truncation_left_in_the_tokenizer_are_ignored(gpt2, transformers, write):
    folder = write()
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=20)
    tokenizer.save(str(folder / "tokenizer.json"))
    check(gpt2, transformers, folder, backends=["numpy"])


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_it_stops_at_the_end_of_text(gpt2, transformers, write, file):
    folder = write()
    tokens = reference(transformers, folder, PROMPT, 8)[1]
    (folder / "generation_config.json").unlink()
    edit_json(folder / file, eos_token_id=tokens[3] if file == "config.json" else [0, tokens[3]])
    assert len(check(gpt2, transformers, folder, backends=["numpy"])) <= 4


def test_it_traces_once_for_the_prompt_and_once_for_all_tokens(gpt2, write, monkeypatch):
    model, _, _ = gpt2.load(str(write()))
    lengths, call = [], gpt2.GPT2.__call__

    def counted(self, tokens, caches):
        lengths.append(tokens.shape[1])
        return call(self, tokens, caches)

    monkeypatch.setattr(gpt2.GPT2, "__call__", counted)
    # The last token is never fed back, so this fills all 32 positions.
    assert len(list(gpt2.generate(model, [1, 2, 3], 30, ()))) == 30
    assert lengths == [3, 1]


def test_the_command_needs_neither_torch_nor_transformers(transformers, write, python):
    folder = write()
    code = (
        f"import sys; sys.path.append({str(EXAMPLE.parent)!r}); import gpt2; gpt2.main()\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    output = python("-c", code, "--model", str(folder), "--tokens", "1", PROMPT, PYTHONUTF8="1")
    assert output.startswith(reference(transformers, folder, PROMPT, 1)[3] + "\n")


def test_bytes_that_are_not_text_become_question_marks(gpt2, write, capsys):
    gpt2.main(["--model", str(write()), "--tokens", "1", "cat\udcff"])
    assert capsys.readouterr().out.startswith("cat?")


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def configure(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (None, [""], "the prompt is empty"),
        (None, ["x" * 33, "--tokens", "1"], "33 tokens.*32 positions"),
        (None, ["x" * 14], "14 tokens.*20 more.*32 positions"),
        (None, ["x", "--tokens", "0"], "1 or more"),
        (None, ["x", "--backend", "nunpy"], "no backend named 'nunpy'"),
        (shutil.rmtree, ["x"], "neither a folder nor"),
        (remove("config.json"), ["x"], "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), ["x"], "config.json is not JSON"),
        (remove("model.safetensors"), ["x"], "safetensors"),
        (remove("tokenizer.json", "merges.txt"), ["x"], "tokenizer.json.*merges.txt"),
        (configure(model_type="bert"), ["x"], "'bert'.*not 'gpt2'"),
        (lambda folder: (folder / "config.json").write_text("{}"), ["x"], "None, not 'gpt2'"),
        (configure(activation_function="new"), ["x"], "'new'.*gelu_new"),
        (configure(n_layer=3), ["x"], r"h\.2\.ln_1\.weight"),
        (configure(n_inner=8), ["x"], r"h\.0\.mlp\.c_fc\.weight.*\[16, 8\]"),
        (configure(tie_word_embeddings=False), ["x"], r"lm_head\.weight"),
    ],
)
def test_bad_input_gets_a_short_message(gpt2, write, damage, arguments, message):
    folder = write()
    if damage:
        damage(folder)
    with pytest.raises(SystemExit, match=message):
        gpt2.main(["--model", str(folder), *arguments])


@pytest.mark.network
def test_distilgpt2_from_the_hub(gpt2, transformers, python, acme):
    name, prompt = "distilbert/distilgpt2", "Alan Turing theorized that computers would one day"
    check(gpt2, transformers, name, prompt, 20)
    text = reference(transformers, name, prompt, 20)[3]
    for options in [], ["--backend", "torch"], ["--backend", "acme"]:
        assert python(str(EXAMPLE), *options, prompt).startswith(text + "\n")
