"""Hub models that are imported from torch and from ONNX, and jitted on numpy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import abstract_api as ab
from harness.rows import Contestant, Pair, Row, repeating
from workloads.frameworks import onnx_export
from workloads.pretrained import encoder

RESNET = "microsoft/resnet-50"


class Model(NamedTuple):
    in_torch: Callable[[], Any]
    in_onnx: Callable[[], bytes]
    inputs: Mapping[str, Any]


def torch_minilm() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(encoder.MODEL)


def torch_resnet() -> Any:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(RESNET)


def onnx_resnet() -> bytes:
    return onnx_export.exported_by_torch(torch_resnet())


def torch_inputs(model: Model) -> dict[str, Any]:
    return {name: torch.tensor(x) for name, x in model.inputs.items()}


def ours(model: Model, origin: str) -> Contestant:
    with ab.context("numpy"):
        if origin == "ONNX":
            module = onnx_export.imported(model.in_onnx())
        else:
            module = ab.interop.from_torch_module(model.in_torch(), (), torch_inputs(model))
        inputs = {name: ab.asarray(x) for name, x in model.inputs.items()}
    call = partial(ab.jit(lambda module, inputs: module(**inputs)), module, inputs)
    return repeating(call, lambda last: {"result": ab.tree.leaves(last)[0]})


def with_torch(model: Model) -> Contestant:
    module, inputs = model.in_torch(), torch_inputs(model)
    return repeating(torch.inference_mode()(lambda: module(**inputs)[0]))


def row(name: str, title: str, model: Model) -> Row:
    entries = {
        f"numpy, from {origin}": partial(ours, model, origin) for origin in ("torch", "ONNX")
    }
    peers = {
        "onnxruntime": partial(onnx_export.serving, model.in_onnx, list(model.inputs.values())),
        "torch eager": partial(with_torch, model),
    }
    limits = {"onnxruntime": 1.25, "torch eager": 1}
    pairs = [Pair(one, peer, limit) for one in entries for peer, limit in limits.items()]
    return Row(f"imported-{name}", f"{title}, imported, jit", entries, peers, pairs, 1e-4)


def rows() -> Iterator[Row]:
    for batch, length in (1, 16), (8, 128):
        model = Model(torch_minilm, onnx_export.usual_minilm, encoder.data((batch, length)))
        yield row(f"minilm-{batch}x{length}", f"all-MiniLM-L6-v2, {batch} x {length} tokens", model)
    for batch in 1, 8:
        images = np.random.default_rng(0).standard_normal((batch, *onnx_export.IMAGE), np.float32)
        model = Model(torch_resnet, onnx_resnet, {"pixel_values": images})
        yield row(f"resnet-{batch}", f"ResNet-50, batch {batch}", model)
