"""What an executor is given, and executors that a plugin adds to someone else's backend."""

import numpy as np
import pytest
from faulty_backend import backend_with

import abstract_api as ab

PLUGIN = """
from abstract_api.backend import ExtraExecutor, hookimpl

ABSTRACT_API_VERSION = 1

def create(context):
    print("made for", context)
    def executor(program):
        print(*[step.op.name for step in program.region.steps])
        return program.run
    return executor

@hookimpl
def abstract_api_executors():
    return [ExtraExecutor("numpy", "listing", create)]
"""
PROGRAM = """if True:
    import abstract_api as ab
    for f in ab.exp, ab.negative:
        print(ab.jit(f, executor="listing")(ab.zeros(1)).tolist())"""


@pytest.fixture
def offered():
    """Runs on a backend whose executors "takes" and "declines" list what they are offered."""
    context, programs = backend_with(), []
    context.buffers = ab.context("numpy").buffers
    context.executors = {
        "takes": lambda program: programs.append(program) or program.run_in_place,
        "declines": programs.append,
    }
    with context:
        yield programs


def op_names(program):
    return {step.op.name for step in program.region.steps}


@pytest.mark.parametrize("executor", ["takes", "declines"])
def test_an_executor_is_offered_the_bodies_that_run(offered, executor):
    def f(x):
        def body(x, _):
            return ab.cond(x < 0, lambda: ab.sin(x), lambda: ab.sqrt(x)), None

        return ab.scan(body, x, ab.zeros(2))[0]

    jitted = ab.jit(f, executor=executor)
    assert [jitted(ab.asarray(x)).item() for x in (16.0, 81.0)] == [2, 3]
    assert [op_names(p) & {"scan", "cond", "sin", "sqrt"} for p in offered] == [
        {"scan"},
        {"cond"},
        {"sqrt"},
    ]


def test_without_an_executor_no_body_is_offered(offered):
    assert ab.jit(lambda x: ab.while_loop(lambda x: x < 3, lambda x: x + 1, x))(ab.ones(())) == 3
    assert not offered


def test_the_region_owns_what_the_executor_may_write_to(offered):
    f = ab.jit(lambda w, n, g: w - g, donate_argnums=(0, 1), executor="takes")
    assert f(ab.ones(2), ab.asarray(1), ab.ones(2)).tolist() == [0, 0]
    (program,) = offered
    assert (program.donated, program.region.owned) == ({0: 0}, {0})


def test_a_body_is_given_the_carry_that_it_updates_and_spoils_no_argument(offered):
    def fill(cache):
        def body(carry, i):
            return (carry[0].at[i].set(carry[1]), carry[1] + 1), None

        return ab.scan(body, (cache, ab.asarray(1.0)), ab.arange(3))[0][0]

    array = np.zeros(4, np.float32)
    assert ab.jit(fill, executor="takes")(ab.asarray(array)).tolist() == [1, 2, 3, 0]
    assert not array.any()
    assert [dict(program.donated) for program in offered] == [{}, {0: 0}]


def test_a_plugin_adds_an_executor_to_numpy(install, python):
    install("lister", PLUGIN)
    lines = python("-c", PROGRAM).splitlines()
    assert lines == ["made for numpy", "exp", "[1.0]", "negative", "[-0.0]"]
    assert "the executor listing to numpy" in python("-m", "abstract_api", "backends")
    command = (
        "-m",
        "abstract_api",
        "conformance",
        "numpy",
        "--executors",
        "-k",
        "floor-float32 and listing",
    )
    assert "2 passed, 0 failed" in python(*command)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (
            [PLUGIN.replace('"numpy"', '"torch"')],
            "numpy has no executor 'listing'. It has 'python', 'native'.",
        ),
        ([PLUGIN.replace('"listing"', '"other"')], "'other'"),
        ([PLUGIN.replace("create)]", "lambda _: 1 / 0)]")], "p0 cannot make its executor"),
        ([PLUGIN, PLUGIN], "the plugins p0 and p1 each add an executor 'listing' to numpy"),
    ],
)
def test_an_executor_that_cannot_be_had_is_explained(install, python, sources, message):
    for i, source in enumerate(sources):
        install(f"p{i}", source)
    assert message in python("-c", PROGRAM, status=1)


def with_default_executor(executor):
    context = backend_with()
    context.buffers = ab.context("numpy").buffers
    context.executor = lambda name: executor
    return context


def test_a_default_executor_is_given_donations_and_may_call_run_twice():
    def warming_up(program):
        assert program.donated == {0: 0}
        return lambda *xs: (program.run(*xs), program.run(*xs))[1]

    with with_default_executor(warming_up):
        f = ab.jit(lambda x, i: x.at[i].add(1), donate_argnums=0)
        assert f(ab.zeros(3), ab.asarray(0)).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    "run", [lambda x: x, lambda x: (), lambda x: (x[:1],), lambda x: (x.astype(float),), 3]
)
def test_an_executor_that_gives_something_else_than_the_results_is_refused(run):
    with with_default_executor(lambda program: run):
        f = ab.jit(ab.exp)
        for _ in range(2):
            with pytest.raises(ab.errors.BackendError, match=r"an executor gave .* for exp"):
                f(ab.zeros(3))
