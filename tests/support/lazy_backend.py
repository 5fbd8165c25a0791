"""A backend whose arrays are computed only when read, and only by the thread that made them."""

import threading

import numpy as np

from abstract_api.backend import OPS, EagerContext, KernelTable
from abstract_numpy._context import KERNELS


class Lazy:
    def __init__(self, compute, *inputs):
        self.compute, self.inputs, self.thread = compute, inputs, threading.get_ident()
        self.ballast = bytearray(b"x" * 1000)

    def force(self):
        pending = [self]
        while pending:
            node = pending[-1]
            if waiting := [x for x in node.inputs if x.compute]:
                pending += waiting
                continue
            if pending.pop().compute:
                if node.thread != threading.get_ident():
                    raise RuntimeError("there is no such stream in this thread")
                with np.errstate(all="ignore"):
                    node.value = node.compute(*(x.value for x in node.inputs))
                node.compute, node.inputs, node.ballast = None, (), None
        return self.value

    def depth(self):
        """How many steps along its first inputs are yet to be computed."""
        node, count = self, 0
        while node.compute and node.inputs:
            node, count = node.inputs[0], count + 1
        return count


TABLE = KernelTable()


@TABLE.specialize(*(name for name, op in OPS.items() if not (op.multiple or op.decomposition)))
def _put_off(signature, context):
    kernel = KERNELS.find(signature, context)
    return kernel and (lambda *xs: Lazy(kernel, *xs))


class Forgetful(EagerContext):
    """It lacks the hook."""

    def __init__(self):
        super().__init__("lazy", TABLE, capabilities=())

    def from_numpy(self, array):
        return Lazy(np.array(array).view)

    def to_numpy(self, native):
        return np.asarray(native.force())


class Evaluating(Forgetful):
    deepest = 0

    def evaluate(self, arrays):
        for x in arrays:
            self.deepest = max(self.deepest, x.depth())
            x.force()
