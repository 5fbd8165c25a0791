import ast
from pathlib import Path

import pytest

import abstract_api as ab


def test_one_op_loads_only_the_arrays_and_their_backend(python):
    program = """if True:
        import sys, numpy
        before = set(sys.modules)
        import abstract_api as ab
        ab.ones(3) + 1
        print(*set(sys.modules) - before)"""
    loaded = set(python("-c", program).split())
    ours = {name.split(".")[1] for name in loaded if name.startswith("abstract_api.")}
    private = "_array _core _dispatch _eager _foreign _plugins _support"
    assert ours == {*private.split(), "backend", "errors", "pickling", "rtti", "tree"}
    assert not loaded & {"abstract_graph._context", "jax"}


def test_every_name_that_a_type_checker_sees_is_there_in_a_fresh_process(python):
    imports = ast.walk(ast.parse(Path(ab.__file__).read_text()))
    names = {node.asname for node in imports if isinstance(node, ast.alias) and node.asname}
    public = {name for name in names if not name.startswith("_")}
    assert {"jit", "nn", "save", "float32"} <= public
    program = f"""if True:
        import abstract_api as ab
        listed = dir(ab)
        from abstract_api import *
        print([name for name in {public} if name not in listed or name not in globals()])
        print(ones(2).__array_namespace__().linalg.vector_norm(asarray([3.0, 4.0])).item())"""
    assert python("-c", program) == "[]\n5.0\n"


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="'abstract_api' has no attribute 'jitt'"):
        ab.jitt  # noqa: B018


def test_every_op_is_listed_before_its_module_is_used(python):
    program = """if True:
        import importlib, pkgutil, abstract_api as ab
        from abstract_api.backend import OPS
        ab.context("numpy").create_operation("while_loop")
        first = set(OPS)
        for module in pkgutil.walk_packages(ab.__path__, "abstract_api."):
            if not module.name.endswith(("__main__", "_cli")):
                importlib.import_module(module.name)
        print(set(OPS) - first)"""
    assert python("-c", program) == "set()\n"


def test_a_fresh_process_runs_a_file_whose_ops_it_has_not_imported(python, tmp_path):
    def f(x):
        return ab.cond(x[0, 0] > 0, ab.linalg.inv, ab.negative, x)

    ab.trace(f, ab.TensorSpec((1, 1))).save(tmp_path / "f.graph")
    program = """if True:
        import abstract_api as ab
        print(ab.load_function("f.graph")(ab.full((1, 1), 4.0)).item())"""
    assert python("-c", program) == "0.25\n"
