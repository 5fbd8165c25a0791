"""Classify images with a ResNet-18 of timm's, from the Hugging Face hub or a folder.

The default image is scikit-learn's sample china.jpg, by danielbuechele (CC BY 2.0).
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from rich.console import Console
from rich.progress import track

import abstract_api as ab
from abstract_api import Tensor, nn
from abstract_api.errors import FormatError
from pretrained import locate, read_config

# timm's configs do not name ImageNet's classes, and this model's does.
IMAGENET_LABELS = "microsoft/resnet-50"


# The model. Its fields are named as in the checkpoints, and nothing in it names a backend.


def conv(inputs: int, outputs: int, kernel: int, stride: int, key: Tensor) -> nn.Conv2d:
    layer: nn.Conv2d = nn.Conv2d(
        inputs, outputs, kernel, stride=stride, padding=kernel // 2, bias=False, key=key
    )
    return layer


class Norm(nn.BatchNorm):
    """A BatchNorm that keeps its statistics beside its weights, as torch's checkpoints do."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.running_mean, self.running_var = self.initial_state()

    def infer(self, x: Tensor) -> Tensor:
        return self(x, nn.BatchNormState(self.running_mean, self.running_var), training=False)[0]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, key: Tensor) -> None:
        stride, keys = outputs // inputs, ab.random.split(key, 3)
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride, keys[0]), Norm(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3, 1, keys[1]), Norm(outputs)
        self.downsample = (
            (conv(inputs, outputs, 1, stride, keys[2]), Norm(outputs)) if stride > 1 else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        y = self.bn2.infer(self.conv2(nn.relu(self.bn1.infer(self.conv1(x)))))
        if self.downsample:
            x = self.downsample[1].infer(self.downsample[0](x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    def __init__(self, classes: int, key: Tensor) -> None:
        keys = iter(ab.random.split(key, 10))

        def stage(inputs: int, outputs: int) -> list[Block]:
            return [Block(inputs, outputs, next(keys)), Block(outputs, outputs, next(keys))]

        self.conv1, self.bn1 = conv(3, 64, 7, 2, next(keys)), Norm(64)
        self.layer1, self.layer2 = stage(64, 64), stage(64, 128)
        self.layer3, self.layer4 = stage(128, 256), stage(256, 512)
        self.fc = nn.Linear(512, classes, key=next(keys))

    def __call__(self, images: Tensor) -> Tensor:
        x = nn.max_pool(nn.relu(self.bn1.infer(self.conv1(images))), 3, stride=2, padding=1)
        for block in *self.layer1, *self.layer2, *self.layer3, *self.layer4:
            x = block(x)
        return self.fc(ab.mean(x, axis=(2, 3)))


# Loading a checkpoint, and images.


def load(name: str) -> Callable[[Image.Image], Tensor]:
    """The function that gives this model's logits for an image."""
    config = read_config(name)
    if (kind := config.get("architecture")) != "resnet18":
        raise FormatError(f"the architecture of {name!r} is {kind!r}, not 'resnet18'")
    # Shapes alone: no time or memory goes into weights that are about to be replaced.
    shapes = ab.infer_shapes(partial(ResNet, config["num_classes"]), ab.random.key(0))
    # Not strict, as the checkpoint also counts the batches that each norm has seen.
    model = ab.load(locate(name, "model*.safetensors*"), shapes, strict=False, cast=True)
    forward = ab.jit(ResNet.__call__)
    return lambda image: forward(model, prepared(image, config["pretrained_cfg"])[None])[0]


def prepared(image: Image.Image, steps: dict[str, Any]) -> Any:
    """The (3, size, size) array that timm would feed the model: resized, cropped and scaled."""
    image = ImageOps.exif_transpose(image).convert("RGB")
    size, shorter = steps["input_size"][-1], min(image.size)
    width, height = (int(size / steps["crop_pct"]) * side // shorter for side in image.size)
    image = image.resize((width, height), Image.Resampling[steps["interpolation"].upper()])
    left, top = round((width - size) / 2), round((height - size) / 2)
    pixels = np.asarray(image.crop((left, top, left + size, top + size))) / 255
    return ((pixels - steps["mean"]) / steps["std"]).astype(np.float32).transpose(2, 0, 1)


def load_labels(name: str) -> dict[int, str]:
    """The names of those classes whose names can be found."""
    config = read_config(name)
    if "label_names" in config or config["num_classes"] != 1000:
        return dict(enumerate(config.get("label_names", [])))
    try:
        return {int(i): label for i, label in read_config(IMAGENET_LABELS)["id2label"].items()}
    except ab.errors.Error:
        print(f"Classes go by number, as {IMAGENET_LABELS} is out of reach.", file=sys.stderr)
        return {}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", metavar="IMAGE")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a hub name or a folder")
    parser.add_argument("--backend", default="numpy")
    arguments = parser.parse_args(argv)
    paths = arguments.images or [str(files("sklearn.datasets.images") / "china.jpg")]
    results = []
    try:
        with ab.context(arguments.backend):
            classify = load(arguments.model)
        labels = load_labels(arguments.model)
        for path in track(paths, "Classifying", console=Console(stderr=True), transient=True):
            with Image.open(path) as image:
                results.append(nn.softmax(classify(image)).tolist())
    except (ab.errors.Error, OSError) as error:
        sys.exit(f"error: {error}")
    for path, chances in zip(paths, results, strict=True):
        print(path)
        for i in sorted(range(len(chances)), key=chances.__getitem__, reverse=True)[:5]:
            print(f"{chances[i]:8.1%}  {labels.get(i, f'class {i}')}")


if __name__ == "__main__":
    main()
