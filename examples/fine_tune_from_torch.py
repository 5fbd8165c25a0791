"""Take a hub model from torch, fine-tune it on another backend, and serve it without torch.

python examples/fine_tune_from_torch.py train router
python examples/fine_tune_from_torch.py serve router "I was charged twice"
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import abstract_api as ab
from abstract_api import Tensor, nn

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MESSAGES = {
    "billing": [
        "Why is my invoice higher this month?",
        "Please refund the last payment.",
        "My card was declined at checkout.",
        "Can I get a receipt for the subscription fee?",
    ],
    "delivery": [
        "My parcel has not arrived yet.",
        "Where can I track the shipment?",
        "The courier left the box at the wrong address.",
        "How long does shipping to Norway take?",
    ],
    "account": [
        "I forgot my password.",
        "How do I change the email on my profile?",
        "The sign-in code never works.",
        "Please delete my user name and data.",
    ],
}


def encoded(tokenizer: Tokenizer, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
    """The tokens, padded to the longest text, and the mask of those that are not padding."""
    rows = tokenizer.encode_batch(list(texts))
    return ab.asarray([row.ids for row in rows]), ab.asarray([row.attention_mask for row in rows])


def logits(model: Any, tokens: Tensor, mask: Tensor) -> Any:
    return model(input_ids=tokens, attention_mask=mask)["logits"]


def imported(name: str) -> tuple[ab.interop.ImportedModule, Tokenizer]:
    """An encoder with a new classifier on top. This is the only function that needs torch."""
    import torch
    import transformers

    torch.manual_seed(0)
    classifier = transformers.AutoModelForSequenceClassification
    original = classifier.from_pretrained(name, num_labels=len(MESSAGES)).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
    tokenizer.enable_padding()
    tokenizer.enable_truncation(128)
    tokens, mask = encoded(tokenizer, MESSAGES["billing"])
    example = {"input_ids": tokens, "attention_mask": mask}
    any_size = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    shapes = dict.fromkeys(example, any_size)
    return ab.interop.from_torch_module(original, (), example, dynamic_shapes=shapes), tokenizer


def train(name: str, folder: Path, steps: int, rate: float) -> None:
    model, tokenizer = imported(name)
    model = nn.freeze(model, "*embeddings*")
    tokens, mask = encoded(tokenizer, [text for texts in MESSAGES.values() for text in texts])
    labels = ab.asarray([i for i, texts in enumerate(MESSAGES.values()) for _ in texts])
    optimizer = ab.optim.adamw(rate)

    def loss(model: Any) -> Tensor:
        return nn.cross_entropy(logits(model, tokens, mask), labels)

    @ab.jit
    def step(model: Any, state: Any) -> tuple[Tensor, Any, Any]:
        value, gradients = ab.value_and_grad(loss)(model)
        return value, *optimizer.update(gradients, state, model)

    state, losses = optimizer.init(model), []
    for _ in range(steps):
        value, model, state = step(model, state)
        losses.append(value.item())
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")

    folder.mkdir(parents=True, exist_ok=True)
    spec = ab.TensorSpec((ab.Dim("batch"), ab.Dim("length")), ab.int64)
    graph = ab.trace(lambda tokens, mask: nn.softmax(logits(model, tokens, mask)), spec, spec)
    graph.save(folder / "classifier.abf")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "labels.json").write_text(json.dumps(list(MESSAGES)), encoding="utf-8")


def serve(folder: Path, texts: Sequence[str]) -> None:
    classify = ab.load_function(folder / "classifier.abf")
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    labels = json.loads((folder / "labels.json").read_text(encoding="utf-8"))
    for text, shares in zip(texts, np.asarray(classify(*encoded(tokenizer, texts))), strict=True):
        print(f"{labels[shares.argmax()]} ({shares.max():.0%}): {text}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", default="numpy")
    commands = parser.add_subparsers(dest="command", required=True)
    training = commands.add_parser("train", help="import, fine-tune and save a classifier")
    training.add_argument("folder", type=Path)
    training.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder")
    training.add_argument("--steps", type=int, default=20)
    training.add_argument("--rate", type=float, default=2e-4)
    serving = commands.add_parser("serve", help="classify texts, with no need of torch")
    serving.add_argument("folder", type=Path)
    serving.add_argument("texts", nargs="+")
    given = parser.parse_args(argv)
    if given.command == "train" and given.steps < 1:
        parser.error(f"--steps must be 1 or more, not {given.steps}")
    try:
        with ab.context(given.backend):
            if given.command == "train":
                train(given.model, given.folder, given.steps, given.rate)
            else:
                serve(given.folder, given.texts)
    except (ab.errors.Error, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
