"""Compiling functions with LLVM and loading them. A function is loaded once, and then shared."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import os
import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from abstract_api.backend import new_lock
from abstract_native._codegen.builder import Symbol
from abstract_native._codegen.machine import Machine
from abstract_native._runtime import disk_cache

_SETTINGS = 1
"""Raise it with any change to `object_code`, so that old objects on disk are not used."""
_lock = new_lock()
# A fork waits for LLVM, as the child could not finish what it is doing for another thread.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Library:
    """Loaded code. It is freed with the last program that uses it."""

    def __init__(self, tracker: Any, symbols: Iterable[Symbol], needs: Iterable[Library]) -> None:
        self._kept_alive = tracker, tuple(needs)
        self.addresses: dict[str, int] = {s.name: tracker[s.name] for s in symbols}


_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@functools.cache
def _jit() -> Any:
    return llvm.create_lljit_compiler(use_jit_link=True)


@functools.cache
def host_machine() -> Machine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return Machine(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )


def _target_machine(machine: Machine, level: int) -> Any:
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, level, "pic", "small")


def reachable(roots: Iterable[Symbol], stop_at: Iterable[str] = ()) -> list[Symbol]:
    """`roots` and all the functions that they call, callees first."""
    found: dict[str, Symbol] = {}

    def visit(symbol: Symbol) -> None:
        if symbol.name not in found and symbol.name not in stop_at:
            for callee in symbol.callees:
                visit(callee)
            found[symbol.name] = symbol

    for root in roots:
        visit(root)
    return list(found.values())


def module_text(symbols: Sequence[Symbol]) -> str:
    """An LLVM module that defines these functions, and declares what else they call."""
    names = {symbol.name for symbol in symbols}
    declared = {line for symbol in symbols for line in symbol.externals}
    declared |= {c.declaration for symbol in symbols for c in symbol.callees if c.name not in names}
    return "\n".join([*sorted(declared), *(symbol.definition for symbol in symbols)])


def object_code(text: str, machine: Machine, level: int = 1) -> bytes:
    """Vectors and loops are already as they should be, so little runs but the code generator."""
    with _lock:
        target = _target_machine(machine, level)
        context = llvm.create_context()
        module = llvm.parse_assembly(text, context)
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        builder = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(1))
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_dead_code_elimination_pass()
        passes.run(module, builder)
        code: bytes = target.emit_object(module)
        for resource in passes, builder, module, context:
            resource.close()
        return code


def load(root: Symbol) -> tuple[int, Library]:
    """The address of a function, and what must be kept alive while that is used."""
    with _lock:
        libraries = dict(_loaded.items())
        symbols = reachable([root], libraries)
        # The callees are a library of their own, which may outlive a program that is one of many.
        for part in filter(None, (symbols[:-1], symbols[-1:])):
            library = _link(part, libraries)
            libraries.update(dict.fromkeys(library.addresses, library))
            _loaded.update(dict.fromkeys(library.addresses, library))
        return libraries[root.name].addresses[root.name], libraries[root.name]


def _link(symbols: Sequence[Symbol], libraries: dict[str, Library]) -> Library:
    machine, text = host_machine(), module_text(symbols)
    level = 0 if all(symbol.is_cold for symbol in symbols) else 1
    settings = f"{_SETTINGS} {level} {llvmlite.__version__} {machine}"
    key = hashlib.sha256(f"{settings}\n{text}".encode()).hexdigest()
    code = disk_cache.read(key)
    if code is None:
        disk_cache.write(key, code := object_code(text, machine, level))
    needs = {c.name: libraries[c.name] for s in symbols for c in s.callees if c.name in libraries}
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, library in needs.items():
        builder.import_symbol(name, library.addresses[name])
    for name in {name for s in symbols for name in re.findall(r"@(Py\w+)", "".join(s.externals))}:
        builder.import_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    for symbol in symbols:
        builder.export_symbol(symbol.name)
    return Library(builder.link(_jit(), f"library{next(_numbers)}"), symbols, set(needs.values()))
