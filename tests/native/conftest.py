import numpy as np
import pytest
from guard_pages import guarded, guarded_bytes

import abstract_api as ab
from abstract_native._choice import why_unavailable


@pytest.fixture(autouse=True)
def _needs_machine_code():
    if reason := why_unavailable():
        pytest.skip(reason)


@pytest.fixture
def strict(monkeypatch):
    """`strict(n)` puts results and scratch between guard pages, shares even small loops among three
    threads, and for an odd `n` uses vectors of the next smaller size.
    """
    from abstract_native._codegen import loop_kernels, machine, products
    from abstract_native._runtime import process

    def configure(n):
        buffers, at_end = ab.context("numpy").buffers, bool(n // 2 % 2)

        def arena(size):
            memory = guarded_bytes(size, at_end)
            return memory.ctypes.data, memory

        def allocator(spec):
            return lambda: guarded(np.ones(spec.shape, spec.dtype.numpy), at_end)

        memory = buffers.host_memory._replace(allocator=allocator, threads=lambda: 3)
        monkeypatch.setattr(buffers, "host_memory", memory)
        monkeypatch.setattr(process, "take_arena", arena)
        monkeypatch.setattr(process, "return_arena", lambda arena: None)
        monkeypatch.setattr("abstract_native._codegen.program._LARGEST_ON_STACK", 0)
        monkeypatch.setattr("abstract_native._codegen.program._FEWEST_SHARED_CYCLES", 100)
        monkeypatch.setattr("abstract_native._plan.writer._PIECE", 64)
        monkeypatch.setattr("abstract_native._plan.writer._FEWEST_ROWS", 2)
        if n % 3:
            monkeypatch.setattr(loop_kernels, "_FEWEST_GENERAL", 0)
            monkeypatch.setattr(products, "_FEWEST_GENERAL_CYCLES", 0)
        if n % 2:
            monkeypatch.setattr(machine.Machine, "vector_bytes", (32, 16)[n // 4 % 2])
        forget()
        return at_end

    def forget():
        loop_kernels.loop_kernel.cache_clear()
        products.product_kernel.cache_clear()

    yield configure
    forget()
