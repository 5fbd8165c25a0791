"""An exported torch model as plain data, which runs and pickles without torch."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.op import tensor_of
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api.errors import ArgumentError, FormatError
from abstract_api.interop._aten.interpreter import Constant, Interpreter
from abstract_api.interop._aten.ops.operands import cast
from abstract_api.interop._aten.ops.scalars import operand
from abstract_api.interop._aten.signature import bound, checked_input, filled, solved_sizes
from abstract_api.interop._imported import Ops, Program

VERSION = 1


class TorchProgram(Program):
    """`document` is JSON, with these parts:

    name       The class of the original.
    graph      See `interpreter`. Its outputs are new values for `updates`, and then the results.
    inputs     What feeds the graph: {"parameter": name}, {"leaf": number}, or an argument.
    updates    What a call assigns to: {"parameter": name} or {"leaf": number}.
    dtypes     The dtype of each parameter that the graph reads or updates.
    signature  See `signature`.
    results    A tree, whose leaves have `result_dtypes`.
    """

    def __init__(self, version: int, document: bytes, constants: Sequence[Constant], ops: Ops):
        if version > VERSION:
            raise FormatError("this imported torch model was pickled by a newer abstract_api")
        self._stored = version, document, tuple(constants), ops
        text = zlib.decompress(document)
        self._model = json.loads(text)
        self._constants = tuple(constants)
        digest = hashlib.sha256(text + repr([constant[:2] for constant in constants]).encode())
        for *_, data in constants:
            digest.update(data)
        self.digest, self.ops = digest.digest(), ops
        count = len(self._model["graph"]["nodes"])
        self.description = f"torch module {self._model['name']}, {count:,} nodes"

    def __reduce__(self) -> tuple[Any, ...]:
        from abstract_api.interop._aten.entry import torch_program

        return torch_program, self._stored

    def run(
        self, parameters: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        model, signature = self._model, self._model["signature"]
        key_name = (
            "random_key" if "key" in (*signature["example"], *signature["defaults"]) else "key"
        )
        key = kwargs.pop(key_name, None)
        weights = {name: tensor_of(parameters[name]) for name in model["dtypes"]}
        converted = self._conversions(weights)

        names, leaves = [], []
        given = bound(signature, args, kwargs)
        for (name, value), spec in zip(given, signature["leaves"], strict=True):
            dtype = getattr(dt, spec["dtype"] or "int64")
            names.append(name)
            leaves.append(checked_input(name, value, spec, [converted.get(dtype, dtype), dtype]))
        targets = [self._target(update, parameters, given) for update in model["updates"]]

        interpreter = Interpreter(
            self.ops,
            self._constants,
            solved_sizes(signature, names, leaves),
            xp.result_type(*converted.values()) if converted else None,
            key,
            key_name,
        )

        def fed(source: Any) -> Any:
            match source:
                case {"parameter": name}:
                    return cast(weights[name], interpreter.dtype(model["dtypes"][name]))
                case {"leaf": number}:
                    dtype = signature["leaves"][number]["dtype"]
                    return (
                        cast(leaves[number], interpreter.dtype(dtype)) if dtype else leaves[number]
                    )
            return interpreter.argument(source, ())

        outputs = interpreter.run(model["graph"], *map(fed, model["inputs"]))
        # An output may be a parameter or a view of one, which an assignment to it would change.
        outputs = [x.copy() if isinstance(x, Tensor) else operand(x) for x in outputs]
        for target, update, value in zip(targets, model["updates"], outputs, strict=False):
            target[...] = cast(value if "leaf" in update else xp.stop_gradient(value), target.dtype)
        results = [
            cast(x, converted.get(getattr(dt, dtype))) if dtype else x
            for x, dtype in zip(outputs[len(targets) :], model["result_dtypes"], strict=True)
        ]
        return filled(model["results"], results)

    def _conversions(self, weights: Mapping[str, Tensor]) -> dict[DType, DType]:
        """For each floating dtype that `astype` has moved the parameters from, the widest now."""
        now: dict[DType, list[DType]] = {}
        for name, recorded in self._model["dtypes"].items():
            if (dtype := getattr(dt, recorded)) in dt.REAL_FLOATING:
                now.setdefault(dtype, []).append(weights[name].dtype)
        widest = {dtype: xp.result_type(*set(found)) for dtype, found in now.items()}
        return {old: new for old, new in widest.items() if new is not old}

    @staticmethod
    def _target(update: Any, parameters: Mapping[str, Any], given: Sequence[Any]) -> Tensor:
        """The tensor that the call assigns to."""
        name = update.get("parameter")
        name, target = given[update["leaf"]] if name is None else (name, parameters[name])
        if not isinstance(target, Tensor):
            raise ArgumentError(
                f"the model writes to {name}, which must therefore be a tensor, not a "
                f"{type(target).__name__}. Make one with ab.asarray."
            )
        if sum(value is target for _, value in given) > ("leaf" in update):
            raise ArgumentError(
                f"the model writes to {name}, so no other argument may be the same tensor. Pass a "
                "copy."
            )
        return target
