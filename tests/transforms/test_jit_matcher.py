"""After many equal calls, jit still tells every other kind of argument apart."""

from typing import NamedTuple

import pytest

import abstract_api as ab


class Pair(NamedTuple):
    a: object
    b: object


class Scaled(ab.nn.Module):
    def __init__(self, w, scale):
        self.w, self.scale = w, scale


def arguments():
    x, y = ab.ones(2), ab.zeros(2)
    return [
        *([x, y], [y, x, x], [x], (x, y), Pair(x, y), [x, None], [x, 1], [x, 1.0], [x, [y]]),
        *({"a": x, "b": y}, {"b": x, "a": y}, {"a": x, "b": {}}, {"a": x, "b": {"c": y}}),
        *({1: x}, {1.0: x}, Scaled(x, 1), Scaled(x, 1.0), Scaled(x[:1], 1), x, x.astype(ab.int8)),
    ]


@pytest.mark.filterwarnings("ignore::abstract_api.errors.RetraceWarning")
@pytest.mark.parametrize("usual", range(len(arguments())))
def test_a_call_gets_the_trace_of_its_own_arguments(usual):
    def describe(tree, **options):
        leaves = ab.tree.leaves(tree)
        specs = [(x.spec, x.device.name) if isinstance(x, ab.Tensor) else x for x in leaves]
        return f"{ab.tree.map(lambda x: 0, tree)} {specs} {options}", leaves[0] + 1

    f, cases = ab.jit(describe), arguments()
    for other, options in [*((case, {}) for case in cases), (cases[usual], {"k": 1})]:
        for _ in range(20):
            f(cases[usual])
        found = f(other, **options)
        wanted = describe(other, **options)
        assert (found[0], found[1].tolist()) == (wanted[0], wanted[1].tolist())


def test_another_device_and_a_changed_global_are_noticed():
    scale = [2]
    f, x = ab.jit(lambda xs: xs[0] * scale[0]), ab.ones(1)
    for _ in range(20):
        f([x])
    assert f([x.to_device("torch:cpu")]).device == "torch:cpu"
    f([x])
    scale[0] = 3
    assert [f([x]).item() for _ in range(40)] == [3] * 40
