"""Finding a pretrained model, in a folder or on the Hugging Face hub, and reading it."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download

import abstract_api as ab
from abstract_api.errors import ArgumentError, FormatError

Model = TypeVar("Model")


def locate(model: str, *patterns: str) -> Path:
    """The folder `model`, or else one with these files of the hub's model of that name."""
    if Path(model).is_dir():
        return Path(model)
    return _fetched(snapshot_download, model, allow_patterns=list(patterns), ignore_patterns="*/*")


def read_config(model: str) -> dict[str, Any]:
    """The model's config.json, fetched alone so that a wrong model costs no long download."""
    path = Path(model) / "config.json"
    if not Path(model).is_dir():
        path = _fetched(hf_hub_download, model, filename=path.name)
    elif not path.exists():
        raise FormatError(f"{model!r} has no config.json. Give the folder that holds the model.")
    if (settings := read_json(path)).get("quantization_config"):
        raise FormatError(f"{model!r} is quantised already. Give the model that it was made from.")
    return settings


def read_json(path: Path) -> dict[str, Any]:
    """The settings in a JSON file. A missing file has none."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (TypeError, ValueError) as error:
        raise FormatError(f"{path} is not JSON settings: {error}") from None


def stores_apart(folder: Path, prefix: str, tied: Sequence[str]) -> bool:
    """Whether the checkpoint has different values under names that its config says are tied."""
    with ab.CheckpointReader(folder) as reader:
        names = [name for name in reader.specs if name.removeprefix(prefix) in tied]
        return len(names) > 1 and not np.array_equal(reader.read(names[0]), reader.read(names[1]))


def load_weights(folder: Path, shapes: Model, prefix: str, tied: Sequence[str] = ()) -> Model:
    """A model like `shapes`. Stored names may have a `prefix`, and one of `tied` serves for all."""
    if stores_apart(folder, prefix, tied):
        raise FormatError(f"{' and '.join(tied)} should be tied, but differ in {folder}")
    with ab.CheckpointReader(folder) as reader:
        stored = {name.removeprefix(prefix): name for name in reader.specs}
    for name in [name for name in tied if name in stored][:1]:
        stored |= dict.fromkeys(set(tied) - set(stored), stored[name])
    specs, structure = ab.tree.flatten(shapes)
    names = [stored.get(name, name) for name in ab.tree.names(shapes)]
    # Not strict, as older checkpoints also hold attention masks and rotary frequencies.
    weights = ab.load(folder, dict(zip(names, specs, strict=True)), strict=False, cast=True)
    model: Model = ab.tree.unflatten(structure, [weights[name] for name in names])
    return model


def _fetched(download: Callable[..., Any], model: str, **options: Any) -> Path:
    try:
        return Path(download(model, **options))
    except Exception as error:  # The hub's errors and those of its HTTP client share no base.
        raise ArgumentError(
            f"{model!r} is neither a folder nor a model that the hub can give: {error}"
        ) from None
