"""`debug_nans`: stopping at the first NaN."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident

import numpy as np

from abstract_api._core import dtypes as dt
from abstract_api._core.interfaces import Handles
from abstract_api._core.op_record import OpRecord
from abstract_api._dispatch.scope import ACTIVE, placement
from abstract_api._support.call_site import user_line
from abstract_api._tools.observer import ObserverContext, values_of
from abstract_api.errors import NaNError


@contextmanager
def debug_nans() -> Iterator[None]:
    """Inside `with ab.debug_nans():`, the first op that gives NaN raises `NaNError`.

    The error names the op and its line, also under `jit` and in the backward pass. Compiled
    functions run op by op meanwhile, so this is slow.
    """
    token = ACTIVE.set((ObserverContext("debug_nans", placement(), _check), get_ident()))
    try:
        yield
    finally:
        ACTIVE.reset(token)


def _have_nan(handles: Handles) -> bool:
    return any(h.dtype in dt.FLOATING and np.isnan(values_of(h)).any() for h in handles)


def _check(op: OpRecord, inputs: Handles, outputs: Handles) -> None:
    if _have_nan(outputs):
        specs = ", ".join(str(handle.spec) for handle in inputs)
        cause = "an input already had one" if _have_nan(inputs) else "its inputs had none"
        raise NaNError(f"{op.name}({specs}) gave NaN at {user_line()}; {cause}")
