"""What the four interfaces promise. Each rule is one function, run eagerly and in a graph."""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api import errors
from abstract_api.backend import FUNCTION, AbstractTensorHandle, Handles, Op, ops as types
from abstract_api.rtti import cast, dyn_cast, isa
from abstract_conformance._checks.compare import require, require_equal
from abstract_conformance._checks.modes import Target, raising

_serials = itertools.count()


class Workbench:
    """A context to try things on. In a graph, inputs are parameters and reading runs it."""

    def __init__(self, target: Target, traced: bool) -> None:
        self.target = target
        self.host = target.host
        self.traced = traced
        self.context = target.new_graph() if traced else target.host
        self._feeds: list[ab.Tensor] = []

    def input(self, data: Any, shape: Any = ...) -> AbstractTensorHandle:
        """A handle for `data`. In a graph it is a parameter, declared with `shape` if given."""
        self._feeds.append(x := ab.asarray(data, device=self.host))
        spec = ab.TensorSpec(x.shape if shape is ... else shape, x.dtype)
        return self.context.add_parameter(spec) if self.traced else x.handle

    def run(self, name: str, *inputs: AbstractTensorHandle, **attrs: Any) -> Handles:
        """Build and execute an operation."""
        operation = self.context.create_operation(name)
        operation.add_input_list(inputs)
        for key, value in attrs.items():
            operation.set_attr(key, value)
        return operation.execute()

    def read(self, *handles: AbstractTensorHandle) -> list[Any]:
        """The values of the handles, as lists. This finalizes a graph."""
        if self.traced:
            results = self.context.finalize(handles)(*self._feeds)
            return [x.tolist() for x in ab.tree.leaves(results)]
        return [ab.Tensor(handle).tolist() for handle in handles]

    def function(self, f: Callable[..., Any], *shapes: Any) -> ab.AbstractFunction:
        """`f` on float32 parameters, as a function with a name that nothing else has."""
        graph = self.target.new_graph()
        results = f(*(ab.Tensor(graph.add_parameter(ab.TensorSpec(s, ab.float32))) for s in shapes))
        handles = [x.handle for x in ab.tree.leaves(results)]
        return graph.finalize(handles, name=f"conformance_{next(_serials)}")

    def still_works(self) -> None:
        """Require that an earlier error left the context usable."""
        x = self.input([1.0, 2.0])
        require_equal(self.read(*self.run("add", x, x)), [[2, 4]])


Rule = Callable[[Workbench], None]
INTERFACE_CHECKS: list[tuple[Rule, tuple[str, ...]]] = []


def rule(*modes: str) -> Callable[[Rule], Rule]:
    """Register a rule for these modes, or for both."""

    def register(check: Rule) -> Rule:
        INTERFACE_CHECKS.append((check, modes or ("eager", "traced")))
        return check

    return register


# RTTI


@rule()
def kinds_tell_the_mode(w: Workbench) -> None:
    objects = w.context, w.context.create_operation("add"), w.input([1.0])
    bases: Any = ab.AbstractContext, ab.AbstractOperation, ab.AbstractTensorHandle
    immediate = ab.ImmediateContext, ab.ImmediateOperation, ab.ImmediateTensorHandle
    tracing = ab.TracingContext, ab.TracingOperation, ab.TracingTensorHandle
    own: Any = tracing if w.traced else immediate
    other: Any = immediate if w.traced else tracing
    for i, obj in enumerate(objects):
        require(isa(obj, bases[i]) and cast(obj, own[i]) is obj, f"{obj!r} has the wrong kind")
        require(not isa(obj, bases[i - 1]), f"{obj!r} has the kind of another interface")
        require(dyn_cast(obj, other[i]) is None, f"{obj!r} is of both modes")
        with raising(errors.ArgumentError, other[i].__name__):
            cast(obj, other[i])


# Operations


@rule()
def a_handle_has_a_dtype_a_shape_and_an_owner(w: Workbench) -> None:
    (y,) = w.run("matmul", w.input([[1.0, 2.0]]), w.input([[3.0], [4.0]]))
    require_equal((y.dtype, y.shape, y.context), (ab.float32, (1, 1), w.context))
    require_equal(w.read(y), [[[11]]])


@rule()
def inputs_and_attributes_come_in_any_order(w: Workbench) -> None:
    a, b, c = (w.input([[value]]) for value in (1, 2, 3))
    first, second = (w.context.create_operation("concat") for _ in range(2))
    first.set_attr("axis", 1)
    first.add_input_list([a, b, c])
    second.add_input(a)
    second.set_attr("axis", 0)
    second.add_input_list([b, c])
    second.set_attr("axis", -1)
    require_equal(second.inputs, (a, b, c))
    require_equal(w.read(*first.execute(), *second.execute(), *second.execute()), [[[1, 2, 3]]] * 3)


@rule()
def attributes_of_every_type_are_read_back(w: Workbench) -> None:
    kinds = {
        "int": (types.INT, -3, 1.5),
        "float": (types.FLOAT, -0.0, "1"),
        "bool": (types.BOOL, True, 1),
        "string": (types.STRING, "é\n'", b"x"),
        "dtype": (types.DTYPE, ab.int8, 8),
        "shape": (types.SHAPE, (2, 0), (2.0,)),
        "tensor": (types.TENSOR, np.arange(3), "x"),
        "function": (FUNCTION, w.function(lambda x: x, ()), print),
    }
    for name, (kind, good, bad) in list(kinds.items()):
        kinds[f"{name}_list"] = kind.list(), (good, good), [good, bad]
    op = Op(
        "identity",
        ("x",),
        attrs={name: kind for name, (kind, _, _) in kinds.items()},
        dtype=lambda x, **_: ([x], x),
        shape=lambda x, **_: x.shape,
        decomposition=lambda x, **_: x,
    )
    operation = w.context.create_operation(op)
    for name, (_, good, bad) in reversed(kinds.items()):
        operation.set_attr(name, list(good) if name.endswith("list") else good)  # type: ignore[call-overload]
        with raising(errors.Error, f"`{name}`"):
            operation.set_attr(name, bad)
        require_equal(repr(operation.get_attr(name)), repr(good), name)
    operation.add_input(w.input([5]))
    require_equal(w.read(*operation.execute()), [[5]])


@rule()
def an_attribute_left_out_has_its_default(w: Workbench) -> None:
    require_equal(w.context.create_operation("sum").get_attr("keepdims"), False)
    require_equal(w.read(*w.run("sum", w.input([[1, 2], [3, 4]]))), [10])


@rule()
def a_constant_is_a_copy(w: Workbench) -> None:
    data = np.array([1, 2])
    (constant,) = w.run("constant", value=data)
    data[0] = 9
    require_equal(w.read(constant), [[1, 2]])


@rule()
def operations_promote_as_operators_do(w: Workbench) -> None:
    (y,) = w.run("add", w.input([3]), w.input([0.5]))
    require_equal((y.dtype, w.read(y)), (ab.float32, [[3.5]]))


@rule()
def an_operation_has_a_device(w: Workbench) -> None:
    operation = w.context.create_operation("negative")
    require_equal(operation.device, w.context)
    operation.set_device(w.context)
    with raising(errors.BackendError, "nowhere"):
        operation.set_device("nowhere")
    operation.add_input(w.input([1]))
    require_equal(w.read(*operation.execute()), [[-1]])


@rule("eager")
def an_operation_runs_on_the_device_it_is_given(w: Workbench) -> None:
    operation = w.context.create_operation("negative")
    operation.add_input(w.input([1]))
    operation.set_device("numpy")
    (y,) = operation.execute()
    require_equal((y.context, w.read(y)), (ab.context("numpy"), [[-1]]))


# Functions


@rule()
def a_function_is_registered_called_and_removed(w: Workbench) -> None:
    function = w.function(lambda a, b: (a + b, a * b, a), (None,), ())
    w.context.register_function(function)
    with raising(errors.ArgumentError, function.name, "already"):
        w.context.register_function(function)
    outputs = w.run(function.name, w.input([1.0, 2.0]), w.input(3.0))
    with raising(errors.ArgumentError, function.name, "2 inputs"):
        w.run(function.name, outputs[0])
    w.context.remove_function(function.name)
    with raising(errors.UnsupportedError, function.name):
        w.context.create_operation(function.name)
    with raising(errors.ArgumentError, function.name):
        w.context.remove_function(function.name)
    require_equal([y.shape for y in outputs], [(2,)] * 3)
    require_equal(w.read(*outputs), [[4, 5], [3, 6], [1, 2]])


@rule()
def a_call_must_fit_the_parameters(w: Workbench) -> None:
    function = w.function(lambda a, b: a, ("n", 2), ("n",))
    a, b = w.input([[1.0, 2.0]]), w.input([1.0])
    for wrong in ([1.0, 2.0], [[1.0]]):
        with raising(errors.ShapeError, "float32[n]"):
            w.run("call", a, w.input(wrong), function=function)
    with raising(errors.DTypeError, "int64"):
        w.run("call", a, w.input([1]), function=function)
    require_equal(w.read(*w.run("call", a, b, function=function)), [[[1, 2]]])


@rule()
def a_symbol_never_broadcasts(w: Workbench) -> None:
    function = w.function(lambda a, b: a + b, (None,), (None,))
    a, b = w.input([1.0], (None,)), w.input([1.0, 2.0], (None,))
    with raising(errors.ShapeError, "never broadcasts"):
        w.read(*w.run("call", a, b, function=function))


@rule()
def an_unknown_rank_is_inferred_at_the_call(w: Workbench) -> None:
    function = w.function(lambda x: (x @ x, ab.sum(x)), None)
    require_equal([spec.shape for spec in function.output_specs], [None, ()])
    square = w.run("call", w.input([[1.0, 2.0], [3.0, 4.0]]), function=function)
    dot = w.run("call", w.input([1.0, 2.0], None), function=function)
    require_equal(square[0].shape, (2, 2))
    with raising(errors.ShapeError, "matmul"):
        w.run("call", w.input([[1.0, 2.0]]), function=function)
    require_equal(w.read(*square, *dot), [[[7, 10], [15, 22]], 10, 5, 3])


@rule()
def a_function_may_have_no_inputs_or_no_outputs(w: Workbench) -> None:
    graph = w.target.new_graph()
    source = graph.finalize([ab.arange(3, device=graph).handle])
    require_equal(w.run("call", w.input(1.0), function=w.function(lambda x: (), ())), ())
    require_equal(w.read(*w.run("call", function=source)), [[0, 1, 2]])


@rule("traced")
def what_is_known_of_a_shape_is_kept(w: Workbench) -> None:
    x = w.input([[1.0, 2.0]] * 3, ("batch", 2))
    (y,) = w.run("matmul", x, w.input([[1.0], [1.0]], (None, 1)))
    (twice,) = w.run("concat", y, y)
    require_equal(twice.shape, (2 * ab.Dim("batch"), 1))
    require_equal(w.read(twice), [[[3]] * 6])


# Bad input


@rule()
def an_unknown_op_gets_a_suggestion(w: Workbench) -> None:
    with raising(errors.UnsupportedError, "'matmull'", "'matmul'"):
        w.context.create_operation("matmull")
    w.still_works()


@rule()
def bad_attributes_are_refused(w: Workbench) -> None:
    x = w.input([1.0])
    with raising(errors.ArgumentError, "reshape", "shape"):
        w.run("reshape", x)
    with raising(errors.ArgumentError, "'axes'", "'axis'"):
        w.run("sum", x, axes=0)
    with raising(errors.ArgumentError, "keepdims", "'yes'"):
        w.run("sum", x, keepdims="yes")
    with raising(errors.ArgumentError, "not been set"):
        w.context.create_operation("reshape").get_attr("shape")
    w.still_works()


@rule()
def the_wrong_number_of_inputs_is_refused(w: Workbench) -> None:
    x = w.input([1.0])
    for inputs in ((), (x,), (x, x, x)):
        with raising(errors.ArgumentError, "add takes 2 inputs", f"got {len(inputs)}"):
            w.run("add", *inputs)
    with raising(errors.ArgumentError, "at least 1"):
        w.run("concat")
    w.still_works()


@rule()
def shapes_that_do_not_fit_are_refused_at_once(w: Workbench) -> None:
    with raising(
        errors.ShapeError, "matmul: cannot multiply float32[1, 2] by float32[1, 2]: 2 != 1"
    ):
        w.run("matmul", w.input([[1.0, 2.0]]), w.input([[1.0, 2.0]]))
    w.still_works()


@rule()
def a_handle_of_another_context_is_refused(w: Workbench) -> None:
    own = w.input([1.0])
    strangers = [w.target.new_graph().add_parameter(own.spec)]
    if w.context is not ab.context("numpy"):
        strangers.append(ab.asarray([1.0], device="numpy").handle)
    for stranger in strangers:
        with raising(errors.BackendError, stranger.context.name):
            w.run("add", own, stranger)
        with raising(errors.BackendError, stranger.context.name):
            ab.Tensor(own) + ab.Tensor(stranger)
    with raising(errors.ArgumentError, ".handle"):
        w.run("negative", ab.Tensor(own))  # type: ignore[arg-type]
    w.still_works()


@rule("eager")
def an_eager_context_does_not_trace(w: Workbench) -> None:
    with raising(errors.TracingError, "finalize", "graph"):
        w.context.finalize([w.input([1.0])])
    with raising(errors.TracingError, "add_parameter"):
        w.context.add_parameter(ab.TensorSpec((), ab.float32))
    w.still_works()


@rule("traced")
def a_refused_finalize_leaves_the_graph_open(w: Workbench) -> None:
    with raising(errors.BackendError, "finalize"):
        w.context.finalize([w.target.new_graph().add_parameter(ab.TensorSpec((), ab.float32))])
    w.still_works()


@rule("traced")
def a_finalized_graph_is_closed(w: Workbench) -> None:
    x = w.input([1.0])
    pending = w.context.create_operation("negative")
    pending.add_input(x)
    w.context.finalize([x])
    uses: list[Callable[[], object]] = [
        pending.execute,
        lambda: w.context.create_operation("add"),
        lambda: w.context.add_parameter(x.spec),
        lambda: w.context.finalize([x]),
        lambda: ab.Tensor(x) + 1,
    ]
    for use in uses:
        with raising(errors.TracingError, "closed"):
            use()


@rule("traced")
def a_traced_value_cannot_be_read(w: Workbench) -> None:
    x = ab.Tensor(w.input(1.0))
    for read in (bool, float, int, np.asarray, ab.to_native, ab.Tensor.item, ab.Tensor.tolist):
        with raising(errors.TracingError, "float32[]", f"{__file__}:"):
            read(x)
    w.still_works()


# Placement and transforms


@rule()
def placement_belongs_to_the_thread(w: Workbench) -> None:
    default = ab.zeros(1).device
    with w.context, ThreadPoolExecutor(1) as pool:
        require_equal(ab.zeros(1).device, w.context)
        require_equal(pool.submit(lambda: ab.zeros(1).device).result(), default)
    require_equal(ab.zeros(1).device, default)


@rule()
def assignment_changes_tensors_and_no_handle(w: Workbench) -> None:
    x = ab.Tensor(w.input([1, 2]))
    before, view = x.handle, x[::-1]
    view[0] = 9
    x += 10
    require_equal(w.read(before, view.handle, x.handle), [[1, 2], [9, 1], [11, 19]])


@rule()
def gradients_nest(w: Workbench) -> None:
    def inner(a: ab.Tensor) -> Any:
        return ab.grad(lambda x: a * x * x)(two) ** 2 + a

    two = ab.Tensor(w.input(2.0))
    confusable = ab.grad(lambda x: x * ab.grad(lambda y: x + y)(two))(two)
    require_equal(
        w.read(ab.grad(inner)(ab.Tensor(w.input(3.0))).handle, confusable.handle), [97, 1]
    )


@rule()
def a_call_is_differentiated(w: Workbench) -> None:
    function = w.function(lambda x: (ab.sum(x * x * x) / x.shape[0], x), (None,))
    slope = ab.grad(lambda x: ab.Tensor(w.run("call", x.handle, function=function)[0]))
    x = ab.Tensor(w.input([1.0, 2.0]))
    curvature = ab.grad(lambda x: ab.sum(slope(x)))
    require_equal(w.read(slope(x).handle, curvature(x).handle), [[1.5, 6], [3, 6]])


@rule()
def prints_come_in_order(w: Workbench) -> None:
    def step(total: ab.Tensor, x: ab.Tensor) -> tuple[ab.Tensor, None]:
        ab.debug_print("{} + {x:.1f}", total, x=x)
        return total + x, None

    x = ab.Tensor(w.input([1.0, 2.0]))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        total = ab.scan(step, 0.0, x)[0]
        ab.debug_print("{}", x > 1)
        require_equal(w.read(total.handle), [3])
    loop, last = "0.0 + 1.0\n1.0 + 2.0\n", "[False  True]\n"
    # The parts of a parallel context take turns at each op, or at a whole graph.
    parts = ab.distributed.world_size(w.host) if isa(w.host, ab.ParallelContext) else 1
    expected = (loop + last) * parts if w.traced else loop * parts + last * parts
    require_equal(printed.getvalue(), expected)


@rule()
def callbacks_run_once_for_each_step(w: Workbench) -> None:
    seen: list[float] = []

    def step(total: ab.Tensor, x: ab.Tensor) -> tuple[ab.Tensor, None]:
        ab.io_callback(lambda x: seen.append(float(x)), None, x)
        return ab.pure_callback(lambda a, b: 10 * a + b, total, total, x), None

    total = ab.scan(step, 0.0, ab.Tensor(w.input([1.0, 2.0])))[0]
    require_equal(w.read(total.handle), [12])
    parts = ab.distributed.world_size(w.host) if isa(w.host, ab.ParallelContext) else 1
    require_equal(sorted(seen), [1] * parts + [2] * parts)
