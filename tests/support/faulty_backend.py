"""The numpy backend with some kernels replaced, for tests of the tools that find faults."""

from abstract_api.backend import OPS, KernelTable, dtypes
from abstract_numpy._context import NumpyContext
from abstract_numpy._kernels import KERNELS


def backend_with(supported=dtypes.ALL_DTYPES, **kernels):
    table = KernelTable()
    table.specialize(*OPS)(KERNELS.find)
    table.add(kernels)
    return NumpyContext("faulty", table, supported)
