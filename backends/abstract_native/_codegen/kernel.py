"""Kernels: the functions that do a program's work, and how they get their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from abstract_native._codegen.builder import Function, Reg, Symbol


class Kernel(NamedTuple):
    """A function `(ptr words, i64 start, i64 stop)` that does some of its `tasks`.

    No task depends on another, so the result is the same however threads share them. The words
    are a pointer to the `numbers`, then one to each array, and then the `helpers`.
    """

    symbol: Symbol
    tasks: int
    cycles: int
    """Roughly what all the tasks take."""
    numbers: tuple[int, ...]
    helpers: tuple[Symbol, ...]


class KernelFunction(Function):
    """A kernel that is being written.

    If it `is_general`, its sizes and strides are arguments. So its text, and with that its machine
    code, also serves other shapes. A small one is quicker with them written in.
    """

    def __init__(self, title: str, arrays: int, is_general: bool) -> None:
        super().__init__(title, "ptr", "i64", "i64")
        self.words, self.start_task, self.stop_task = self.arguments
        self.is_general = is_general
        self._arrays = arrays
        self._numbers: list[int] = []
        self._helpers: list[Symbol] = []
        with self.at_entry():
            self._table = self.words.load("ptr")

    def array(self, i: int, kind: str = "ptr") -> Reg:
        return self.words.at(8 * (1 + i)).load(kind)

    def number(self, n: int) -> Reg:
        if not self.is_general:
            return self.index(n)
        self._numbers.append(n)
        with self.at_entry():
            return self._table.at(8 * (len(self._numbers) - 1)).load("i64")

    def table(self, numbers: Sequence[int]) -> Reg:
        """A pointer to these 64-bit words. Only a general kernel has any."""
        assert self.is_general
        self._numbers += numbers
        return self._table.at(8 * (len(self._numbers) - len(numbers)))

    def divmod(self, x: Reg, n: int) -> tuple[Reg, Reg]:
        divisor = self.number(n)
        return x.binary("udiv", divisor), x.binary("urem", divisor)

    def helper(self, symbol: Symbol) -> Reg:
        """The address of a function that it calls."""
        if not self.is_general:
            return self.address_of(symbol)
        self._helpers.append(symbol)
        return self.array(self._arrays + len(self._helpers) - 1)

    def kernel(self, tasks: int, cycles: int) -> Kernel:
        return Kernel(self.finish(), tasks, cycles, tuple(self._numbers), tuple(self._helpers))
