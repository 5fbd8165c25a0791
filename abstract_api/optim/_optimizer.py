"""What all optimisers share: trees, frozen and 16-bit parameters, and the learning rate."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.op import device_of, tensor_of
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.nn._modules.slices import (
    Slice,
    named_slices,
    refuse_stray_slices,
    slices_of,
    with_slices,
)
from abstract_api.optim._arguments import checked_scalar
from abstract_api.optim._leaves import trained
from abstract_api.optim._schedules import Schedule

_T = TypeVar("_T")
Slots = dict[str, Tensor]
Member = tuple[Tensor, Tensor, Slots]
"""A parameter, its gradient and its slots."""


class State(NamedTuple):
    """What an optimiser remembers: the steps taken, and its tensors for each parameter by name."""

    step: Tensor
    slots: dict[str, Slots]


class Step(NamedTuple):
    """What `Optimizer.step` is told about this update."""

    rate: Tensor
    """The learning rate, in the parameter's dtype."""
    number: Tensor
    """Which update this is, from 1, in that dtype too."""
    decay: float
    """The weight decay for this parameter."""


@dataclass(frozen=True)
class Optimizer:
    """A pair of pure functions, `init` and `update`, as made by `sgd`, `adam` and the like.

    To write one, subclass it as a frozen dataclass, and define `slot_names` and `step`. It then has
    trees, schedules, frozen and 16-bit parameters, groups and checkpoints.
    """

    learning_rate: float | Tensor | Schedule
    weight_decay: float = field(default=0.0, kw_only=True)
    decays: Callable[[str, Tensor], bool] | None = field(default=None, kw_only=True)
    elementwise: ClassVar[bool] = False
    """Whether `step` treats each element by itself. If not, sharded tensors are gathered for it."""

    def slot_names(self) -> list[str]:
        """The tensors to keep for each parameter. They have its shape, and start as zeros."""
        return []

    def step(
        self, parameter: Tensor, gradient: Tensor, slots: Slots, now: Step
    ) -> tuple[Tensor, Slots]:
        """One parameter and its slots after an update. All are in float32 or wider."""
        raise NotImplementedError(f"{type(self).__name__} must define `step`")

    def _step_all(self, members: list[Member], now: Step) -> list[tuple[Tensor, Slots]]:
        """`step` for parameters of one dtype and device, which a kernel might take at once."""
        return [self.step(p, g, dict(slots), now) for p, g, slots in members]

    def _rule_for(self, name: str, parameter: Tensor) -> Optimizer:
        """The optimiser that steps this parameter."""
        return self

    def init(self, params: Any) -> State:
        """The state before the first step, on the parameters' device."""
        names, leaves = unique_names(params), trained("init", params)
        slices, slots = self._slices_of("init", params), {}
        for i, p in leaves.items():
            wanted = self._slots_for(names[i], _as_if_whole(p, slices[i]))
            own = {slot: xp.zeros_like(widened(p)) for slot in wanted}
            slots[names[i]] = marked(own, slices[i])
        step = xp.zeros((), dtype=dt.int64, device=device_of(tree.leaves(params)))
        return State(step, slots)

    def update(
        self, grads: Any, state: State, params: _T, *, learning_rate: float | Tensor | None = None
    ) -> tuple[_T, State]:
        """The parameters and the state after one step.

        Frozen parameters, and those whose gradient is None, stay as they are. `learning_rate`
        replaces the optimiser's own for this step; under `jit`, pass it as a tensor.
        """
        if not isinstance(state, State):
            raise ArgumentError(
                "optim.update: takes (grads, state, params), with the state from init(params), "
                f"but the second is a {type(state).__name__}"
            )
        leaves, structure = tree.flatten(params)
        gradients = gradients_for(grads, structure)
        step = xp.asarray(state.step, device=device_of([state.step, *leaves]))
        names, slots = tree.names(params), dict(state.slots)
        slices = self._slices_of("update", params)
        groups: defaultdict[tuple[Any, ...], list[int]] = defaultdict(list)
        tensors, rules = trained("update", params), dict[int, tuple[Optimizer, Any]]()
        for i, p in tensors.items():
            if gradients[i] is not None:
                shown = _as_if_whole(p, slices[i])
                rule = self._rule_for(names[i], shown)
                if id(rule) not in rules:
                    rules[id(rule)] = rule, self._rate(rule, learning_rate, step)
                decays = rule.decays is None or rule.decays(names[i], shown)
                decay = rule.weight_decay if decays else 0
                # A 16-bit parameter goes alone, so that only one float32 copy exists at a time.
                is_alone = p.dtype in dt.HALF or bool(slices[i] and not rule.elementwise)
                groups[id(rule), p.dtype, p.device, float(decay), is_alone and i + 1].append(i)
        for (which, dtype, device, decay, _), group in groups.items():
            members = [
                self._member(names[i], tensors[i], gradients[i], state, slices[i]) for i in group
            ]
            (rule, rate), wide = rules[which], members[0][0].dtype
            rate, number = (xp.asarray(x, dtype=wide, device=device) for x in (rate, step + 1))
            now, cut = Step(rate, number, decay), slices[group[0]]
            if cut and not rule.elementwise:
                stepped = [_step_whole(rule, members[0], now, cut)]
            else:
                stepped = rule._step_all(members, now)
            for i, (exact, own) in zip(group, stepped, strict=True):
                leaves[i] = xp.astype(exact, dtype, copy=False)
                if dtype in dt.HALF:
                    # An infinite residual, or inf - inf, would make the parameter NaN next time.
                    own["residual"] = xp.where(xp.isfinite(leaves[i]), exact - leaves[i], 0)
                slots[names[i]] = marked(own, slices[i])
        return tree.unflatten(structure, leaves), State(step + 1, slots)

    def _slices_of(self, method: str, params: Any) -> tuple[Slice | None, ...]:
        if not self.elementwise or self.decays is not None:  # These need the whole shape.
            refuse_stray_slices(f"optim.{method}", params)
        return slices_of(params)

    def _rate(self, rule: Optimizer, given: float | Tensor | None, step: Tensor) -> float | Tensor:
        if given is not None and rule is not self:
            raise ArgumentError("optim.update: groups have their own rates. Give each a schedule.")
        rate = rule.learning_rate if given is None else given
        return checked_scalar("update", "learning_rate", rate(step) if callable(rate) else rate)

    def _member(
        self, name: str, p: Tensor, gradient: Any, state: State, cut: Slice | None
    ) -> Member:
        exact = widened(p)
        g, own = checked_gradient(name, gradient, exact), self._checked_slots(name, p, state, cut)
        return exact + own["residual"] if p.dtype in dt.HALF else exact, g, own

    def _slots_for(self, name: str, p: Tensor) -> list[str]:
        # The residual is what rounding to 16 bits took off. Unlike a float32 copy of the parameter,
        # it does not undo what the caller does to the parameter between steps.
        return self._rule_for(name, p).slot_names() + ["residual"] * (p.dtype in dt.HALF)

    def _checked_slots(self, name: str, p: Tensor, state: State, cut: Slice | None) -> Slots:
        own, wanted = state.slots.get(name, {}), self._slots_for(name, _as_if_whole(p, cut))
        if set(own) != set(wanted) or not all(
            sizes_agree(p, slot.shape, p.shape) for slot in own.values()
        ):
            held = ", ".join(f"{slot} of shape {x.shape}" for slot, x in own.items()) or "nothing"
            raise ArgumentError(
                f"optim.update: {name!r}, a {p.spec}, needs the slots {wanted}, but the "
                f"state holds {held}. Call init again after changing the optimiser, or "
                "unfreezing, casting or adding parameters."
            )
        return own


def marked(slots: Slots, cut: Slice | None) -> Slots:
    """A parameter's slots, as a tree that knows them to be slices if the parameter is one."""
    return with_slices(slots, dict.fromkeys(slots, cut)) if cut else slots


def _as_if_whole(p: Tensor, cut: Slice | None) -> Tensor:
    """What a selector such as `p.ndim > 1` is shown: for a slice, zeros of the whole shape."""
    if cut is None:
        return p
    return xp.broadcast_to(xp.zeros((), dtype=p.dtype, device=p.device), cut.shape)


def _step_whole(rule: Optimizer, member: Member, now: Step, cut: Slice) -> tuple[Tensor, Slots]:
    """A step of slices by a rule that needs whole tensors. Every rank takes all of it."""
    p, g, slots = tree.map(lambda x: cut.whole(x, "optim.update"), member)
    return tree.map(cut.ranks.divided, rule.step(p, g, dict(slots), now))  # type: ignore[no-any-return]


def unique_names(params: Any) -> list[str]:
    """The names of the leaves, by which a state knows them."""
    names = tree.names(params)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ArgumentError(f"optim.init: several parameters have the names {repeated}")
    return names


def gradients_for(grads: Any, structure: Any) -> list[Any]:
    """The gradient, or None, for each leaf of the parameters."""
    try:
        return structure.flatten_up_to(grads)  # type: ignore[no-any-return]
    except ValueError as error:
        raise ArgumentError(
            f"optim.update: the gradients and parameters differ in structure: {error!s:.400}"
        ) from None


def checked_gradient(name: str, given: Any, p: Tensor) -> Tensor:
    """The gradient of `p`, as a tensor like it."""
    g = xp.asarray(given, dtype=p.dtype, device=None if isinstance(given, Tensor) else p.device)
    if not sizes_agree(g, g.shape, p.shape):
        raise ShapeError(
            f"optim.update: {name!r} has shape {p.shape}, but its gradient has shape {g.shape}"
        )
    return g


def by_name(name: str, params: Any) -> dict[str, Tensor]:
    """The parameters that train, in float32 or wider. `name` is the caller's, for errors."""
    names = unique_names(params)
    found = {names[i]: widened(x) for i, x in trained(name, params).items()}
    return with_slices(found, named_slices(params))


def with_values(params: _T, values: Mapping[str, Tensor], keeps_dtype: bool) -> _T:
    """`params` with these leaves replaced, by name."""
    leaves, structure = tree.flatten(params)
    for i, name in enumerate(tree.names(params)):
        if name in values:
            leaves[i] = (
                xp.astype(values[name], tensor_of(leaves[i]).dtype) if keeps_dtype else values[name]
            )
    return tree.unflatten(structure, leaves)  # type: ignore[no-any-return]
