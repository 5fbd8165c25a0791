"""All that the author of an eager backend imports. docs/extending/backends.md is the guide."""

from abstract_api._array.define.op import Op
from abstract_api._array.index.gathering import check_indices
from abstract_api._core.dtypes import DType
from abstract_api._core.host import HostArray, cast_array, read_only
from abstract_api._core.interfaces import (
    FUNCTION,
    AbstractContext,
    AbstractFunction,
    AbstractOperation,
    AbstractTensorHandle,
    Handles,
)
from abstract_api._core.op_record import OPS, Effect, OpRecord, Signature, Tier
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.buffers import Buffers
from abstract_api._dispatch.executors import Executor, Program
from abstract_api._dispatch.fusions import Fusion, Pairing
from abstract_api._dispatch.immediate import (
    ImmediateContext,
    ImmediateOperation,
    ImmediateTensorHandle,
    Kernel,
)
from abstract_api._eager.context import EagerContext
from abstract_api._eager.host_kernels import host_kernel
from abstract_api._eager.kernel_table import LONGEST_PLAIN_SUM, KernelTable, product_piece
from abstract_api._plugins.additions import ExtraExecutor, ExtraKernels
from abstract_api._plugins.hooks import API_VERSION, Backend, hookimpl
from abstract_api._support.locks import new_lock
from abstract_api._support.references import count_references
from abstract_api._support.spans import compiling
from abstract_api.backend import dtypes, ops

__all__ = [
    "API_VERSION",
    "FUNCTION",
    "LONGEST_PLAIN_SUM",
    "OPS",
    "AbstractContext",
    "AbstractFunction",
    "AbstractOperation",
    "AbstractTensorHandle",
    "Backend",
    "Buffers",
    "DType",
    "EagerContext",
    "Effect",
    "Executor",
    "ExtraExecutor",
    "ExtraKernels",
    "Fusion",
    "Handles",
    "HostArray",
    "ImmediateContext",
    "ImmediateOperation",
    "ImmediateTensorHandle",
    "Kernel",
    "KernelTable",
    "Op",
    "OpRecord",
    "Pairing",
    "Program",
    "Signature",
    "TensorSpec",
    "Tier",
    "cast_array",
    "check_indices",
    "compiling",
    "count_references",
    "dtypes",
    "hookimpl",
    "host_kernel",
    "new_lock",
    "ops",
    "product_piece",
    "read_only",
]
