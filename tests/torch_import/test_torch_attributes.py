"""Models that assign to plain attributes."""

import pytest
import torch
from torch_models import assert_same, module_of, ours, randn

from abstract_api.errors import UnsupportedError
from abstract_api.interop import from_torch_module


def accumulates(self, x):
    self.total = x if self.total is None else self.total + x
    return self.total * 2


def counts(self, x):
    self.calls += 1
    return x * self.calls


def remembers(self, x):
    self.seen.append(x)
    return torch.cat(self.seen)


def caches(self, x):
    if self.total is None:
        self.total = torch.arange(3.0)
    return x + self.total


def logs(self, x):
    self.calls += 1
    self.steps.add_(1)
    self.total = x * 2
    return self.total + self.steps


def holder(forward):
    inner = module_of(forward, total=None, calls=0, seen=[], steps=torch.zeros(()))
    return torch.nn.Sequential(inner)


@pytest.mark.parametrize(
    ("forward", "name"), [(accumulates, "0.total"), (counts, "0.calls"), (remembers, "0.seen")]
)
def test_state_in_an_attribute_is_refused_and_left_as_it_was(forward, name):
    module = holder(forward)
    example = torch.ones(3) if forward is counts else torch.zeros(3)
    with pytest.raises(UnsupportedError, match=f"from one call to the next in {name}"):
        from_torch_module(module, (example,))
    assert (module[0].total, module[0].calls, module[0].seen) == (None, 0, [])


@pytest.mark.parametrize("forward", [caches, logs])
def test_an_assignment_that_changes_no_later_result_is_accepted(forward):
    module = holder(forward)
    model = from_torch_module(module, (torch.zeros(3),))
    assert (module[0].total, module[0].calls, module[0].steps.item()) == (None, 0, 0)
    for x in randn(2, 3):
        assert_same(model(ours(x)), module(x))
