"""What a tracing backend needs besides `abstract_api.backend`."""

from abstract_api._array.define.decompose import decompose, decompose_for, promote_inputs
from abstract_api._core.attributes import Attrs
from abstract_api._core.dims import bounds, is_symbol, namesake, same, substitute, symbols
from abstract_api._core.executable import Consuming, Loan
from abstract_api._core.expression import Expression, complexity
from abstract_api._core.interfaces import as_handles, foreign_handle
from abstract_api._core.op_record import why_missing
from abstract_api._core.shapes import Equality, collect_equalities, unify
from abstract_api._core.specs import bind_dimensions, with_fresh_symbols
from abstract_api._dispatch.scope import Scope, active, dispatch, placement, restoring_scope
from abstract_api._dispatch.tracing import (
    TracingContext,
    TracingOperation,
    TracingTensorHandle,
    record,
)
from abstract_api._eager.blockwise_reductions import reduce_in_blocks
from abstract_api._eager.compiled_updates import consuming_update
from abstract_api._support.atomic import replacing
from abstract_api._support.call_site import SourceLine, hide_frames, on_behalf_of, user_line
from abstract_api._support.locks import cached_property
from abstract_api._support.meter import Meter
from abstract_api._support.printable import printable
from abstract_api._support.suggest import suggest
from abstract_api._transforms.base.leaves import array_for
from abstract_api._transforms.jit.function import TENSOR, Convention, TracedFunction
from abstract_api._transforms.jit.saved_tree import Outline

__all__ = [
    "TENSOR",
    "Attrs",
    "Consuming",
    "Convention",
    "Equality",
    "Expression",
    "Loan",
    "Meter",
    "Outline",
    "Scope",
    "SourceLine",
    "TracedFunction",
    "TracingContext",
    "TracingOperation",
    "TracingTensorHandle",
    "active",
    "array_for",
    "as_handles",
    "bind_dimensions",
    "bounds",
    "cached_property",
    "collect_equalities",
    "complexity",
    "consuming_update",
    "decompose",
    "decompose_for",
    "dispatch",
    "foreign_handle",
    "hide_frames",
    "is_symbol",
    "namesake",
    "on_behalf_of",
    "placement",
    "printable",
    "promote_inputs",
    "record",
    "reduce_in_blocks",
    "replacing",
    "restoring_scope",
    "same",
    "substitute",
    "suggest",
    "symbols",
    "unify",
    "user_line",
    "why_missing",
    "with_fresh_symbols",
]
