"""What a tracing backend needs besides `abstract_api.backend`."""

from abstract_api._array.define.decompose import (
    decompose as decompose,
    decompose_for as decompose_for,
    promote_inputs as promote_inputs,
)
from abstract_api._core.attributes import Attrs as Attrs
from abstract_api._core.consuming import Consuming as Consuming
from abstract_api._core.dims import (
    bounds as bounds,
    is_symbol as is_symbol,
    namesake as namesake,
    same as same,
    substitute as substitute,
    symbols as symbols,
)
from abstract_api._core.expression import Expression as Expression, complexity as complexity
from abstract_api._core.interfaces import as_handles as as_handles, foreign_handle as foreign_handle
from abstract_api._core.op_record import why_missing as why_missing
from abstract_api._core.shapes import (
    Equality as Equality,
    collect_equalities as collect_equalities,
    unify as unify,
)
from abstract_api._core.specs import (
    bind_dimensions as bind_dimensions,
    with_fresh_symbols as with_fresh_symbols,
)
from abstract_api._dispatch.scope import (
    Scope as Scope,
    active as active,
    dispatch as dispatch,
    placement as placement,
)
from abstract_api._dispatch.tracing import (
    TracingContext as TracingContext,
    TracingOperation as TracingOperation,
    TracingTensorHandle as TracingTensorHandle,
    record as record,
)
from abstract_api._foreign.procedure import Procedure as Procedure
from abstract_api._support.atomic import replacing as replacing
from abstract_api._support.call_site import (
    SourceLine as SourceLine,
    hide_frames as hide_frames,
    on_behalf_of as on_behalf_of,
    user_line as user_line,
)
from abstract_api._support.locks import cached_property as cached_property
from abstract_api._support.meter import Meter as Meter
from abstract_api._support.printable import printable as printable
from abstract_api._support.public_paths import list_all as _list_all
from abstract_api._support.suggest import suggest as suggest
from abstract_api._transforms.base.leaves import array_for as array_for
from abstract_api._transforms.jit.function import (
    TENSOR as TENSOR,
    Convention as Convention,
    TracedFunction as TracedFunction,
)
from abstract_api._transforms.jit.saved_tree import Outline as Outline

_list_all(globals())
