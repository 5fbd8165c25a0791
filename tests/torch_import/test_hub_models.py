"""Models of `transformers`, unmodified: from the hub, and small ones with random weights."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from optional_packages import huggingface_hub, safetensors
from torch_models import DYNAMIC, assert_same, assert_same_gradients, ours, randn

import abstract_api as ab
from abstract_api.interop import from_torch_module

pytestmark = pytest.mark.interop
EXAMPLE = str(Path(__file__).parents[2] / "examples/fine_tune_from_torch.py")


def text(batch=2, length=7):
    tokens = torch.randint(3, 100, (batch, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[-1, -2:] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def image(size):
    return {"pixel_values": randn(1, 3, size, size)}


DECODER = {"decoder_input_ids": torch.tensor([[0, 5, 9], [0, 7, 3]])}
SPEECH = {"input_features": randn(1, 80, 3000), "decoder_input_ids": torch.tensor([[50258, 9]])}
HUB = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", text()),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", text() | DECODER),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", SPEECH),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", image(224)),
    "microsoft/resnet-50": ("AutoModelForImageClassification", image(64)),
    "facebook/detr-resnet-50": (None, image(96)),
    "HuggingFaceTB/SmolLM2-135M": ("AutoModelForCausalLM", text()),
}


def detr(name):
    """Its backbone is timm's ResNet, which needs torchvision. The same one is built in."""
    backbone = transformers.ResNetConfig(out_features=[f"stage{i}" for i in range(1, 5)])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    stored = safetensors.torch.load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    parts = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    renamings = {
        r"model\.(conv|bn)1": lambda m: f"model.embedder.embedder.{parts[m[1]]}",
        r"model\.layer(\d)": lambda m: f"model.encoder.stages.{int(m[1]) - 1}.layers",
        r"\.(conv|bn)(\d)": lambda m: f".layer.{int(m[2]) - 1}.{parts[m[1]]}",
        r"downsample\.(\d)": lambda m: f"shortcut.{parts[m[1]]}",
    }
    for pattern, new in renamings.items():
        stored = {re.sub(pattern, new, key): x for key, x in stored.items()}
    module, report = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=stored, output_loading_info=True
    )
    assert not report["missing_keys"]
    return module


def plain(output):
    """A `ModelOutput` as a dict, with the tensors of each layer for its cache."""
    return {
        name: [[x for x in layer if x is not None] for layer in value]
        if isinstance(value, transformers.Cache)
        else value
        for name, value in output.items()
    }


@pytest.mark.parametrize("name", HUB)
def test_a_hub_model_gives_what_it_does_in_torch(name):
    kind, example = HUB[name]
    load = getattr(transformers, kind).from_pretrained if kind else None
    module = (load(name, dtype=torch.float32) if load else detr(name)).eval()
    imported = from_torch_module(module, (), example)
    with torch.no_grad():
        expected = plain(module(**example))
    for device in "numpy", "torch:cpu":
        with ab.context(device):
            model = ab.to_device(imported, device)
            found = model(**ours(example))
            assert list(found) == list(expected)
            assert_same(found, expected, 1e-3)
            if "MiniLM" in name or "t5" in name:
                first = next(iter(found))
                loss = lambda result: (result[first][..., :5] ** 2).sum()  # noqa: B023, E731
                assert_same_gradients(model, module, loss, (), example, 1e-3)


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 100}
SMALL |= {"intermediate_size": 24, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def small(kind, auto="AutoModel", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | changes)
    return getattr(transformers, auto).from_config(config).eval()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("kind", ["bloom", "deberta-v2", "gpt2", "mixtral"])
def test_a_model_takes_other_sizes_eagerly_and_in_a_graph(kind):
    module = small(kind, num_key_value_heads=1)
    shapes = {name: {0: DYNAMIC, 1: DYNAMIC} for name in text()}
    model = from_torch_module(module, (), text(), dynamic_shapes=shapes)
    spec = ab.TensorSpec((None, None), ab.int64)
    graph = ab.trace(lambda x, mask: model(x, attention_mask=mask), spec, spec)
    for other in text(1, 5), text(3, 11):
        expected = plain(module(**other))
        assert_same(model(**ours(other)), expected)
        assert_same(graph(*map(ours, other.values()))["last_hidden_state"], module(**other)[0])
    loss = lambda result: (result["last_hidden_state"] ** 3).sum()  # noqa: E731
    assert_same_gradients(model, module, loss, (), text())


def test_a_cache_goes_in_as_it_comes_out():
    module, tokens = small("llama", "AutoModelForCausalLM"), text(1, 6)["input_ids"]
    with torch.no_grad():
        name, cache = list(module(tokens[:, :3]).items())[-1]  # Releases differ in its name.
    start = from_torch_module(module, (tokens[:, :3],))
    shapes = {"input_ids": None, name: (({2: DYNAMIC},) * 2,)}
    example = {"input_ids": tokens[:, 3:4], name: cache}
    step = from_torch_module(module, (), example, dynamic_shapes=shapes)
    assert cache.get_seq_length() == 3
    found = start(ours(tokens[:, :3]))
    for i in range(3, 6):
        found = step(ours(tokens[:, i : i + 1]), **{name: found[name]})
    assert_same(found["logits"], module(tokens).logits[:, -1:])


def test_the_example_fine_tunes_a_model_and_serves_it_without_torch(python, tmp_path, capsys):
    runpy.run_path(EXAMPLE)["main"](["train", str(tmp_path / "router"), "--steps", "8"])
    before, after = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert after < 0.9 * before
    texts = ["I was charged twice", "The package is late", "I cannot log in"]
    program = f"""if True:
        import runpy, sys
        sys.modules["torch"] = sys.modules["transformers"] = None
        runpy.run_path({EXAMPLE!r})["main"](["serve", "router", *{texts}])"""
    labels = [line.split()[0] for line in python("-c", program).splitlines()]
    assert labels == ["billing", "delivery", "account"]
