"""Trains the digit classifier of digits.py, exports it to ONNX, and runs it in onnxruntime."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import abstract_api as ab
from digits import BATCH, WIDTHS, Params, initial_params, load_data, predict, step


def train(images: ab.Tensor, labels: ab.Tensor, epochs: int) -> Params:
    params: Params = ab.to_device(initial_params(), images.device)
    update = ab.jit(step)
    for _ in range(epochs):
        for i in range(0, len(labels), BATCH):
            params, _ = update(params, images[i : i + BATCH], labels[i : i + BATCH])
    return params


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default=Path("digits.onnx"))
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()

    (images, labels), (held_out, answers) = load_data()
    params = train(ab.asarray(images), ab.asarray(labels), arguments.epochs)

    def classify(images: ab.Tensor) -> dict[str, ab.Tensor]:
        logits = predict(params, images)
        probabilities = ab.nn.softmax(logits, axis=1)
        return {"digit": ab.argmax(logits, axis=1), "probabilities": probabilities}

    # The weights become constants of the model, and "batch" stays open.
    function = ab.trace(classify, ab.TensorSpec(("batch", WIDTHS[0]), ab.float32))
    model = function.to_onnx(output_names=["digit", "probabilities"])
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, arguments.path)
    print(f"Wrote {arguments.path}, {arguments.path.stat().st_size:,} bytes.")

    session = onnxruntime.InferenceSession(arguments.path, providers=["CPUExecutionProvider"])
    agree = True
    for batch in (1, 32, len(held_out)):
        digit, probabilities = session.run(None, {"images": held_out[:batch]})
        ours = ab.tree.map(np.asarray, classify(ab.asarray(held_out[:batch])))
        gap = np.abs(probabilities - ours["probabilities"]).max()
        agree &= gap <= 1e-5 and np.array_equal(digit, ours["digit"])
        print(f"A batch of {batch:>3}: probabilities differ by at most {gap:.1e}.")
    print(f"Held-out accuracy in onnxruntime: {np.mean(digit == answers):.1%}")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
