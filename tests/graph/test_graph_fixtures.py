"""Files of every version of the format, which must load forever. Never write one again.

`python tests/graph/test_graph_fixtures.py` writes the file for a new version.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import abstract_api as ab
from abstract_api._plugins.registry import read_function
from abstract_api.backend import dtypes as dt
from abstract_api.backend.tracing import namesake
from abstract_api.errors import ArgumentError, ShapeError
from abstract_graph._files.limits import VERSION

DTYPES = dt.in_order(dt.ALL_DTYPES)
STATICS = ("naïve\n", -0.0, 2**70, b"\xff", ab.int8, np.float16(0.5))


def fixture(version):
    return Path(__file__).parents[1] / "fixtures" / f"graph_v{version}.abf"


class Pair(NamedTuple):
    first: object
    second: object


class Box:
    def __init__(self, content, label="box"):
        self.content, self.label = content, label


ab.tree.register(Box, lambda box: ([box.content], box.label), lambda label, c: Box(*c, label))


def squares():
    """A function of any rank, which also assumes an equality that no node needs."""
    g = ab.context("graph")
    a = ab.Tensor(g.add_parameter(ab.TensorSpec(None)))
    b = g.add_parameter(ab.TensorSpec((None,)))
    g.assume([(b.shape[0] % 2, 1)])
    return g.finalize([ab.sum(a * a).handle], "squares")


SQUARES = squares()


@ab.custom_vjp
def steep(x):
    return x


steep.defvjp(lambda x: (x, None), lambda _, g: (10 * g,))


def everything(pair, boxes, count, statics):
    x, y, z = pair.first, pair.second, boxes["z"][0].content
    n, m = x.shape[0], z.shape[0]
    count += 1
    total = ab.sum(x)
    ab.debug_print("total {}", total)
    return {
        "dtypes": [ab.asarray([1, 0], dtype=dtype) for dtype in DTYPES],
        "edges": (ab.asarray(2.5), ab.asarray(np.zeros((0, 3), np.int8))),
        "scalars": [ab.full((), v, dtype=ab.float64) for v in (math.nan, -math.inf, -0.0, 10**30)],
        "complex": ab.full((), complex(1, -math.inf)),
        "sliced": (x + y)[None, ..., n - 1 :: -2],
        "sizes": (2 * n * m - 1, n // 2, n % 2, abs(n - m), x[:2].shape[0]),
        "calls": Pair(SQUARES(x, x), SQUARES(z[None], x)),
        "cond": ab.cond(total > 0, lambda v: v * total, ab.negative, x),
        "while": ab.while_loop(lambda v: v < 100, lambda v: v + 40, ab.asarray(1)),
        "scan": ab.scan(lambda c, v: (c + v, c), total, x, reverse=True),
        "rules": ab.sum(steep(ab.remat(ab.square)(x))),
        "static": (None, np.arange(2), Box(statics)),
    }


def traced():
    pair = Pair(ab.TensorSpec(("n",)), ab.TensorSpec((None,)))
    box = Box(ab.TensorSpec((namesake(ab.Dim("n")),)))
    return ab.trace(everything, pair, {"z": [box], 0: None}, ab.TensorSpec((), ab.int32), STATICS)


def call(fn, x=(1, 2, 3), y=(10, 20, 30), count=0, statics=STATICS):
    return fn(Pair(x, y), {"z": [Box([1, 1, 1, 1, 2])], 0: None}, count, statics)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_each_version_has_a_file_that_still_gives_its_answers(version, device, capsys):
    fn, found = read_function(fixture(version))
    assert found == version
    count = ab.asarray(4, dtype=ab.int32)
    result = call(fn, count=count)
    assert count.item() == 5
    assert capsys.readouterr().out == "total 6.0\n"
    assert [x.dtype for x in result["dtypes"]] == DTYPES
    assert (result["edges"][1].shape, result["calls"]._fields) == ((0, 3), ("first", "second"))
    assert repr(result.pop("static")) == repr((None, np.array([0, 1]), (STATICS,)))
    assert repr([x.item() for x in result.pop("scalars")]) == "[nan, -inf, -0.0, 1e+30]"
    assert ab.tree.map(lambda x: x if type(x) is int else x.tolist(), result) == {
        "dtypes": [[1, 0]] * 15,
        "edges": (2.5, []),
        "complex": complex(1, -math.inf),
        "sliced": [[33, 11]],
        "sizes": (29, 1, 1, 2, 2),
        "calls": (14, 8),
        "cond": [6, 12, 18],
        "while": 121,
        "scan": (12, [11, 9, 6]),
        "rules": 14,
    }
    assert call(fn, x=[-1], y=[0])["cond"].tolist() == [1]
    assert ab.grad(lambda x: call(fn, x)["rules"])(ab.ones(3)).tolist() == [20, 20, 20]


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_each_version_keeps_its_names_and_refusals(version):
    fn = ab.load_function(fixture(version))
    assert fn.input_names == ("pair.first", "pair.second", "boxes.z.0.0", "count")
    assert fn.output_names[-2:] == ("output.rules", "count.assigned")
    assert {operation.source.file for operation in fn.operations} == {"test_graph_fixtures.py"}
    with pytest.raises(ShapeError, match="they are 3 and 1"):
        call(fn, y=[1])
    with pytest.raises(ShapeError, match="they are 0 and 1"):
        call(fn, x=[1, 2], y=[1, 2])
    with pytest.raises(ArgumentError, match=r"static argument -0\.0, not 0\.0"):
        call(fn, statics=(STATICS[0], 0.0, *STATICS[2:]))


if __name__ == "__main__":
    if fixture(VERSION).exists():
        raise SystemExit(f"{fixture(VERSION)} exists, and must stay as it is")
    traced().save(fixture(VERSION))
