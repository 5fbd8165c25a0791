"""The processors that code is generated for."""

from __future__ import annotations

from typing import NamedTuple


class Machine(NamedTuple):
    """What LLVM calls a processor, and what the generated code must know of it."""

    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_supported(self) -> bool:
        """Whether it has vectors with a fused multiply-add."""
        if self.is_x86:
            return {"+avx2", "+fma", "+f16c"} <= set(self.features.split(","))
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if "+avx512bw" in self.features else 32 if self.is_x86 else 16

    @property
    def registers(self) -> int:
        return 16 if self.vector_bytes == 32 else 32
