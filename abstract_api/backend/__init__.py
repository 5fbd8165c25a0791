"""All that the author of an eager backend imports. docs/extending/backends.md is the guide."""

from abstract_api._array.define.op import Op as Op
from abstract_api._array.index.gathering import check_indices as check_indices
from abstract_api._core.dtypes import DType as DType
from abstract_api._core.host import (
    HostArray as HostArray,
    cast_array as cast_array,
    read_only as read_only,
)
from abstract_api._core.interfaces import (
    FUNCTION as FUNCTION,
    AbstractContext as AbstractContext,
    AbstractFunction as AbstractFunction,
    AbstractOperation as AbstractOperation,
    AbstractTensorHandle as AbstractTensorHandle,
    Handles as Handles,
)
from abstract_api._core.op_record import (
    OPS as OPS,
    Effect as Effect,
    OpRecord as OpRecord,
    Signature as Signature,
    Tier as Tier,
)
from abstract_api._core.specs import TensorSpec as TensorSpec
from abstract_api._dispatch.buffers import Buffers as Buffers, HostMemory as HostMemory
from abstract_api._dispatch.executors import (
    Executor as Executor,
    PartialExecutor as PartialExecutor,
    Program as Program,
)
from abstract_api._dispatch.fusions import Fusion as Fusion, Pairing as Pairing
from abstract_api._dispatch.immediate import (
    ImmediateContext as ImmediateContext,
    ImmediateOperation as ImmediateOperation,
    ImmediateTensorHandle as ImmediateTensorHandle,
    Kernel as Kernel,
)
from abstract_api._eager.context import EagerContext as EagerContext
from abstract_api._eager.deferred_errors import DeferredIndexErrors as DeferredIndexErrors
from abstract_api._eager.host_kernels import host_kernel as host_kernel
from abstract_api._eager.kernel_table import (
    LONGEST_PLAIN_SUM as LONGEST_PLAIN_SUM,
    KernelTable as KernelTable,
    product_piece as product_piece,
)
from abstract_api._eager.tracing_executor import TracingExecutor as TracingExecutor
from abstract_api._foreign.framework import Converted as Converted, Framework as Framework
from abstract_api._plugins.additions import (
    ExtraExecutor as ExtraExecutor,
    ExtraKernels as ExtraKernels,
)
from abstract_api._plugins.hooks import (
    API_VERSION as API_VERSION,
    Backend as Backend,
    hookimpl as hookimpl,
)
from abstract_api._plugins.registry import function_from_bytes as function_from_bytes
from abstract_api._support.cache_folder import cache_folder as cache_folder
from abstract_api._support.locks import new_lock as new_lock
from abstract_api._support.public_paths import list_all as _list_all
from abstract_api._support.references import count_references as count_references
from abstract_api._support.spans import compiling as compiling
from abstract_api.backend import dtypes as dtypes, ops as ops

_list_all(globals())
