"""The functions that every program shares: its entry from Python, calls back, and the thread pool.

A call has a *table* of 64-bit words: the header below, and then the addresses of its arrays.
"""

from __future__ import annotations

import functools

from abstract_native._codegen.builder import Function, Reg, Symbol, Variable
from abstract_native._codegen.machine import Machine

# The header. The first word holds the program on entry, and from then on Python's thread state.
_PROGRAM, _HOST, _POOL, _THREADS, ARENA, HEADER = range(6)

MOST_THREADS = 64
# The pool's memory, in bytes. Words that different threads write have a cache line each.
_LINE = 128
_BUSY, _EPOCH, _ACTIVE = 0, _LINE, 2 * _LINE
_IS_OPEN, _KERNEL, _ARGUMENTS, _TASKS, _SHARES, _CHUNK = range(_EPOCH + 8, _EPOCH + 56, 8)
SEATS = 3 * _LINE
SEAT_BYTES = _LINE
"""Each thread has a seat: the next task of its share, and what it sleeps on."""
_NEXT, _ASLEEP, LOCK, POOL_OF_SEAT, NUMBER = range(0, 40, 8)
POOL_BYTES = SEATS + MOST_THREADS * SEAT_BYTES
# A worker sleeps after about a tenth of a millisecond without work, to leave its core to others.
_SPINS = 4000


def _atomic_load(pointer: Reg) -> Reg:
    return pointer.fn.emit("i64", 0, f"load atomic i64, {pointer} seq_cst, align 8")


def atomic(name: str, pointer: Reg, x: Reg | int) -> Reg:
    """Change a word, and give what it was."""
    return pointer.fn.emit("i64", 0, f"atomicrmw {name} {pointer}, {pointer.fn.index(x)} seq_cst")


def _pause(fn: Function, machine: Machine) -> None:
    if machine.is_x86:
        fn.call("llvm.x86.sse2.pause", [])
    else:
        fn.call("llvm.aarch64.isb", [fn.literal(15, "i32")])


@functools.cache
def entry() -> Symbol:
    """A built-in function of Python's: `run(program, host, pool, threads, arena, *arrays)`.

    Each argument but `host` is an int or a NumPy array, whose address is the word after its head.
    The program runs without the GIL. If it fails, Python's exception has been set.
    """
    fn = Function("entry", "ptr", "ptr", "i64")
    _, objects, count = fn.arguments
    table = fn.emit("ptr", 0, f"alloca i64, {count}")
    head = object.__basicsize__
    int_type = objects.load("ptr").at(head - 8).load("ptr")
    with fn.loop(0, count) as i:
        item, word = objects.at(i * 8).load("ptr"), table.at(i * 8)
        word.store(item)
        is_int = item.at(head - 8).load("ptr").equals(int_type)
        with fn.when(is_int):
            word.store(fn.call("PyLong_AsVoidPtr", [item], "ptr"))
        with fn.when(~is_int & i.differs(_HOST)):
            word.store(item.at(head).load("ptr"))
    program = table.at(8 * _PROGRAM).load("ptr")
    table.store(fn.call("PyEval_SaveThread", [], "ptr"))
    has_failed = fn.call(program, [table], "i1")
    fn.call("PyEval_RestoreThread", [table.load("ptr")])
    with fn.when(has_failed):
        fn.leave(Reg(fn, "ptr", 0, "null"))
    return fn.finish(fn.call("PyBool_FromLong", [fn.index(1)], "ptr"))


@functools.cache
def call_host() -> Symbol:
    """`(table, number, pointers)` calls `host(number, pointers)`, and says whether that raised."""
    fn = Function("call_host", "ptr", "i64", "ptr")
    table, number, pointers = fn.arguments
    fn.call("PyEval_RestoreThread", [table.load("ptr")])
    text = fn.allocate("i32")
    text.store(fn.literal(int.from_bytes(b"LL", "little"), "i32"))
    fn.declare("declare ptr @PyObject_CallFunction(ptr, ptr, ...)")
    host, address = table.at(8 * _HOST).load("ptr"), pointers.cast("ptrtoint", "i64")
    call = f"call ptr (ptr, ptr, ...) @PyObject_CallFunction({host}, {text}, {number}, {address})"
    result = fn.emit("ptr", 0, call)
    fn.call("Py_DecRef", [result])
    table.store(fn.call("PyEval_SaveThread", [], "ptr"))
    return fn.finish(result.equals(Reg(fn, "ptr", 0, "null")))


@functools.cache
def _work() -> Symbol:
    """`(pool, number)` does that thread's share of the open job, then helps the others."""
    fn = Function("work", "ptr", "i64")
    pool, number = fn.arguments
    kernel, arguments = pool.at(_KERNEL).load("ptr"), pool.at(_ARGUMENTS).load("ptr")
    tasks, shares, chunk = (pool.at(word).load("i64") for word in (_TASKS, _SHARES, _CHUNK))
    with fn.when(number < shares), fn.loop(0, shares) as i:
        share = (number + i).binary("urem", shares)
        end = (tasks * (share + 1)).binary("udiv", shares)
        with fn.forever() as done:
            start = atomic("add", pool.at(share * SEAT_BYTES + (SEATS + _NEXT)), chunk)
            fn.jump(done, start >= end)
            fn.call(kernel, [arguments, start, (start + chunk).intrinsic("smin", end)])
    return fn.finish()


@functools.cache
def share(machine: Machine) -> Symbol:
    """`(table, kernel, arguments, tasks)` runs a kernel on as many threads as the call may use.

    The caller works too, and waits only for tasks that a worker has begun. So a worker that is slow
    to wake, or whose core is busy, costs nothing. While the pool serves one call, others run alone.
    """
    fn = Function("share", "ptr", "ptr", "ptr", "i64")
    table, kernel, arguments, tasks = fn.arguments
    pool = table.at(8 * _POOL).load("ptr")
    shares = table.at(8 * _THREADS).load("i64").intrinsic("smin", tasks)
    alone, zero = fn.new_label(), fn.index(0)
    fn.jump(alone, shares < 2)
    fn.jump(alone, atomic("xchg", pool.at(_BUSY), 1).differs(0))
    chunk = tasks.binary("udiv", shares * 8).intrinsic("smax", 1)
    job = {_KERNEL: kernel, _ARGUMENTS: arguments, _TASKS: tasks, _SHARES: shares, _CHUNK: chunk}
    for word, x in job.items():
        pool.at(word).store(x)
    with fn.loop(0, shares) as i:
        pool.at(i * SEAT_BYTES + (SEATS + _NEXT)).store((tasks * i).binary("udiv", shares))
    atomic("xchg", pool.at(_IS_OPEN), 1)
    atomic("add", pool.at(_EPOCH), 1)
    with fn.loop(1, shares) as i:
        seat = pool.at(i * SEAT_BYTES + SEATS)
        with fn.when(atomic("xchg", seat.at(_ASLEEP), 0).differs(0)):
            fn.call("PyThread_release_lock", [seat.at(LOCK).load("ptr")])
    fn.call(_work(), [pool, zero])
    atomic("xchg", pool.at(_IS_OPEN), 0)
    spins = Variable(zero)
    with fn.forever() as done:
        fn.jump(done, _atomic_load(pool.at(_ACTIVE)).equals(0))
        _pause(fn, machine)
        spins.set(spins.get() + 1)
        with fn.when(spins.get() > _SPINS):  # The worker may be waiting for this very core.
            fn.call("sched_yield", [], "i32")
    atomic("xchg", pool.at(_BUSY), 0)
    fn.leave()
    fn.start(alone)
    fn.call(kernel, [arguments, zero, tasks])
    return fn.finish()


@functools.cache
def worker(machine: Machine) -> Symbol:
    """`(seat)` is the life of a thread of the pool. It never returns."""
    fn = Function("worker", "ptr")
    (seat,) = fn.arguments
    pool, number = seat.at(POOL_OF_SEAT).load("ptr"), seat.at(NUMBER).load("i64")
    seen, spins = Variable(fn.index(0)), Variable(fn.index(0))
    with fn.forever():
        epoch = _atomic_load(pool.at(_EPOCH))
        with fn.when(epoch.differs(seen.get())):
            seen.set(epoch)
            atomic("add", pool.at(_ACTIVE), 1)
            with fn.when(_atomic_load(pool.at(_IS_OPEN)).differs(0)):
                fn.call(_work(), [pool, number])
            atomic("sub", pool.at(_ACTIVE), 1)
            with fn.when(number < _atomic_load(pool.at(_SHARES))):
                spins.set(fn.index(0))
        _pause(fn, machine)
        spins.set(spins.get() + 1)
        with fn.when(spins.get() > _SPINS):
            spins.set(fn.index(0))
            atomic("xchg", seat.at(_ASLEEP), 1)
            # A job may have come in between. Whoever clears the flag decides: if the caller did,
            # it releases the lock, which must then be taken.
            must_wait = Variable(_atomic_load(pool.at(_EPOCH)).equals(seen.get()))
            with fn.when(~must_wait.get()):
                must_wait.set(atomic("xchg", seat.at(_ASLEEP), 0).equals(0))
            with fn.when(must_wait.get()):
                lock = seat.at(LOCK).load("ptr")
                fn.call("PyThread_acquire_lock", [lock, fn.literal(1, "i32")], "i32")
    return fn.finish()
