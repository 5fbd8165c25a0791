"""examples/resnet.py, held against the same network written with torch.nn."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import nn

import abstract_api as ab

EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet.py"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.fixture
def resnet(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    return importlib.import_module("resnet")


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend(
                [nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after)]
            )

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def torch_resnet18(classes):
    net = nn.Sequential()
    net.conv1, net.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    net.relu, net.pool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for i, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        net.add_module(f"layer{i}", nn.Sequential(Residual(before, after), Residual(after, after)))
    net.mean, net.flatten, net.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)
    return net


def torch_logits(net, image, size, box):
    """The logits for `image`, once it is resized to `size` and cut to `box`."""
    pixels = torch.tensor(np.array(image.resize(size, Image.Resampling.BICUBIC).crop(box))) / 255
    x = (pixels - torch.tensor(MEAN)) / torch.tensor(STD)
    with torch.no_grad():
        return net.eval()(x.permute(2, 0, 1)[None])[0].numpy()


def check(resnet, source, image, expected):
    for backend in "numpy", "torch:cpu":
        with ab.context(backend) as device:
            logits = resnet.load(str(source))(image)
        assert logits.device is device
        difference = np.abs(np.asarray(logits) - expected).max()
        print(f"{source} on {backend}: logits differ by {difference:.1e}")
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """A folder with random weights for five classes and small images, and the torch network."""
    folder = tmp_path_factory.mktemp("resnet")
    torch.manual_seed(0)
    net = torch_resnet18(5)
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 1), nn.init.uniform_(layer.running_var, 0.5, 2)
            nn.init.normal_(layer.bias, std=0.2), nn.init.normal_(layer.running_mean, std=0.2)
    safetensors.torch.save_file(net.state_dict(), folder / "model.safetensors")
    steps = {"input_size": [3, 48, 48], "crop_pct": 0.75, "interpolation": "bicubic"}
    config = {
        "architecture": "resnet18",
        "num_classes": 5,
        "label_names": ["ant", "bee", "cat", "[dog]", "eel"],
        "pretrained_cfg": {**steps, "mean": MEAN, "std": STD},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder, net


def noise():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(120, 80, 3), dtype="uint8"))


def test_the_logits_are_those_of_torch(resnet, untrained):
    folder, net = untrained
    check(resnet, folder, noise(), torch_logits(net, noise(), (64, 96), (8, 24, 56, 72)))


def test_the_command_takes_grey_and_rotated_files(resnet, untrained, tmp_path, capsys):
    folder, net = untrained
    grey, exif = noise().convert("L"), Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "grey.png", exif=exif)
    resnet.main(["--model", str(folder), str(tmp_path / "grey.png")])

    logits = torch_logits(net, grey.convert("RGB"), (64, 96), (8, 24, 56, 72))
    chances = torch.tensor(logits).softmax(0).tolist()
    ranked = sorted(zip(chances, ["ant", "bee", "cat", "[dog]", "eel"], strict=True), reverse=True)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines[1:]] == [[f"{p:.1%}", name] for p, name in ranked]


def test_bad_input_gets_a_short_message(resnet, untrained, tmp_path):
    folder = str(untrained[0])
    (tmp_path / "config.json").write_text('{"architecture": "resnet50"}')
    for arguments, message in [
        (["--model", folder, str(tmp_path / "absent.jpg")], "No such file.*absent.jpg"),
        (["--model", folder, str(tmp_path / "config.json")], "cannot identify image.*config.json"),
        (["--model", str(tmp_path)], "'resnet50'.*resnet18"),
    ]:
        with pytest.raises(SystemExit, match=message):
            resnet.main(arguments)


@pytest.mark.network
def test_resnet18_from_the_hub(resnet, python):
    from huggingface_hub import hf_hub_download

    name, net = "timm/resnet18.a1_in1k", torch_resnet18(1000)
    net.load_state_dict(safetensors.torch.load_file(hf_hub_download(name, "model.safetensors")))
    image = Image.fromarray(load_sample_image("china.jpg"))
    # 640 by 427 pixels, and timm keeps the middle 95% of the shorter side.
    check(resnet, name, image, torch_logits(net, image, (352, 235), (64, 6, 288, 230)))
    for options in [], ["--backend", "torch"]:
        assert "palace" in python(str(EXAMPLE), *options)
