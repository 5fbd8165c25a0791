"""Guards: what a jitted function reads from outside, and whether that is still as it was traced.

Before a trace, a walk runs the function's bytecode on sets of possible values in place of values,
starting from the real objects, and each read from a real object leaves a guard. An object that goes
where the walk cannot follow *escapes*, and all that it holds is guarded. During the trace, a
witness hands the walk any function of the user's that runs and that the walk has not entered.

Neither sees state that only code which is not followed can reach, such as that of a C extension,
but for the kinds that `origins` and `escapes` list. docs/guide/jit.md gives the limits.

    bytecode     bytecode as steps, for every version of Python
    nodes        the values of the walk
    walk         runs the `frames` of functions until nothing new is found
    witness      watches which functions and branches the trace really runs
    attributes, containers, calls, models, escapes     what each kind of step does to a value
    outside      reading the real objects, which leaves guards
    origins      whose code is followed, and which calls never give the same twice
    checks       the guards themselves, and `contents` what they keep of an array
"""

from abstract_api._transforms.jit.guards.checks import Guards
from abstract_api._transforms.jit.guards.walk import guards_for

__all__ = ["Guards", "guards_for"]
