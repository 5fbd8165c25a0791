import doctest
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from distributed import Client
from inspection import arrays_of_size, eventually

import abstract_api as ab
import abstract_dask
from abstract_api import errors

PUBLISHER = """
import sys
import abstract_api as ab, abstract_dask
from distributed import Client

context = abstract_dask.remote(Client(sys.argv[1]), 0)
weights = ab.arange(1003, device=context)
layer = ab.to_device(ab.nn.Linear(2, 3, key=ab.random.key(0)), context)
context.publish("model", {"weights": weights, "tied": weights, "layer": layer, "step": 7})
weights[ab.asarray([2000], device=context)]
"""


def test_state_outlives_its_client(client, second):
    command = [sys.executable, "-c", PUBLISHER, client.scheduler.address]
    ended = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    # Dask may add a line of its own, if it closes with a message unsent.
    assert len(re.findall(r"No read raised this error: IndexingError\(.*2000", ended.stderr)) == 1

    state = second.lookup("model")
    assert state["step"] == 7
    assert state["tied"] is state["weights"]
    assert state["weights"].device is second
    expected = ab.nn.Linear(2, 3, key=ab.random.key(0))(ab.ones(2))
    np.testing.assert_allclose(state["layer"](ab.ones(2, device=second)), expected)

    eventually(lambda: arrays_of_size(client, 1003) == 2)
    second.unpublish("model")
    eventually(lambda: arrays_of_size(client, 1003) == 1)
    assert state["weights"].tolist() == list(range(1003))


def test_published_values_do_not_change_until_they_are_replaced(client, first):
    x = ab.ones(40_001, device=first) * 2
    first.publish("x", x)
    x = ab.jit(lambda x: x.at[0].set(5), donate_argnums=0)(x)
    x[1] = 6
    assert first.lookup("x")[:2].tolist() == [2, 2]
    with pytest.raises(errors.ArgumentError, match="replace=True"):
        first.publish("x", x)
    first.publish("x", x, replace=True)
    assert first.lookup("x")[:2].tolist() == [5, 6]
    first.unpublish("x")
    del x
    eventually(lambda: arrays_of_size(client, 40_001) == 0)


def test_unknown_names_and_failed_values_are_refused(first):
    first.publish("weights", {})
    for method in first.lookup, first.unpublish:
        with pytest.raises(errors.ArgumentError, match=r"published as 'weight'.*weights"):
            method("weight")
    assert first.lookup("weights") == {}
    first.unpublish("weights")

    bad = ab.ones(2, device=first)[ab.asarray([5], device=first)]
    for _ in range(2):
        with pytest.raises(errors.IndexingError):
            first.publish("bad", [bad])
    with pytest.raises(errors.ArgumentError, match="nothing is published"):
        first.lookup("bad")


def test_a_closed_clients_tensors_are_freed(client, second):
    with Client(client.scheduler.address, set_as_default=False) as other:
        x = ab.ones(1005, device=abstract_dask.remote(other, 0))
        assert ab.sum(x.to_device(second)).item() == 1005
        x += 1
    ab.synchronize()
    eventually(lambda: arrays_of_size(client, 1005) == 0)
    with pytest.raises(errors.BackendError, match="client has been closed"):
        x.tolist()


def test_the_manual(client):
    page = Path(__file__).parents[3] / "docs/guide/remote.md"
    code = "\n".join(re.findall(r"^``` pycon\n(.*?)^```", page.read_text(), re.M | re.S))
    test = doctest.DocTestParser().get_doctest(code, {"__name__": "docs"}, page.name, None, 0)
    failures = []
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=failures.append)
    assert results.attempted
    assert not failures, "".join(failures)
