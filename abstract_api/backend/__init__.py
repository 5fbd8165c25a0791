"""All that the author of a backend imports. docs/architecture.md shows how the parts fit."""

from abstract_api._array.decompose import decompose, promote_inputs
from abstract_api._array.gathering import check_indices
from abstract_api._array.op import Op
from abstract_api._core import attributes, dtypes
from abstract_api._core.attributes import Attrs
from abstract_api._core.dims import is_symbol, substitute, symbols
from abstract_api._core.dtypes import DType
from abstract_api._core.host import HostArray, cast_array, read_only
from abstract_api._core.interfaces import (
    FUNCTION,
    AbstractContext,
    AbstractFunction,
    AbstractOperation,
    AbstractTensorHandle,
    Handles,
    as_handles,
    foreign_handle,
)
from abstract_api._core.op import OPS, Effect, OpRecord, Signature, Tier
from abstract_api._core.shapes import Equality, collect_equalities, unify
from abstract_api._core.source import SourceLine, hide_frames, user_line
from abstract_api._core.specs import TensorSpec, bind_dimensions, with_fresh_symbols
from abstract_api._dispatch.immediate import (
    ImmediateContext,
    ImmediateOperation,
    ImmediateTensorHandle,
    Kernel,
)
from abstract_api._dispatch.plugins import API_VERSION, Backend, hookimpl
from abstract_api._dispatch.scope import Scope, dispatch
from abstract_api._dispatch.tracing import TracingContext, TracingOperation, TracingTensorHandle
from abstract_api._transforms.function import TracedFunction
from abstract_api.backend._eager import EagerContext
from abstract_api.backend._kernels import KernelTable

__all__ = [
    "API_VERSION",
    "FUNCTION",
    "OPS",
    "AbstractContext",
    "AbstractFunction",
    "AbstractOperation",
    "AbstractTensorHandle",
    "Attrs",
    "Backend",
    "DType",
    "EagerContext",
    "Effect",
    "Equality",
    "Handles",
    "HostArray",
    "ImmediateContext",
    "ImmediateOperation",
    "ImmediateTensorHandle",
    "Kernel",
    "KernelTable",
    "Op",
    "OpRecord",
    "Scope",
    "Signature",
    "SourceLine",
    "TensorSpec",
    "Tier",
    "TracedFunction",
    "TracingContext",
    "TracingOperation",
    "TracingTensorHandle",
    "as_handles",
    "attributes",
    "bind_dimensions",
    "cast_array",
    "check_indices",
    "collect_equalities",
    "decompose",
    "dispatch",
    "dtypes",
    "foreign_handle",
    "hide_frames",
    "hookimpl",
    "is_symbol",
    "promote_inputs",
    "read_only",
    "substitute",
    "symbols",
    "unify",
    "user_line",
    "with_fresh_symbols",
]
