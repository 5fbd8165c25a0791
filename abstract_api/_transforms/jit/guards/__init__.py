"""Guards: checks that what a jitted function read from outside is still as it was when traced.

    config = {"rate": 0.1, "name": "run 1"}

    @ab.jit
    def scale(x):
        return x * config["rate"]

The graph holds 0.1 as a constant, and the arguments do not say when that goes stale. So the trace
is stored with guards, which every call checks before it uses the graph. Here the main ones are:

    the global `config` is still the same dict
    `config["rate"]` is still 0.1

A new rate means a new trace, and a new name does not. The guards are found in three stages.

1. The *walk*, before the trace, is an abstract interpretation of the function's bytecode. A
   variable holds the set of *nodes* that it may be, and none of the user's code runs. Each read of
   a global, a closure variable, an attribute or an item of an existing object leaves a guard. The
   walk enters the user's functions, and repeats until no set grows. An object that is passed to
   code which the walk does not enter *escapes*, and then everything in it is guarded.
2. The *monitor*, during the trace, sees each Python function start. It hands the walk any of the
   user's that it has missed, such as a `__post_init__` that `dataclasses.replace` calls.
3. `Guards.finish`, after the trace, checks every guard once. One that fails already shows a side
   effect, so the trace is not cached. Nor is one that read something *unguardable*, like a clock.

State that only code outside the walk can reach, such as a C extension's, is not seen, but for the
kinds in `origins` and `escapes`. See docs/guide/jit.md for the limits and docs/internals/jit.md
for the call path. The modules, in the order in which to read them:

    checks       `Guards`: the only part that runs at every call
    walk         `guards_for`, the entry point, and the loop that runs to a fixed point
    nodes        the abstract values
    bytecode     decodes any version of Python's bytecode into simple statements
    frames       interprets the statements of one function
    outside      reads the existing objects, and adds a guard for each read
    attributes, containers, calls     what `a.b`, `a[b]` and `a(b)` do to nodes
    models       what `len`, `getattr` and other functions do, so their arguments need not escape
    escapes      guards an object whole
    contents     snapshots of arrays, random generators and caches
    origins      whose code is entered, and which functions are unguardable
    monitor      the `sys.settrace` hook
"""

from abstract_api._transforms.jit.guards.checks import Guards
from abstract_api._transforms.jit.guards.walk import guards_for

__all__ = ["Guards", "guards_for"]
