"""Write model code once, and run it on any backend with the same answer."""

import importlib as _importlib
import typing as _typing

from abstract_api import errors as errors, rtti as rtti, tree as tree
from abstract_api._array.inspection import (  # noqa: F401
    API_VERSION as __array_api_version__,
    NamespaceInfo as __array_namespace_info__,
)
from abstract_api._array.namespace import *  # noqa: F403
from abstract_api._core.default_float import default_dtype as default_dtype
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
from abstract_api._support.torch_spellings import (
    naming_axis as _naming_axis,
    no_such_name as _no_such_name,
)

__version__ = "0.1.0"

e = 2.718281828459045
inf = float("inf")
nan = float("nan")
newaxis = None
pi = 3.141592653589793
globals().update(_naming_axis(globals()))
_publish(__name__, globals())

# All else is imported at first use, which keeps `import abstract_api` quick.
_SUBMODULES = (
    "distributed",
    "fft",
    "interop",
    "linalg",
    "monitoring",
    "nn",
    "optim",
    "random",
    "special",
)
_NAMES_IN = {
    "_checkpoints.loading": "load",
    "_checkpoints.reader": "CheckpointReader",
    "_checkpoints.saving": "save",
    "_data.batches": "batches",
    "_data.prefetch": "prefetch",
    "_numerics.comparing": "allclose isclose",
    "_numerics.counting": "bincount histogram segment_max segment_mean segment_min "
    "segment_prod segment_sum",
    "_numerics.curves": "convolve interp polyval",
    "_numerics.covariance": "cov",
    "_numerics.matrices": "diag kron",
    "_numerics.quantiles": "median nanmedian nanquantile quantile",
    "_numerics.spectrograms": "blackman_window hamming_window hann_window istft stft",
    "_numerics.without_nans": "nan_to_num nanargmax nanargmin nanmax nanmean "
    "nanmin nanprod nanstd nansum nanvar",
    "_parallel.context": "ParallelContext parallel",
    "_tools.compare": "compare",
    "_tools.gradients": "check_grads",
    "_tools.nans": "debug_nans",
    "_tools.profiling": "profile",
    "_transforms.autodiff.grad": "grad hessian jacfwd jacobian jvp linearize value_and_grad vjp",
    "_transforms.base.disable": "disable_jit",
    "_transforms.batch.vmap": "vmap",
    "_transforms.control.callback": "io_callback pure_callback",
    "_transforms.control.cond": "cond switch",
    "_transforms.control.custom_jvp": "custom_jvp",
    "_transforms.control.custom_vjp": "custom_vjp",
    "_transforms.control.debug_print": "debug_print",
    "_transforms.control.associative_scan": "associative_scan",
    "_transforms.control.fori_loop": "fori_loop",
    "_transforms.control.remat": "remat",
    "_transforms.control.scan": "scan",
    "_transforms.control.while_loop": "while_loop",
    "_transforms.jit.function": "load_function",
    "_transforms.jit.jit": "jit",
    "_transforms.jit.trace": "infer_shapes trace",
}
_DEFINED_IN = {name: module for module, names in _NAMES_IN.items() for name in names.split()}
_defer_ops([f"{__name__}.linalg", f"{__name__}.distributed._ops"], "lu")
_defer_ops(
    [f"{__name__}.special"],
    "betainc erfcx erfinv gammainc gammaincc gammaln i0e i1e ndtri polygamma",
)
_defer_ops(
    f"{__name__}._transforms.control.{module}"
    for module in [
        "call",
        "callback",
        "cond",
        "custom_jvp",
        "custom_vjp",
        "debug_print",
        "remat",
        "scan",
        "while_loop",
    ]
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
        special as special,
    )
    from abstract_api._checkpoints.loading import load as load
    from abstract_api._checkpoints.reader import CheckpointReader as CheckpointReader
    from abstract_api._checkpoints.saving import save as save
    from abstract_api._data.batches import batches as batches
    from abstract_api._data.prefetch import prefetch as prefetch
    from abstract_api._numerics.comparing import allclose as allclose, isclose as isclose
    from abstract_api._numerics.counting import (
        bincount as bincount,
        histogram as histogram,
        segment_max as segment_max,
        segment_mean as segment_mean,
        segment_min as segment_min,
        segment_prod as segment_prod,
        segment_sum as segment_sum,
    )
    from abstract_api._numerics.covariance import cov as cov
    from abstract_api._numerics.curves import (
        convolve as convolve,
        interp as interp,
        polyval as polyval,
    )
    from abstract_api._numerics.matrices import diag as diag, kron as kron
    from abstract_api._numerics.quantiles import (
        median as median,
        nanmedian as nanmedian,
        nanquantile as nanquantile,
        quantile as quantile,
    )
    from abstract_api._numerics.spectrograms import (
        blackman_window as blackman_window,
        hamming_window as hamming_window,
        hann_window as hann_window,
        istft as istft,
        stft as stft,
    )
    from abstract_api._numerics.without_nans import (
        nan_to_num as nan_to_num,
        nanargmax as nanargmax,
        nanargmin as nanargmin,
        nanmax as nanmax,
        nanmean as nanmean,
        nanmin as nanmin,
        nanprod as nanprod,
        nanstd as nanstd,
        nansum as nansum,
        nanvar as nanvar,
    )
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
        jacfwd as jacfwd,
        jacobian as jacobian,
        jvp as jvp,
        linearize as linearize,
        value_and_grad as value_and_grad,
        vjp as vjp,
    )
    from abstract_api._transforms.base.disable import disable_jit as disable_jit
    from abstract_api._transforms.batch.vmap import vmap as vmap
    from abstract_api._transforms.control.associative_scan import (
        associative_scan as associative_scan,
    )
    from abstract_api._transforms.control.callback import (
        io_callback as io_callback,
        pure_callback as pure_callback,
    )
    from abstract_api._transforms.control.cond import cond as cond, switch as switch
    from abstract_api._transforms.control.custom_jvp import custom_jvp as custom_jvp
    from abstract_api._transforms.control.custom_vjp import custom_vjp as custom_vjp
    from abstract_api._transforms.control.debug_print import debug_print as debug_print
    from abstract_api._transforms.control.fori_loop import fori_loop as fori_loop
    from abstract_api._transforms.control.remat import remat as remat
    from abstract_api._transforms.control.scan import scan as scan
    from abstract_api._transforms.control.while_loop import while_loop as while_loop
    from abstract_api._transforms.jit.function import load_function as load_function
    from abstract_api._transforms.jit.jit import jit as jit
    from abstract_api._transforms.jit.trace import infer_shapes as infer_shapes, trace as trace
else:
    __all__ = [name for name in (*globals(), *_SUBMODULES, *_DEFINED_IN) if name[0] != "_"]
    # cloudpickle copies a class whose module is not loaded, and the copy is another class.
    _importlib.import_module(f"{__name__}.pickling")

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _importlib.import_module(f"{__name__}.{name}")
        if name not in _DEFINED_IN:
            _no_such_name(__name__, name)
        module = _importlib.import_module(f"{__name__}.{_DEFINED_IN[name]}")
        found = {name: getattr(module, name)}
        _publish(__name__, found := found | _naming_axis(found))
        return globals().setdefault(name, found[name])

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
