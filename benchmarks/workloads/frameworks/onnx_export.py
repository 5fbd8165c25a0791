"""Our ONNX exports against the usual ones, both in onnxruntime, and the memory of an export."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import abstract_api as ab
from harness.examples import example
from harness.processes import fresh, memory, probing
from harness.rows import Contestant, Pair, Results, Row, repeating
from workloads.pretrained import encoder

RESNET = "timm/resnet18.a1_in1k"
IMAGE = 3, 224, 224
LAYERS, WIDTH = 8, 2048

Shape = Sequence[int | str]


def download(model: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, name)


def exported(f: Callable[..., Any], *specs: ab.TensorSpec) -> bytes:
    return ab.trace(f, *specs).to_onnx().SerializeToString()  # type: ignore[no-any-return]


def imported(model: bytes) -> Any:
    import onnx

    return ab.interop.from_onnx(onnx.load_from_string(model))


def serving(model: Callable[[], bytes], arrays: Sequence[Any]) -> Contestant:
    import onnxruntime

    session = onnxruntime.InferenceSession(model())
    feeds = {x.name: array for x, array in zip(session.get_inputs(), arrays, strict=True)}
    return repeating(lambda: session.run(None, feeds)[0])


# all-MiniLM-L6-v2


def usual_minilm() -> bytes:
    return Path(download(encoder.EXPORT, "onnx/model.onnx")).read_bytes()


def minilm(origin: str, shape: Shape) -> bytes:
    specs = [ab.TensorSpec(shape, ab.int64)] * 3
    if origin == "from_onnx":
        return exported(imported(usual_minilm()), *specs)
    if origin == "ours":
        weights = ab.load(download(encoder.MODEL, "model.safetensors"))
        return exported(lambda *inputs: encoder.encode(weights, *inputs), *specs)

    import torch
    from transformers import AutoModel

    samples = {name: torch.tensor(x) for name, x in encoder.data((2, 9)).items()}
    sizes = {name: dict.fromkeys(range(2), torch.export.Dim.DYNAMIC) for name in samples}
    original = AutoModel.from_pretrained(encoder.MODEL)
    module = ab.interop.from_torch_module(original, (), samples, dynamic_shapes=sizes)
    return exported(
        lambda *inputs: module(**dict(zip(samples, inputs, strict=True)))["last_hidden_state"],
        *specs,
    )


# ResNet-18


def torch_resnet() -> Any:
    """The model of examples/resnet.py in torch, with the same checkpoint."""
    import torch
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = ResNetForImageClassification(config)
    renames = [
        ("resnet.embedder.embedder.convolution", "conv1"),
        ("resnet.embedder.embedder.normalization", "bn1"),
        *((f"resnet.encoder.stages.{i}.layers", f"layer{i + 1}") for i in range(4)),
        *((f"layer.{i}.convolution", f"conv{i + 1}") for i in range(2)),
        *((f"layer.{i}.normalization", f"bn{i + 1}") for i in range(2)),
        ("shortcut.convolution", "downsample.0"),
        ("shortcut.normalization", "downsample.1"),
        ("classifier.1", "fc"),
    ]
    weights = load_file(download(RESNET, "model.safetensors"))
    for name, tensor in model.state_dict().items():
        for theirs, ours in renames:
            name = name.replace(theirs, ours)
        tensor.copy_(weights[name])
    parts = model.resnet
    stages = parts.embedder, *parts.encoder.stages, parts.pooler, model.classifier
    return torch.nn.Sequential(*stages).eval()


def usual_resnet() -> bytes:
    return exported_by_torch(torch_resnet())


def exported_by_torch(classifier: Any) -> bytes:
    import torch

    file: Any = io.BytesIO()
    # torch's newer exporter needs another package, and this one warns that it is the older.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            classifier,
            (torch.zeros(1, *IMAGE),),
            file,
            dynamo=False,
            input_names=["pixel_values"],
            dynamic_axes={"pixel_values": {0: "batch"}},
        )
    return bytes(file.getvalue())


def resnet(origin: str, batch: int | str) -> bytes:
    if origin == "from_onnx":
        module = imported(usual_resnet())
    elif origin == "ours":
        shapes = ab.infer_shapes(partial(example("resnet").ResNet, 1000), ab.random.key(0))
        module = ab.load(download(RESNET, "model.safetensors"), shapes, strict=False)
    else:
        import torch

        sample, sizes = torch.zeros(2, *IMAGE), ({0: torch.export.Dim.DYNAMIC},)
        module = ab.interop.from_torch_module(torch_resnet(), (sample,), dynamic_shapes=sizes)
    return exported(module, ab.TensorSpec((batch, *IMAGE)))


def speed_row(
    name: str,
    title: str,
    export: Callable[[str, Any], bytes],
    sizes: tuple[Any, Any],
    usual: Callable[[], bytes],
    arrays: Sequence[Any],
) -> Row:
    """`sizes` are the fixed ones and the symbolic ones."""
    ours = {
        f"{origin}, {kind}": partial(serving, partial(export, origin, size), arrays)
        for origin in ("ours", "from_torch_module", "from_onnx")
        for kind, size in zip(("fixed", "symbolic"), sizes, strict=True)
    }
    peers = {"usual export": partial(serving, usual, arrays)}
    pairs = [Pair(one, "usual export", 1.1) for one in ours]
    return Row(f"onnx-export-{name}", f"{title}, exported", ours, peers, pairs, 1e-4, rounds=15)


# Memory


def export_peak(layers: int = LAYERS, width: int = WIDTH) -> tuple[float, Results]:
    """How far exporting linear layers, whose weights are stored transposed, raises the peak RSS."""
    ab.trace(ab.exp, ab.TensorSpec(())).to_onnx()  # This loads the code.
    weights = [ab.full((width, width), i + 1.0) for i in range(layers)]
    function = ab.trace(lambda x: [x @ w.T for w in weights], ab.TensorSpec(("batch", width)))
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = memory("VmRSS")
    tensors = function.to_onnx().graph.initializer
    return memory("VmHWM") - before, {"elements": sum(np.prod(x.dims) for x in tensors)}


def weights_alone() -> tuple[float, Results]:
    return 4 * LAYERS * WIDTH**2, {"elements": LAYERS * WIDTH**2}


def rows() -> Iterator[Row]:
    for shape in (1, 16), (8, 128):
        name, title = "minilm-{}x{}".format(*shape), "all-MiniLM-L6-v2, {} x {}".format(*shape)
        sizes, tokens = (shape, ("batch", "length")), list(encoder.data(shape).values())
        yield speed_row(name, f"{title} tokens", minilm, sizes, usual_minilm, tokens)
    images = np.random.default_rng(0).standard_normal((1, *IMAGE), np.float32)
    yield speed_row("resnet", "ResNet-18, one image", resnet, (1, "batch"), usual_resnet, [images])
    yield Row(
        "onnx-export-memory",
        "Peak memory of an ONNX export",
        {"to_onnx": partial(fresh, export_peak)},
        {"the weights": partial(probing, weights_alone)},
        [Pair("to_onnx", "the weights", 2)],
        rounds=1,
        turn_seconds=None,
        unit="bytes",
    )
