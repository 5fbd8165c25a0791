"""The records of the collectives.

Their derivatives are those of the sum of all ranks' losses, so the vjp of each is its transpose as
one linear map from all ranks' inputs to all ranks' outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.inference import check_dtype
from abstract_api._array.define.op import wrap
from abstract_api._array.define.rules import ForwardStep, Lanes, all_spread, next_axis
from abstract_api._array.tensor import Tensor, stored_handle
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import INT, STRING, AttrType
from abstract_api._core.dtypes import DType
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.op_record import Effect, Signature, register_op
from abstract_api._core.promotion import floating_dtype
from abstract_api._core.shapes import Shape, normalize_axis, unify
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.immediate import ImmediateContext, ImmediateTensorHandle, Kernel
from abstract_api._dispatch.scope import Scope
from abstract_api._parallel.collective import Collective
from abstract_api._parallel.context import ParallelContext
from abstract_api._parallel.rendezvous import this_thread
from abstract_api._transforms.autodiff.grad import jvp, vjp
from abstract_api.distributed import _in_process
from abstract_api.distributed._overlap import Overlap
from abstract_api.distributed._processes import ProcessGroup
from abstract_api.distributed._world import processes, rank_info
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.rtti import cast, isa

# None means the parts of a parallel context if the op runs on one, and else all processes.
_GROUP = AttrType("a group of processes", processes).optional()
# The call that a collective is part of, which errors name and the processes must agree on.
_LABEL = STRING.optional()
_NONLINEAR: dict[str, Callable[..., Tensor]] = {"prod": xp.prod, "min": xp.min, "max": xp.max}


def size_of(group: ProcessGroup | None, device: AbstractContext) -> int:
    """How many ranks a collective on `device` has."""
    if group is None and isa(device, ParallelContext):
        return len(device.members)
    return rank_info(group).size


def _among_processes(signature: Signature, x: Tensor) -> Tensor:
    if signature.op is not RANK:
        return processes(signature.params["group"]).run(signature, x)
    rank, size = rank_info(signature.params["group"])
    _in_process.check_size("rank", signature.params["size"] or size, size)
    return xp.asarray(rank, dtype=dt.int64, device=x.device)


def _drive(signature: Signature, context: ImmediateContext) -> Kernel:
    def kernel(native: Any) -> Any:
        handle = context.wrap(native, signature.inputs[0])
        if this_thread.rendezvous is not None:
            if context.evaluate:  # Another part's thread may be the one to read it.
                context.evaluate([native])
            return this_thread.rendezvous(signature, (handle,)).native
        with Scope(None, context):
            result = _among_processes(signature, wrap(handle))
        return cast(stored_handle(result), ImmediateTensorHandle).native

    return kernel


def _collective(name: str, attrs: dict[str, AttrType], **record: Any) -> Collective:
    record.setdefault("dtype", lambda x, **attrs: ((x,), x))
    record.setdefault("shape", lambda x, **params: x.shape)
    record.setdefault("batch", lambda lanes: lanes.again(*lanes.inputs))
    record.setdefault("background", Overlap)
    op = Collective(
        name,
        ("x",),
        attrs={**attrs, "group": _GROUP},
        effect=Effect.ORDERED,
        driver=_drive,
        widens=False,
        **record,
    )
    register_op(op)
    return op


def _reduction_dtype(x: DType, *, op: str, **_: Any) -> tuple[Sequence[DType], DType]:
    if op not in _in_process.COMBINERS:
        raise ArgumentError(
            f"`op` is one of {', '.join(map(repr, _in_process.COMBINERS))}; not {op!r}"
        )
    x = floating_dtype(x) if op == "mean" else x
    return (check_dtype(x, dt.ORDERED if op in ("min", "max") else dt.NUMERIC),), x


def _along_axis(x: TensorSpec, *, axis: int, size: int, **rest: Any) -> dict[str, Any]:
    if size < 1:
        raise ArgumentError(f"`size` is a number of ranks, not {size}")
    return {"axis": normalize_axis(axis, len(x.shape)), "size": size, **rest}


def _along_two_axes(
    x: TensorSpec, *, split_axis: int, concat_axis: int, size: int, **rest: Any
) -> dict[str, Any]:
    split, concat = (_along_axis(x, axis=a, size=size)["axis"] for a in (split_axis, concat_axis))
    return {"split_axis": split, "concat_axis": concat, "size": size, **rest}


def _gathered_shape(x: TensorSpec, *, axis: int, size: int, **_: Any) -> Shape:
    return (*x.shape[:axis], x.shape[axis] * size, *x.shape[axis + 1 :])


def _scattered_shape(x: TensorSpec, *, axis: int, size: int, **_: Any) -> Shape:
    if unify(x.shape[axis] % size, 0) is None:
        raise ShapeError(f"axis {axis} of {x} does not divide evenly among {size} ranks")
    return (*x.shape[:axis], x.shape[axis] // size, *x.shape[axis + 1 :])


def _exchanged_shape(
    x: TensorSpec, *, split_axis: int, concat_axis: int, size: int, **_: Any
) -> Shape:
    piece = list(_scattered_shape(x, axis=split_axis, size=size))
    piece[concat_axis] *= size
    return x.shape if split_axis == concat_axis else tuple(piece)


def _inherited(step: ForwardStep, *names: str) -> dict[str, Any]:
    """The attributes of a collective in a derivative: `names`, copied from the op, and a label.

    The label tells it from the next collective of a rank that does not differentiate.
    """
    label = f"the derivative of {step.params['label'] or step.signature.op.name}"
    return {name: step.params[name] for name in (*names, "group")} | {"label": label}


def _linear(step: ForwardStep, t: Tensor) -> Sequence[Tensor]:
    op: Any = step.signature.op
    return [op(t, **_inherited(step, *step.params))]


def _reduced_locally(step: ForwardStep) -> Callable[[Tensor], Tensor]:
    """all_reduce by way of all_gather, so that zeros and ties fare as in `ab.prod` and `ab.max`."""
    reduce = _NONLINEAR[step.params["op"]]
    size = size_of(step.params["group"], step.inputs[0].device)
    return lambda x: reduce(ALL_GATHER(x[None], axis=0, size=size, **_inherited(step)), axis=0)


def _all_reduce_vjp(step: ForwardStep, g: Tensor) -> Sequence[Tensor]:
    if step.params["op"] in _NONLINEAR:
        return vjp(_reduced_locally(step), *step.inputs)[1](g)  # type: ignore[no-any-return]
    return _linear(step, g)


def _all_reduce_jvp(step: ForwardStep, t: Tensor) -> Sequence[Tensor]:
    if step.params["op"] in _NONLINEAR:
        return [jvp(_reduced_locally(step), tuple(step.inputs), (t,))[1]]
    return _linear(step, t)


def _all_gather_vjp(step: ForwardStep, g: Tensor) -> Sequence[Tensor]:
    return [REDUCE_SCATTER(g, op="sum", **_inherited(step, "axis", "size"))]


def _reduce_scatter_vjp(step: ForwardStep, g: Tensor) -> Sequence[Tensor]:
    op, size = step.params["op"], step.params["size"]
    whole = ALL_GATHER(g, **_inherited(step, "axis", "size"))
    if op in _NONLINEAR:
        return _all_reduce_vjp(step, whole / size)  # It sums what every rank gives it.
    return [whole / size if op == "mean" else whole]


def _reduce_scatter_jvp(step: ForwardStep, t: Tensor) -> Sequence[Tensor]:
    if step.params["op"] in _NONLINEAR:
        # Every rank has the whole tangent, so their mean is that.
        return [
            REDUCE_SCATTER(*_all_reduce_jvp(step, t), op="mean", **_inherited(step, "axis", "size"))
        ]
    return _linear(step, t)


def _all_to_all_vjp(step: ForwardStep, g: Tensor) -> Sequence[Tensor]:
    split, concat = step.params["split_axis"], step.params["concat_axis"]
    return [ALL_TO_ALL(g, split_axis=concat, concat_axis=split, **_inherited(step, "size"))]


def _all_to_all_of_lanes(lanes: Lanes) -> Any:
    return all_spread(lanes, **{k: lanes.params[k] + 1 for k in ("split_axis", "concat_axis")})


def _broadcast_vjp(step: ForwardStep, g: Tensor) -> Sequence[Tensor]:
    rank = RANK(xp.asarray(False, device=g.device), group=step.params["group"])
    return [xp.where(rank == step.params["root"], ALL_REDUCE(g, op="sum", **_inherited(step)), 0)]


def _rank_of_lanes(lanes: Lanes) -> Tensor:
    return xp.broadcast_to(lanes.again(*lanes.inputs), (lanes.size,))


ALL_REDUCE: Collective = _collective(
    "all_reduce",
    {"op": STRING, "label": _LABEL},
    dtype=_reduction_dtype,
    vjp=_all_reduce_vjp,
    jvp=_all_reduce_jvp,
    holomorphic=False,
    among_parts=_in_process.all_reduce,
)

ALL_GATHER: Collective = _collective(
    "all_gather",
    {"axis": INT, "size": INT, "label": _LABEL},
    normalize=_along_axis,
    shape=_gathered_shape,
    vjp=_all_gather_vjp,
    jvp=_linear,
    batch=next_axis,
    among_parts=_in_process.all_gather,
    concatenates=True,
)

REDUCE_SCATTER: Collective = _collective(
    "reduce_scatter",
    {"op": STRING, "axis": INT, "size": INT, "label": _LABEL},
    dtype=_reduction_dtype,
    normalize=_along_axis,
    shape=_scattered_shape,
    vjp=_reduce_scatter_vjp,
    jvp=_reduce_scatter_jvp,
    holomorphic=False,
    batch=next_axis,
    among_parts=_in_process.reduce_scatter,
)

ALL_TO_ALL: Collective = _collective(
    "all_to_all",
    {"split_axis": INT, "concat_axis": INT, "size": INT, "label": _LABEL},
    normalize=_along_two_axes,
    shape=_exchanged_shape,
    vjp=_all_to_all_vjp,
    jvp=_linear,
    batch=_all_to_all_of_lanes,
    among_parts=_in_process.all_to_all,
)

BROADCAST: Collective = _collective(
    "broadcast",
    {"root": INT, "label": _LABEL},
    vjp=_broadcast_vjp,
    jvp=_linear,
    among_parts=_in_process.broadcast,
)

# vmap gives it the lanes that enter a branch or a loop with collectives. It returns its input.
SAME_LANES: Collective = _collective(
    "same_lanes",
    {"label": _LABEL},
    dtype=lambda x, **attrs: ((check_dtype(x, frozenset([dt.bool])),), x),
    differentiable=False,
    among_parts=_in_process.same_lanes,
    background=None,
)

# Its input only says where it runs. With a `size`, it refuses a group of any other.
RANK: Collective = _collective(
    "rank",
    {"size": INT.optional()},
    dtype=lambda x, **attrs: ((x,), dt.int64),
    shape=lambda x, **params: (),
    differentiable=False,
    batch=_rank_of_lanes,
    among_parts=_in_process.rank,
    exchanges=False,
    background=None,
)
