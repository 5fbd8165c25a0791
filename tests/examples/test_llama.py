"""examples/llama.py and examples/lora.py, held against transformers."""

import dataclasses
import json

import numpy as np
import pytest
import tokenizers
import torch

import abstract_api as ab
from harness.examples import EXAMPLES, example
from harness.turns import checked_contestants
from workloads.pretrained import llama_model

PROMPT = "The naïve cat sat"
TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}\n{% endfor %}reply:"
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
    "rope_theta": 500.0,
}


@pytest.fixture
def write(tmp_path):
    """Writes a tiny Llama with random weights, and gives its folder."""
    import transformers

    def write(dtype=torch.float32, shard="1GB", **options):
        bpe = tokenizers.ByteLevelBPETokenizer()
        bpe.train_from_iterator([PROMPT] * 2, 270, special_tokens=["<s>"], show_progress=False)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=bpe._tokenizer, bos_token="<s>", chat_template=TEMPLATE
        ).save_pretrained(tmp_path)
        torch.manual_seed(0)
        sizes = {
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "max_position_embeddings": 64,
        }
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=270, **sizes, eos_token_id=0, **options)
        )
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        model.to(dtype).save_pretrained(tmp_path, max_shard_size=shard)
        return str(tmp_path)

    return write


def assert_replies_as_transformers(source, backend, capsys, count=5):
    import transformers

    llama, tokenizer = example("llama"), transformers.AutoTokenizer.from_pretrained(source)
    given = tokenizer.apply_chat_template(
        [{"role": "user", "content": PROMPT}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )
    theirs = transformers.LlamaForCausalLM.from_pretrained(source, dtype=torch.float32)
    result = theirs.generate(
        **given,
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt = example("chat").Chat(source).prompt(PROMPT)
    assert prompt == given["input_ids"][0].tolist()
    with ab.context(backend):
        logits = [x for _, x in llama.generate(llama.load(source), prompt, count)]
    np.testing.assert_allclose(logits, torch.cat(result.logits), atol=1e-3, rtol=0)
    capsys.readouterr()
    llama.main(["--model", source, "--backend", backend, "--tokens", str(count), PROMPT])
    reply = tokenizer.decode(result.sequences[0, len(prompt) :], skip_special_tokens=True)
    assert capsys.readouterr().out == reply + "\n"


@pytest.mark.filterwarnings("ignore::abstract_api.errors.RetraceWarning")
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        (
            "numpy",
            {"num_key_value_heads": 2, "tie_word_embeddings": True, "rope_parameters": LLAMA3},
        ),
        (
            "torch:cpu",
            {
                "head_dim": 6,
                "attention_bias": True,
                "mlp_bias": True,
                "shard": "9KB",
                "dtype": torch.bfloat16,
            },
        ),
    ],
)
def test_any_checkpoint_replies_as_in_transformers(backend, options, write, capsys):
    assert_replies_as_transformers(write(**options), backend, capsys)


@pytest.mark.network
@pytest.mark.filterwarnings("ignore::abstract_api.errors.RetraceWarning")
def test_smollm2_replies_as_in_transformers(capsys):
    assert_replies_as_transformers(llama_model.MODEL, "numpy", capsys)


def test_numpy_needs_no_torch(write, python):
    code = f"""
import sys
sys.modules["torch"] = None
sys.path.append({EXAMPLES!r})
import llama
options = "--quantize int4 --temperature 1 --top-p .9 --tokens 3 hi".split()
llama.main(["--model", {write()!r}, *options])
"""
    assert python("-c", code).strip()


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", {"model_type": "gpt2"}, "not llama"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}, "'yarn'"),
        ("config.json", {"rope_parameters": {"rope_type": "llama3"}}, "lack 'original_max"),
        ("config.json", {"quantization_config": {"bits": 8}}, "quantised already"),
        ("config.json", {"max_position_embeddings": 4}, "4 positions"),
        ("chat_template.jinja", "{{ ''.__class__.__mro__ }}", "chat template failed"),
    ],
)
def test_what_it_cannot_run_is_named(file, change, words, write, tmp_path):
    folder, path = write(), tmp_path / file
    path.write_text(
        change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change)
    )
    with pytest.raises(SystemExit, match=words):
        example("llama").main(["--model", folder, "hi"])


@pytest.mark.filterwarnings("ignore::abstract_api.errors.RetraceWarning")
def test_int8_decoding_and_the_losses_of_lora_agree_with_torch(write, monkeypatch):
    monkeypatch.setattr(llama_model, "RATE", 0.05)  # Enough for a wrong gradient to show.
    for row in llama_model.rows(write(num_key_value_heads=2), timed=1, shape=(2, 5)):
        if row.name in ("llama-int8", "lora"):
            assert checked_contestants(dataclasses.replace(row, pairs=row.pairs[:1]))


@pytest.mark.filterwarnings("ignore::abstract_api.errors.RetraceWarning")
def test_lora_learns_from_a_file_and_saves_its_adapters(write, tmp_path, capsys):
    data, saved = tmp_path / "data.jsonl", tmp_path / "adapters" / "a.safetensors"
    data.write_text('{"prompt": "The", "reply": " cat"}\r\n\r\n', "utf-8-sig")
    options = [
        "--data",
        str(data),
        "--rate",
        "0.03",
        "--save",
        str(saved),
        "--backend",
        "torch:cpu",
    ]
    example("lora").main(["--model", write(), *options])
    words = capsys.readouterr().out.split()
    assert float(words[6].rstrip(".")) < float(words[4]) - 2
    assert len(ab.load(saved)) == 2 * 2 * 2
    example("lora").main(["--model", str(tmp_path), *options, "--load", str(saved), "--steps", "1"])
    assert float(capsys.readouterr().out.split()[4]) < float(words[4]) - 2


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--save", "a.pt"], "safetensors"), (["--rate", "1e30"], "lower --rate")],
)
@pytest.mark.filterwarnings("ignore::abstract_api.errors.RetraceWarning")
def test_lora_stops_rather_than_lose_or_save_a_run(options, words, write):
    folder = write()
    with pytest.raises(SystemExit, match=words):
        example("lora").main(["--model", folder, *options])


def test_a_head_with_values_of_its_own_is_not_tied(write, tmp_path):
    folder, path = write(), tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    stored = ab.load(folder)["lm_head.weight"]
    np.testing.assert_array_equal(example("llama").load(folder).lm_head.weight, stored)
