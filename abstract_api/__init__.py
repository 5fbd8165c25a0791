"""Write model code once, and run it on any backend with the same answer."""

import importlib as _importlib
import typing as _typing

from abstract_api import errors as errors, rtti as rtti, tree as tree
from abstract_api._array.inspection import (  # noqa: F401
    API_VERSION as __array_api_version__,
    NamespaceInfo as __array_namespace_info__,
)
from abstract_api._array.namespace import *  # noqa: F403
from abstract_api._core.dims import Dim as Dim
from abstract_api._core.dtypes import (
    DType as DType,
    bfloat16 as bfloat16,
    bool as bool,
    complex64 as complex64,
    complex128 as complex128,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from abstract_api._core.interfaces import (
    AbstractContext as AbstractContext,
    AbstractFunction as AbstractFunction,
    AbstractOperation as AbstractOperation,
    AbstractTensorHandle as AbstractTensorHandle,
)
from abstract_api._core.op_record import defer_ops as _defer_ops
from abstract_api._core.specs import TensorSpec as TensorSpec
from abstract_api._dispatch.immediate import (
    ImmediateContext as ImmediateContext,
    ImmediateOperation as ImmediateOperation,
    ImmediateTensorHandle as ImmediateTensorHandle,
)
from abstract_api._dispatch.tracing import (
    TracingContext as TracingContext,
    TracingOperation as TracingOperation,
    TracingTensorHandle as TracingTensorHandle,
)
from abstract_api._plugins.registry import backends as backends, context as context
from abstract_api._support import old_pickles as _old_pickles  # noqa: F401
from abstract_api._support.public_paths import publish as _publish

__version__ = "0.1.0"

e = 2.718281828459045
inf = float("inf")
nan = float("nan")
newaxis = None
pi = 3.141592653589793
_publish(__name__, globals())

# All else is imported at first use, which keeps `import abstract_api` quick.
_SUBMODULES = "distributed", "fft", "interop", "linalg", "monitoring", "nn", "optim", "random"
_DEFINED_IN = {
    "load": "_checkpoints.loading",
    "CheckpointReader": "_checkpoints.reader",
    "save": "_checkpoints.saving",
    "ParallelContext": "_parallel.context",
    "parallel": "_parallel.context",
    "prefetch": "_data.prefetch",
    "compare": "_tools.compare",
    "check_grads": "_tools.gradients",
    "debug_nans": "_tools.nans",
    "profile": "_tools.profiling",
    "cond": "_transforms.control.cond",
    "custom_vjp": "_transforms.control.custom_vjp",
    "disable_jit": "_transforms.base.disable",
    "grad": "_transforms.autodiff.grad",
    "hessian": "_transforms.autodiff.grad",
    "jacobian": "_transforms.autodiff.grad",
    "jvp": "_transforms.autodiff.grad",
    "value_and_grad": "_transforms.autodiff.grad",
    "vjp": "_transforms.autodiff.grad",
    "jit": "_transforms.jit.jit",
    "load_function": "_transforms.jit.function",
    "debug_print": "_transforms.control.debug_print",
    "remat": "_transforms.control.remat",
    "scan": "_transforms.control.scan",
    "infer_shapes": "_transforms.jit.trace",
    "trace": "_transforms.jit.trace",
    "vmap": "_transforms.batch.vmap",
    "while_loop": "_transforms.control.while_loop",
}
_defer_ops([f"{__name__}.linalg", f"{__name__}.distributed._ops"])
_defer_ops(
    f"{__name__}._transforms.control.{module}"
    for module in ("call", "cond", "custom_vjp", "debug_print", "remat", "scan", "while_loop")
)

if _typing.TYPE_CHECKING:
    from abstract_api import (
        distributed as distributed,
        fft as fft,
        interop as interop,
        linalg as linalg,
        monitoring as monitoring,
        nn as nn,
        optim as optim,
        random as random,
    )
    from abstract_api._checkpoints.loading import load as load
    from abstract_api._checkpoints.reader import CheckpointReader as CheckpointReader
    from abstract_api._checkpoints.saving import save as save
    from abstract_api._data.prefetch import prefetch as prefetch
    from abstract_api._parallel.context import (
        ParallelContext as ParallelContext,
        parallel as parallel,
    )
    from abstract_api._tools.compare import compare as compare
    from abstract_api._tools.gradients import check_grads as check_grads
    from abstract_api._tools.nans import debug_nans as debug_nans
    from abstract_api._tools.profiling import profile as profile
    from abstract_api._transforms.autodiff.grad import (
        grad as grad,
        hessian as hessian,
        jacobian as jacobian,
        jvp as jvp,
        value_and_grad as value_and_grad,
        vjp as vjp,
    )
    from abstract_api._transforms.base.disable import disable_jit as disable_jit
    from abstract_api._transforms.batch.vmap import vmap as vmap
    from abstract_api._transforms.control.cond import cond as cond
    from abstract_api._transforms.control.custom_vjp import custom_vjp as custom_vjp
    from abstract_api._transforms.control.debug_print import debug_print as debug_print
    from abstract_api._transforms.control.remat import remat as remat
    from abstract_api._transforms.control.scan import scan as scan
    from abstract_api._transforms.control.while_loop import while_loop as while_loop
    from abstract_api._transforms.jit.function import load_function as load_function
    from abstract_api._transforms.jit.jit import jit as jit
    from abstract_api._transforms.jit.trace import infer_shapes as infer_shapes, trace as trace
else:
    __all__ = [name for name in (*globals(), *_SUBMODULES, *_DEFINED_IN) if name[0] != "_"]

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _importlib.import_module(f"{__name__}.{name}")
        if name not in _DEFINED_IN:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f"{__name__}.{_DEFINED_IN[name]}")
        _publish(__name__, {name: getattr(module, name)})
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
