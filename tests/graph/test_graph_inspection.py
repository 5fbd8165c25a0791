import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import abstract_api as ab

SCALAR = ab.TensorSpec((), ab.float32)
ROWS = ab.TensorSpec(("batch", 2), ab.float32)
PAIR = ab.trace(lambda x: (x, x), SCALAR)


def model(x, w):
    h = x * w
    return {"loss": ab.sum(h * h, axis=0), "first": h[0, ::-1]}


def traced_model():
    return ab.trace(model, ROWS, ab.TensorSpec((2,), ab.float32))


def names(items):
    return [item.name for item in items]


def without_sources(fn):
    return re.sub(r"  # \S+", "", str(fn))


def test_operations_know_their_neighbours():
    fn = traced_model()
    h, square, total, first = fn.operations
    assert names(fn.operations) == ["multiply_0", "multiply_1", "sum_0", "slice_0"]
    assert [operation.type for operation in fn.operations] == ["multiply"] * 2 + ["sum", "slice"]
    assert h.inputs == fn.inputs
    assert square.inputs == h.outputs * 2
    assert h.consumers == h.outputs[0].consumers == (square, first)
    assert total.consumers == ()
    assert [value.producer for value in (*fn.inputs, *fn.outputs)] == [None, None, total, first]
    assert (h.output_specs, h.outputs[0].spec) == ((ROWS,), ROWS)
    assert total.attrs == {"axis": (0,), "keepdims": False, "dtype": None}
    assert (h.source.file, h.source.line) == (__file__, model.__code__.co_firstlineno + 1)


def test_an_operation_with_several_outputs_numbers_them():
    def f(a):
        q, r = PAIR(a)
        return -r, abs(q), q * r

    call, *rest = ab.trace(f, SCALAR).operations
    assert names(call.outputs) == ["call_0.0", "call_0.1"]
    assert call.consumers == tuple(rest)


def test_the_view_is_read_only():
    constant = ab.trace(lambda: ab.asarray([1.0])).operations[0]
    with pytest.raises(AttributeError):
        constant.name = "other"
    with pytest.raises(AttributeError):
        constant.outputs[0].spec = SCALAR
    with pytest.raises(TypeError):
        constant.attrs["value"] = None
    with pytest.raises(ValueError, match="read-only"):
        constant.attrs["value"][0] = 2


def test_operations_avoid_the_names_of_inputs():
    def f(negative_0, call_0):
        return -negative_0, PAIR(call_0[1])

    fn = ab.trace(f, SCALAR, [None, SCALAR])
    assert names(fn.operations) == ["negative_1", "call_1"]


def test_the_text_form():
    fn = traced_model()
    line = model.__code__.co_firstlineno + 1
    assert f"multiply(x, w)  # test_graph_inspection.py:{line}\n" in str(fn)
    assert without_sources(fn).splitlines() == [
        "function model(x: float32[batch, 2], w: float32[2]):",
        "  multiply_0: float32[batch, 2] = multiply(x, w)",
        "  multiply_1: float32[batch, 2] = multiply(multiply_0, multiply_0)",
        "  sum_0: float32[2] = sum(multiply_1, axis=[0])",
        "  slice_0: float32[2] = slice(multiply_0, key=[0, ::-1])",
        "  return output.loss=sum_0, output.first=slice_0",
    ]
    assert repr(fn) == "<function model(float32[batch, 2], float32[2]) -> (float32[2], float32[2])>"


def test_constants_are_abbreviated():
    fn = ab.trace(lambda: (ab.asarray(np.arange(1000)), ab.asarray([1, 2]), ab.asarray(0.5)))
    shown = re.findall(r"value=(.*)\)", without_sources(fn))
    assert shown == ["[0, 1, 2, ...]", "[1, 2]", "0.5"]


def doubling(depth):
    """A function that calls one function twice, which calls one twice, and so on."""
    fn = ab.trace(ab.negative, SCALAR)
    for _ in range(depth):

        def twice(x, inner=fn):
            return inner(inner(x))

        fn = ab.trace(twice, SCALAR)
    return fn


def test_a_subgraph_is_indented_and_written_once():
    assert without_sources(doubling(1)).splitlines() == [
        "function twice(x: float32[]):",
        "  call_0: float32[] = call(x)",
        "    function = function negative #1(x: float32[]):",
        "      negative_0: float32[] = negative(x)",
        "      return output=negative_0",
        "  call_1: float32[] = call(call_0)",
        "    function = function negative #1, as above",
        "  return output=call_1",
    ]


def test_deep_and_long_graphs_are_shown_without_recursion():
    depth = sys.getrecursionlimit() + 1
    deep = doubling(depth)
    assert len(str(deep).splitlines()) == 5 * depth + 3
    assert deep.to_dot().count("subgraph cluster_") == depth

    def chain(x):
        for _ in range(3 * depth):
            x = -x
        return x

    long = ab.trace(chain, SCALAR)
    assert long.to_dot().count("->") == 3 * depth + 1
    assert len(long.subfunction("x", "output").operations) == 3 * depth
    assert long.partial_run()({"x": 2}, "output").item() == 2 * (-1) ** depth


STRING = r'"(?:[^"\\\n]|\\.)*"'
ATTRS = rf"\w+=(?:{STRING}|\w+)(?:, \w+=(?:{STRING}|\w+))*"
STATEMENT = rf"digraph \{{|subgraph cluster_\d+ \{{|\}}|label={STRING}|\w+( -> \w+)?( \[{ATTRS}\])?"


def read_dot(source):
    """The lines of each node's label, and the edges. Graphviz must agree, where it is installed."""
    for line in source.splitlines():
        assert re.fullmatch(STATEMENT, line.strip())

    def lines(label):
        return re.sub(r"\\(.)", lambda m: "\n" if m[1] == "n" else m[1], label[1:-1]).split("\n")

    nodes = {
        n: lines(text) for n, text in re.findall(rf"^ *(n\d+) \[label=({STRING})", source, re.M)
    }
    edges = sorted(re.findall(r"^ *(n\d+) -> (n\d+)", source, re.M))
    if shutil.which("dot"):

        def render(form):
            done = subprocess.run(["dot", form], input=source.encode(), capture_output=True)
            assert done.returncode == 0, done.stderr
            return done.stdout

        drawn = {g[0].text: g for g in ElementTree.fromstring(render("-Tsvg")).iterfind(".//{*}g")}
        texts = {
            n: [t.text.replace("\xa0", " ") for t in drawn[n].iterfind("{*}text")] for n in nodes
        }
        assert texts == nodes
        assert all(f"{a}->{b}" in drawn for a, b in edges)
    return nodes, edges


def test_dot_has_a_node_for_each_input_operation_and_output():
    nodes, edges = read_dot(traced_model().to_dot())
    assert ["sum_0", "axis=[0]", "float32[2]"] in nodes.values()
    assert sorted((nodes[a][0], nodes[b][0]) for a, b in edges) == [
        ("multiply_0", "multiply_1"),
        ("multiply_0", "multiply_1"),
        ("multiply_0", "slice_0"),
        ("multiply_1", "sum_0"),
        ("slice_0", "output.first"),
        ("sum_0", "output.loss"),
        ("w", "multiply_0"),
        ("x", "multiply_0"),
    ]


def test_dot_draws_a_shared_subgraph_as_one_cluster():
    source = doubling(1).to_dot()
    read_dot(source)
    (cluster,) = re.findall(r"subgraph cluster_0 \{(.*?)\}", source, re.S)
    assert "negative_0" in cluster
    assert "call_0" not in cluster
    assert source.count("ltail=cluster_0") == 2


AWKWARD = {
    '"]; evil [label="x': '"]; evil [label="x',
    "back\\": "back\\",
    "\\N\\l\\G": "\\N\\l\\G",
    "a\nb\r\x1b[2J": r"a\nb\r\x1b[2J",
    "nul\0": r"nul\x00",
    "<b>&{|}</b>": "<b>&{|}</b>",
    "&lt;&nonsense;&#0;": r"\x26lt;\x26nonsense;\x26#0;",
    "größe 大": "größe 大",
    "\ud800\u202e": r"\ud800\u202e",
    "'''\"\"\"\nraise SystemExit#": "'''\"\"\"\\nraise SystemExit#",
}


@pytest.mark.parametrize(("name", "shown"), AWKWARD.items(), ids=range(len(AWKWARD)))
def test_names_stay_text(name, shown):
    def f(p):
        return {name: -p[name]}

    f.__name__ = name
    spec = {name: ab.TensorSpec((name,), ab.float32)}
    inner = ab.trace(f, spec)
    fn = ab.trace(lambda p: inner(p), spec)

    nodes, _ = read_dot(fn.to_dot())
    assert len(nodes) == 6
    assert nodes["n0"] == [f"p.{shown}", f"float32[{shown}]"]
    assert [line.isprintable() for line in str(fn).split("\n")] == [True] * 6
    for function in (inner, fn):
        assert function({name: ab.asarray([1.0])})[name].tolist() == [-1.0]


def test_a_very_long_name_is_cut_short_in_dot():
    nodes, _ = read_dot(ab.trace(lambda p: (), {"a" * 20000: SCALAR}).to_dot())
    assert nodes["n0"][0] == "p." + "a" * 75 + "..."


@pytest.fixture
def fake_dot(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(script):
        (tmp_path / "dot").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "dot").chmod(0o755)

    return install


def notebook_text(fn):
    class Printer(list):
        text = list.append

    fn._repr_pretty_(printer := Printer(), False)
    return "".join(printer)


def test_a_notebook_shows_what_graphviz_draws(fake_dot):
    fake_dot('read -r first; echo "<svg>$1 $first</svg>"')
    assert traced_model()._repr_svg_() == "<svg>-Tsvg digraph {</svg>\n"


@pytest.mark.parametrize("script", [None, "echo '<svg'; exit 1", "exit 0"])
def test_a_notebook_shows_text_if_graphviz_is_missing_or_fails(fake_dot, script):
    if script:
        fake_dot(script)
    fn = traced_model()
    assert fn._repr_svg_() is None
    assert notebook_text(fn) == str(fn)


def test_a_notebook_shows_only_the_start_of_a_large_graph(fake_dot):
    fake_dot("echo '<svg/>'")
    fn = ab.trace(lambda x: [-x for _ in range(500)], SCALAR)
    assert fn._repr_svg_() is None
    *start, last = notebook_text(fn).splitlines()
    assert start == str(fn).splitlines()[:400]
    assert "the rest" in last
