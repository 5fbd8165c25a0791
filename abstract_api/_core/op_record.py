"""The op record: all that the library knows about one op, and the registry of them by name."""

from __future__ import annotations

import enum
import importlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from abstract_api._core.attributes import REQUIRED, Attrs, AttrType
from abstract_api._core.consuming import Consuming
from abstract_api._core.dtypes import DType
from abstract_api._core.shapes import Equality, collect_equalities
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._support.cache import BoundedCache
from abstract_api._support.suggest import suggest
from abstract_api.errors import ArgumentError, Error, IndexingError, TracingError, UnsupportedError


class Tier(enum.Enum):
    """What a backend owes an op."""

    PRIMITIVE = "primitive"
    """A kernel. The set of primitives is closed."""
    COMPOSITE = "composite"
    """Nothing: without a kernel, the op is decomposed."""
    CAPABILITY = "capability"
    """A kernel if it declares the capability or has one for a plugin's op, else a clear refusal."""


class Effect(enum.Enum):
    """What an optimiser may do with an op."""

    PURE = "pure"
    """Drop, merge or move it."""
    MAY_RAISE = "may raise"
    """Merge or move it, but not drop it."""
    ORDERED = "ordered"
    """Nothing: it runs once, in its order among other such ops."""


class RegionInputs(NamedTuple):
    """What a branch, a condition or the body of a loop is called with."""

    specs: tuple[TensorSpec, ...]
    carries: int = 0
    """How many of the first are a loop's carry, which the function may write over."""


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    """One use of an op, validated and inferred."""

    op: OpRecord
    attrs: Attrs
    """The attributes as given. A graph stores these."""
    params: Mapping[str, Any]
    """The attributes normalised for these inputs. Kernels and rules get these."""
    inputs: tuple[TensorSpec, ...]
    """The inputs after promotion."""
    outputs: tuple[TensorSpec, ...]
    equalities: tuple[Equality, ...]
    """What had to be assumed about symbolic dimensions."""
    executor: str | None = None
    """For control flow in compiled code, the executor that its functions are offered to."""

    @property
    def dtype(self) -> DType:
        """The dtype that the op works in, which selects its kernel."""
        return (self.inputs[self.op.typed_by] if self.inputs else self.outputs[0]).dtype

    @property
    def functions(self) -> dict[str, Any]:
        """The attributes that hold a function, by name."""
        return {
            name: value for name, value in self.attrs.items() if hasattr(type(value), "op_types")
        }

    @property
    def all_ops(self) -> list[OpRecord]:
        """The op, and every op inside its functions."""
        if not self.attrs:
            return [self.op]
        names = {name for f in self.functions.values() for name in f.op_types}
        return [self.op, *(OPS.get(name, _UNREGISTERED) for name in names)]

    @property
    def has_collectives(self) -> bool:
        """Whether it is or holds a collective, which only its driver can run, in this thread."""
        return any(op.collective for op in self.all_ops)

    @property
    def is_pure(self) -> bool:
        """Whether the op, and every op in its functions, may be dropped if its result is unused."""
        if not self.attrs:
            return self.op.effect is Effect.PURE
        return all(op.effect is Effect.PURE for op in self.all_ops)

    def compile_region(self, name: str, context: Any) -> Consuming:
        """For control flow, the function in the attribute `name`, compiled for `context`."""
        assert self.op.regions is not None
        specs = self.op.regions(self)[name].specs
        return self.params[name].compile(context, specs, self.executor, None)  # type: ignore[no-any-return]


_signatures: BoundedCache[Hashable, Signature] = BoundedCache(16384)
NO_ATTRS = Attrs()
NO_ATTRS.key = ()


@dataclass(eq=False, repr=False)
class OpRecord:
    """The definition of an op.

    Inference has three steps, and is the only source of validation errors:

    1. `dtype(*dtypes, **attrs)` gives the dtypes that the inputs are cast to, and the result's.
    2. `normalize(*specs, **attrs)` gives the `params` that everything below receives.
    3. `shape(*specs, **params)` gives the result's shape. If an input's rank is unknown, steps 2
       and 3 wait for the call, and `rankless(*specs, **attrs)` may say what is known anyway.

    With `multiple`, these rules and the kernel give a sequence with an item for each output.
    """

    name: str
    inputs: tuple[str, ...]
    """The names of the inputs. A last name that starts with `*` is a list of any length."""
    _: KW_ONLY
    dtype: Callable[..., tuple[Sequence[DType], Any]]
    shape: Callable[..., Any]
    attrs: Mapping[str, AttrType] = field(default_factory=dict)
    normalize: Callable[..., dict[str, Any]] | None = None
    rankless: Callable[..., Any] | None = None
    multiple: bool = False
    effect: Effect = Effect.PURE
    may_alias: bool = False
    """Whether a kernel may return its input or a view of it. If not, its result is new memory."""
    updates: Callable[[int], Sequence[int]] | None = None
    """Given the number of inputs, the input of which each result is a changed copy."""
    elementwise: bool = False
    """Whether each element of the result follows from the broadcast inputs at its place."""
    differentiable: bool = True
    """False if the derivative is zero wherever there is one."""
    vjp: Callable[..., Sequence[Any]] | None = None
    """`vjp(step, *cotangents)` gives a cotangent for each input. Here and there, None is zero.

    Without it, `jvp` is transposed.
    """
    jvp: Callable[..., Sequence[Any]] | None = None
    """`jvp(step, *tangents)` gives a tangent for each output. Without it, `vjp` is transposed."""
    batch: Callable[..., Any] | None = None
    """`batch(lanes)` gives the result for every lane of a `vmap`, along a new first axis."""
    holomorphic: bool = True
    """If so, `vjp` is written as for real numbers, and the tape conjugates around it."""
    decomposition: Callable[..., Any] | None = None
    """`decomposition(*tensors, **params)` is the op written in other ops."""
    by_parts: Callable[..., Any] | None = None
    """The decomposition for complex inputs, where that is different or the op is a primitive."""
    driver: Callable[[Signature, Any], Callable[..., Any]] | None = None
    """`driver(signature, context)` makes a kernel for any eager context that has none."""
    capability: str | None = None
    typed_by: int = 0
    """The input whose dtype selects the kernel."""
    widens: bool = True
    """Whether 16-bit floats may be computed in float32 and rounded once."""
    samples: str | None = None
    """For a plugin's op, the module that registers its conformance samples."""
    linear: bool = False
    """Whether it is linear in its floating inputs, so that `vjp` needs only their shapes."""
    bilinear: bool = False
    """Whether it is a product, so that the cotangent of one factor needs only the other's value."""
    wide_rules: bool = False
    """Whether `vjp` and `jvp` see a use on 16-bit floats as if it had run in float32."""
    needs_no_kernel: bool = False
    """Whether its decomposition is the usual way to run it, and so is not counted as a fallback."""
    reduction: bool = False
    """Whether it reduces its one input over the axes `params["axis"]`."""
    rearranges: bool = False
    """Whether each element of the result is an element of its one input, and it may be a view."""
    collective: bool = False
    """Whether the ranks of a group run it together."""
    calls: bool = False
    """Whether it is a plain call of the attribute `function`."""
    recomputes: bool = False
    """Whether its function is computed again on purpose, and must not share earlier results."""
    loops: bool = False
    """Whether it runs a function many times."""
    branches: bool = False
    """Whether values decide which of its functions run, or how often."""
    regions: Callable[[Signature], Mapping[str, RegionInputs]] | None = None
    """For control flow, what each of its functions is called with, by the attribute's name."""

    def __post_init__(self) -> None:
        self._cacheable = all(kind.cacheable for kind in self.attrs.values())

    @property
    def tier(self) -> Tier:
        """Whether this is a primitive, a composite or part of a capability."""
        if self.decomposition or self.driver:
            return Tier.COMPOSITE
        is_optional = self.capability is not None or self.plugin is not None
        return Tier.CAPABILITY if is_optional else Tier.PRIMITIVE

    @property
    def plugin(self) -> str | None:
        """The name of the plugin that it comes from, if it is not the library's."""
        return self.name.rpartition(".")[0] or None

    @property
    def backward_of(self) -> OpRecord | None:
        """For an op `NAME_backward`, the op `NAME`, whose gradient it computes."""
        name, found, rest = self.name.rpartition("_backward")
        return _registry.get(name) if found and not rest else None

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def attr_type(self, name: str) -> AttrType:
        """The type of the attribute `name`."""
        if not isinstance(name, str) or name not in self.attrs:
            raise ArgumentError(
                f"{self.name} has no attribute {name!r}. {suggest(name, self.attrs)}"
            )
        return self.attrs[name]

    def check_attr(self, name: str, value: object) -> Any:
        """The canonical form of one attribute's value."""
        kind = self.attr_type(name)
        if value is None and kind.default is None:
            return None
        try:
            return kind.convert(value)
        except (TracingError, IndexingError):
            raise
        except TypeError as error:
            raised = type(error) if isinstance(error, Error) else ArgumentError
            message = f"{self.name}: `{name}` must be {kind.description}, not {value!r:.80}"
            raise raised(message) from None

    def bind(self, values: Mapping[str, Any]) -> Attrs:
        """Check attribute values, and fill in the defaults."""
        attrs = Attrs()
        key = []
        given = 0
        for name, kind in self.attrs.items():
            value = kind.default
            if name in values:
                given += 1
                if values[name] is not value:
                    value = self.check_attr(name, values[name])
            elif value is REQUIRED:
                raise ArgumentError(f"{self.name} needs the attribute `{name}`, {kind.description}")
            attrs[name] = value
            key.append(value if kind.key is None or value is None else kind.key(value))
        if given != len(values):
            for name in values:
                self.attr_type(name)
        attrs.key = tuple(key) if self._cacheable else None
        return attrs

    def resolve(self, specs: tuple[TensorSpec, ...], attrs: Attrs) -> Signature:
        """Validate one use of this op, and infer its outputs."""
        key = self, specs, attrs.key
        signature = _signatures.get(key)
        if signature is None:
            self._check_arity(len(specs))
            try:
                signature = self._infer(specs, attrs)
            except Error as error:
                error.args = (f"{self._subject(attrs)}: {error}",)
                raise
            if attrs.key is not None:
                _signatures.put(key, signature)
        return signature

    def _subject(self, attrs: Attrs) -> str:
        """What an error is said to be about: the op, or the function that it calls."""
        return str(attrs["function"].name) if self.calls else self.name

    def _check_arity(self, count: int) -> None:
        variadic = bool(self.inputs) and self.inputs[-1].startswith("*")
        fixed = len(self.inputs) - variadic
        if count < fixed or (count > fixed and not variadic):
            raise ArgumentError(
                f"{self.name} takes {'at least ' * variadic}{fixed} input{'s' * (fixed != 1)} "
                f"({', '.join(self.inputs)}), but got {count}"
            )

    def _infer(self, specs: tuple[TensorSpec, ...], attrs: Attrs) -> Signature:
        operands, dtypes = self.dtype(*(spec.dtype for spec in specs), **attrs)
        inputs = tuple(spec_of(s.shape, d) for s, d in zip(specs, operands, strict=True))
        params: Mapping[str, Any] = attrs
        with collect_equalities() as assumed:
            if all(spec.shape is not None for spec in specs):
                params = self.normalize(*inputs, **attrs) if self.normalize else attrs
                shapes = self.shape(*specs, **params)
            elif self.rankless:
                shapes = self.rankless(*specs, **attrs)
            else:
                shapes = [None] * len(dtypes) if self.multiple else None
        pairs = zip(shapes, dtypes, strict=True) if self.multiple else [(shapes, dtypes)]
        outputs = tuple(spec_of(shape, dtype) for shape, dtype in pairs)
        return Signature(self, attrs, params, inputs, outputs, tuple(assumed))


# Stands for an op that a function holds and that cannot be found by name, so may do anything.
_UNREGISTERED = OpRecord("unregistered", (), dtype=tuple, shape=tuple, effect=Effect.MAY_RAISE)
_registry: dict[str, OpRecord] = {}
_deferred: list[str] = []
DEFERRED_COMPOSITES: set[str] = set()
"""The names of ops that a backend can give a kernel without the cost of importing them."""
_plugin_loaders: list[Callable[[str], str]] = []


def _own_ops() -> dict[str, OpRecord]:
    for module in _deferred:
        importlib.import_module(module)
    return _registry


def _all_ops() -> dict[str, OpRecord]:
    for load in _plugin_loaders:
        load("")
    return _own_ops()


class _Ops(Mapping[str, OpRecord]):
    def __getitem__(self, name: str) -> OpRecord:
        return _registry.get(name) or (_all_ops if "." in str(name) else _own_ops)()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_all_ops())

    def __len__(self) -> int:
        return len(_all_ops())

    def __repr__(self) -> str:
        return repr(_all_ops())


OPS: Mapping[str, OpRecord] = _Ops()
"""Every op that can be named, by name."""


def has_collectives(function: Any) -> bool:
    """Whether the ranks that run this function will have to wait for each other."""
    return any(name in OPS and OPS[name].collective for name in function.op_types)


def defer_ops(modules: Iterable[str], composites: str = "") -> None:
    """Name modules that define ops, to be imported once a search by name has need of them.

    `composites` lists, with spaces between, those of their ops that go in `DEFERRED_COMPOSITES`.
    """
    _deferred.extend(modules)
    DEFERRED_COMPOSITES.update(composites.split())


def defer_plugins(load: Callable[[str], str]) -> None:
    """Register `load(plugin)`, which loads all plugins and says why that one's op is missing."""
    _plugin_loaders.append(load)


def why_missing(name: str) -> str | None:
    """For an unknown op that is named as a plugin's, a sentence about that plugin."""
    plugin = name.partition(".")[0]
    if "." not in name or not plugin.isidentifier():
        return None
    return " ".join(
        f"It comes from the plugin {plugin!r}, {load(plugin)}." for load in _plugin_loaders
    )


def register_op(op: OpRecord) -> None:
    """Make `op` available by its name."""
    if _registry.setdefault(op.name, op) is not op:
        raise ArgumentError(f"an op named {op.name!r} is already registered")


def find_op(name: str, *other_names: str) -> OpRecord:
    """The op of this name. `other_names` are further names to suggest."""
    if name not in OPS:
        hint = why_missing(name) or suggest(name, [*OPS, *other_names])
        raise UnsupportedError(f"there is no op or registered function named {name!r}. {hint}")
    return _registry[name]
