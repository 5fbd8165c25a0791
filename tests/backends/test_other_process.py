"""What the backend API has for a device in another process."""

import numpy as np
import pytest

import abstract_api as ab
from abstract_api.backend import EagerContext, KernelTable, function_from_bytes


def test_a_function_as_bytes_is_its_file(tmp_path):
    function = ab.trace(lambda x: x * ab.asarray([1.0, 2.0]), ab.TensorSpec((None, 2)))
    function.save(tmp_path / "f")
    assert function.to_bytes() == (tmp_path / "f").read_bytes()
    assert function_from_bytes(function.to_bytes())(ab.ones((1, 2))).tolist() == [[1, 2]]
    with pytest.raises(ab.errors.FormatError, match="cannot load these bytes"):
        function_from_bytes(function.to_bytes()[:-30])
    with pytest.raises(ab.errors.ArgumentError, match="takes bytes"):
        function_from_bytes("f")


def test_flat_bytes_leave_out_what_a_file_cannot_hold():
    function = ab.trace(lambda x, f: {"y": f(x)}, ab.TensorSpec(()), ab.square)
    with pytest.raises(ab.errors.FormatError):
        function.to_bytes()
    results = function_from_bytes(function.to_bytes(flat=True))(ab.asarray(3.0))
    assert [y.item() for y in ab.tree.leaves(results)] == [9]


class Far(EagerContext):
    may_borrow = False
    from_numpy = staticmethod(np.array)

    def __init__(self, name):
        kernels = KernelTable()
        kernels.add_from(np, "copy")
        super().__init__(name, kernels)
        self.reads = 0

    def to_numpy(self, native):
        self.reads += 1
        return native

    def receive_native(self, source):
        return source.native.copy() if isinstance(source.context, Far) else None


def test_a_move_and_a_copy_can_avoid_the_host():
    a, b = Far("a"), Far("b")
    y = ab.asarray(ab.asarray([1, 2]).to_device(a).to_device(b), copy=True)
    assert (a.reads, b.reads, y.device) == (0, 0, b)
    assert y.tolist() == [1, 2]
