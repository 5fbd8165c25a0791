"""The settings of torch's that a GPU's kernels need, and that torch has only for a whole process.

They are set while any thread launches such a kernel, and put back when the last has done so. Each
only makes results more exact or more repeatable. TF32 is not among them: its flag may be inherited,
which cannot be put back, so convolutions pass it as an argument.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abstract_api.backend import Kernel, new_lock


class Settings:
    """Inside `with settings:`, these attributes of `holder` have these values."""

    def __init__(self, holder: Any, **wanted: bool) -> None:
        self._holder, self._wanted = holder, wanted
        self._lock = new_lock()
        self._users = 0
        self._changed: list[str] = []

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            for name, value in self._wanted.items():
                if getattr(self._holder, name) != value:
                    self._changed.append(name)
                    setattr(self._holder, name, value)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            while self._changed and not self._users:
                name = self._changed.pop()
                setattr(self._holder, name, not self._wanted[name])

    def around(self, kernel: Kernel) -> Kernel:
        """`kernel`, run with these settings."""

        def run(*arrays: Tensor) -> Any:
            with self:
                return kernel(*arrays)

        return run


SUMS_IN_FLOAT32 = Settings(
    torch.backends.cuda.matmul,
    allow_bf16_reduced_precision_reduction=False,
    allow_fp16_reduced_precision_reduction=False,
    allow_fp16_accumulation=False,
)
"""Otherwise cuBLAS may add up the parts of a 16-bit product in 16 bits."""
REPEATABLE_CUDNN = Settings(torch.backends.cudnn, deterministic=True)
"""Otherwise cuDNN may add up a weight's gradient in whatever order its threads arrive."""
