import pytest

import abstract_api as ab
from abstract_api.rtti import Kind, Kinded, cast, dyn_cast, isa


class Shape(Kinded):
    pass


class Circle(Shape):
    kind = Kind("round", Shape.kind)


class Square(Shape):
    pass


def test_a_subclass_extends_the_tree():
    assert Square.kind.parent is Circle.kind.parent is Shape.kind
    assert isa(Circle(), Shape)
    assert not isa(Circle(), Square)
    assert not isa(Shape(), Circle)


@pytest.mark.parametrize("other", [Square(), None, 3, Circle])
def test_a_mismatch_gives_none_or_raises(other):
    assert dyn_cast(other, Circle) is None
    with pytest.raises(ab.errors.ArgumentError, match="Circle"):
        cast(other, Circle)


def test_kinds_must_form_a_tree():
    with pytest.raises(ab.errors.ArgumentError, match="below"):
        type("Stray", (Circle,), {"kind": Kind("stray", Square.kind)})
    with pytest.raises(ab.errors.ArgumentError, match="tree"):
        type("Both", (Circle, Square), {})


def test_a_kind_tells_the_class_and_not_the_owner():
    assert ab.context("graph").kind is ab.context("graph").kind
    assert ab.context("numpy").kind is not ab.context("torch").kind
    assert isa(ab.trace(lambda: ab.ones(1)), ab.AbstractFunction)
