"""Ops and kernels that plugins add. Each test has a process of its own, as plugins load once."""

import json
import shutil
import textwrap
import tomllib
from pathlib import Path

import pytest

import abstract_api as ab
from abstract_api._plugins.registry import _is_for
from abstract_api.backend import KernelTable, dtypes, ops
from abstract_api.errors import ArgumentError

EXAMPLE = Path(__file__).parents[2] / "examples" / "swiglu_plugin"


@pytest.fixture
def swiglu(register, tmp_path):
    shutil.copytree(EXAMPLE / "abstract_swiglu", tmp_path / "abstract_swiglu")
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    ((name, module),) = project["entry-points"]["abstract_api"].items()
    return register(name, module)


@pytest.fixture
def run(python):
    def run_program(source, **env):
        return python("-c", "import abstract_api as ab\n" + textwrap.dedent(source), **env)

    return run_program


def test_the_example_op_works_under_every_transform_on_both_backends(swiglu, run):
    output = run("""
        import numpy as np, torch
        from abstract_swiglu import swiglu

        def reference(x):
            gate, value = x.chunk(2, -1)
            return (torch.nn.functional.silu(gate) * value).sin().sum()

        def loss(x):
            return ab.sum(ab.sin(swiglu(x)))

        x = np.random.default_rng(0).normal(size=(3, 2, 4))
        saved = ab.trace(ab.vmap(ab.grad(loss)), ab.TensorSpec(("n", 2, "m"), ab.float64))
        assert [op.type for op in saved.operations].count("swiglu.gate") == 1
        saved.save("f.graph")
        ways = [ab.grad(loss), ab.jit(ab.vmap(ab.grad(loss))), ab.load_function("f.graph")]
        for device in "numpy", "torch:cpu":
            tensor = ab.asarray(x, device=device)
            for f in ways:
                np.testing.assert_allclose(f(tensor), torch.func.grad(reference)(torch.tensor(x)))
            wanted = torch.autograd.functional.hessian(reference, torch.tensor(x))
            np.testing.assert_allclose(ab.hessian(loss)(tensor), wanted, atol=1e-14)
            with torch.profiler.profile() as profile:
                ab.jit(swiglu)(tensor)
            print("used", "aten::mul_" in {event.key for event in profile.key_averages()})
        from abstract_conformance._checks.collection import collect
        for backend in "numpy", "torch:cpu", "graph":
            results = [check.run() for check in collect(backend, lambda name: "swiglu" in name)]
            assert len(results) > 10 and {r.status.value for r in results} == {"passed"}, results
    """)
    assert [line for line in output.splitlines() if "used" in line] == ["used False", "used True"]


def test_a_graph_loads_its_plugin_by_itself_or_names_the_one_that_is_missing(swiglu, run):
    run("""
        from abstract_swiglu import swiglu
        ab.trace(swiglu, ab.TensorSpec((2,))).save("f.graph")
    """)
    load = """
        try:
            print(ab.load_function("f.graph")(ab.asarray([100.0, 2.0])).item())
        except ab.errors.FormatError as error:
            print(error)
    """
    assert run(load) == "200.0\n"
    skipped = run(load, ABSTRACT_API_SKIP_PLUGINS="other,swiglu")
    assert "plugin 'swiglu', which is not available: it is named in $ABSTRACT" in skipped
    shutil.rmtree(swiglu)
    assert "'swiglu.gate'. It comes from the plugin 'swiglu', which is not installed" in run(load)


def kernels(table, device="numpy", priority=0):
    return f"""
        import numpy as np
        from abstract_api.backend import ExtraKernels, KernelTable, dtypes, hookimpl
        ABSTRACT_API_VERSION = 1

        def table():
            kernels = KernelTable()
            {table}
            return kernels

        @hookimpl
        def abstract_api_kernels():
            return [ExtraKernels({device!r}, table, priority={priority})]
    """


def giving(op, number, dtypes="dtypes.ALL_DTYPES"):
    return f"kernels.add({{{op!r}: lambda x, *_, **__: np.full_like(x, {number})}}, {dtypes})"


def test_which_kernel_serves(install, run):
    single = "frozenset([dtypes.float32])"
    install("low", kernels("; ".join([giving("sin", 1), giving("cos", 1), giving("gelu", 1)])))
    install("high", kernels(giving("sin", 2, single), priority=1))
    install("rival", kernels(giving("cos", 3, single)))
    install("shy", kernels("kernels.specialize('sin', 'tan')(lambda *_: None)", priority=9))
    install("elsewhere", kernels("1 / 0", device="num"))
    program = """
        import json
        def attempt(f, dtype):
            try:
                return f(ab.zeros(1, dtype=dtype)).item()
            except ab.errors.BackendError as error:
                return str(error)
        functions = ab.sin, ab.cos, ab.tan, ab.nn.gelu
        eager, jitted = (
            [attempt(wrap(f), dtype) for f in functions for dtype in (ab.float32, ab.float64)]
            for wrap in (lambda f: f, ab.jit)
        )
        assert eager == jitted
        print(json.dumps(eager))
    """
    found = json.loads(run(program))
    assert found[:2] + found[3:] == [2, 1, 1, 0, 0, 1, 1]
    assert "cos on float32: the plugins low and rival each have a kernel for numpy" in found[2]
    assert json.loads(run(program, ABSTRACT_API_SKIP_PLUGINS="low")) == [2, 0, 3, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("first", ["pass", "import plugin_eager"])
def test_a_plugin_may_run_ops_while_it_is_imported(install, run, first):
    head = "\n        import abstract_api as ab; ZERO = ab.sin(ab.zeros(1))"
    install("eager", head + kernels(giving("sin", 1)))
    assert run(f"{first}; print(ab.sin(ab.zeros(1)).item())") == "1.0\n"


def test_no_optimisation_goes_around_a_plugins_kernel(install, run):
    install("odd", kernels("; ".join([giving("sin", 1), giving("update_slice", 5)])))
    program = """
        for size in 10, 50_000, 1_000_000:
            x = ab.zeros(size)
            print(ab.jit(lambda x: ab.sin(x + 2) * 3)(x)[-1].item())
            print(ab.jit(lambda x: (x + 2).at[0].set(7))(x)[-1].item(), x.at[0].set(7)[-1].item())
    """
    assert run(program).split() == ["3.0", "5.0", "5.0"] * 3


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("import absent", "the plugin bad cannot load its kernels (ModuleNotFoundError"),
        ("kernels.specialize('sin')(lambda *_: 1 / 0)", "the plugin bad failed on sin"),
    ],
)
def test_a_plugin_whose_kernels_fail_is_named(install, run, table, message):
    install("bad", kernels(table))
    assert message in run("ab.sin(ab.ones(1))", status=1)


def test_an_op_with_no_decomposition_runs_only_where_it_has_a_kernel(install, run):
    own = """
        from abstract_api.backend import ops
        CUBE = ops.define_elementwise(
            "{}.cube", "x", lambda g, y, x: 3 * g * x * x, dtype=ops.promoting(dtypes.FLOATING)
        )

        @hookimpl
        def abstract_api_ops():
            return [CUBE]
    """
    table = "kernels.add({'fast.cube': lambda x: x**3}, frozenset([dtypes.float32]))"
    install("fast", kernels(table) + own.format("fast"))
    install("thief", kernels("pass") + own.format("other"))
    output = run("""
        from plugin_fast import CUBE
        print(ab.vmap(ab.value_and_grad(CUBE))(ab.asarray([2.0]))[1].item())
        print(*[info.reason for info in ab.backends() if info.name == "thief"])
        try:
            CUBE(ab.ones(1, dtype=ab.float64))
        except ab.errors.UnsupportedError as error:
            print(error)
    """)
    assert output.splitlines() == [
        "12.0",
        "expected an op named thief.NAME, got <op other.cube>",
        "fast.cube on float64: numpy has no kernel for it",
    ]


@pytest.mark.parametrize("name", ["add", "a.b.c", ".x", "my-plugin.x", None])
def test_an_op_is_named_for_its_plugin(name):
    with pytest.raises(ArgumentError, match="that of its plugin, a dot and its own"):
        ops.define_elementwise(name, "x", dtype=ops.promoting(dtypes.FLOATING))


def test_the_builder_names_a_missing_plugin():
    with pytest.raises(ab.errors.UnsupportedError, match="plugin 'acme', which is not installed"):
        ab.context("numpy").create_operation("acme.fused")


def test_kernels_are_for_a_backend_or_some_of_its_devices():
    names = ["torch:cpu", "torch:cuda:1", "torch:cuda:10", "torchlike"]
    served = {
        device: [name for name in names if _is_for(device, name)]
        for device in ("torch", "torch:cuda", "torch:cuda:1")
    }
    assert served == {"torch": names[:3], "torch:cuda": names[1:3], "torch:cuda:1": names[1:2]}


def test_an_ops_own_derivative_survives_vmap_and_its_decomposition_is_checked(run):
    output = run("""
        from abstract_api.backend import ops

        rules = dict(dtype=ops.promoting(), shape=lambda x, *rest: x.shape)
        through = ops.per_input(lambda g, y, x, scale: g * scale)
        rounded = lambda x, scale: ab.round(x)
        f = ops.define("p.round", "x scale", vjp=through, decomposition=rounded, **rules)
        slope = ab.grad(lambda x: ab.sum(ab.vmap(f, (0, None))(x, ab.asarray(3.0))))
        print(slope(ab.ones((2, 1))).tolist(), ab.jit(slope)(ab.ones(2)).tolist())
        for name, rule in [("sum", ab.sum), ("wide", lambda x: ab.astype(x, ab.float64))]:
            g = ops.define(f"p.{name}", "x", decomposition=rule, **rules)
            for way in (g, ab.jit(g)):
                try:
                    way(ab.ones(2))
                except ab.errors.BackendError as error:
                    print(error)
    """)
    declared = "but its `shape` and `dtype` say float32[2]"
    assert output.splitlines() == [
        "[[3.0], [3.0]] [3.0, 3.0]",
        *[f"p.sum: its decomposition gives float32[], {declared}"] * 2,
        *[f"p.wide: its decomposition gives float64[2], {declared}"] * 2,
    ]


def test_a_device_may_go_by_another_name_and_the_command_lists_additions(install, run, python):
    source = """
        import numpy as np
        from abstract_api.backend import ExtraKernels, KernelTable, hookimpl

        ABSTRACT_API_VERSION = 1

        def table():
            kernels = KernelTable()
            kernels.add({"exp": np.negative}, {np.float32})
            return kernels

        @hookimpl
        def abstract_api_kernels():
            return [ExtraKernels("numpy:cpu", table), ExtraKernels("nunpy", table)]
    """
    install("odd", source)
    assert run("print(ab.exp(ab.asarray(2.0)).item())") == "-2.0\n"
    assert python("-m", "abstract_api", "backends").splitlines()[-2:] == [
        "odd adds kernels to numpy:cpu",
        "odd adds kernels to nunpy, which is not installed",
    ]


def test_a_table_refuses_what_is_no_dtype():
    with pytest.raises(ab.errors.DTypeError, match="'float'"):
        KernelTable().add({"exp": abs}, {"float"})
