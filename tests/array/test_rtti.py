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


def test_a_class_with_its_own_classof_is_asked_and_so_are_its_subclasses():
    class Large(Shape):
        @classmethod
        def classof(cls, obj):
            return getattr(obj, "size", 0) > 10

    class Huge(Large):
        pass

    square = Square()
    square.size = 11
    for cls in (Large, Huge):
        assert isa(square, cls)
        assert dyn_cast(square, cls) is cast(square, cls) is square
        assert dyn_cast(Huge(), cls) is None
    assert isa(Huge(), Shape)


def test_the_kind_decides_and_not_the_class():
    class Disc(Shape):
        kind = Circle.kind

    assert isa(Disc(), Circle)
    assert isa(Circle(), Disc)
    assert isa(Disc(), Kinded)


@pytest.mark.parametrize("query", [isa, dyn_cast, cast])
@pytest.mark.parametrize("cls", [int, (Circle, Square), [Circle]])
def test_only_a_class_with_rtti_can_be_asked_for(query, cls):
    with pytest.raises(ab.errors.ArgumentError, match="no RTTI"):
        query(Circle(), cls)


def test_kinds_must_form_a_tree():
    with pytest.raises(ab.errors.ArgumentError, match="below"):
        type("Stray", (Circle,), {"kind": Kind("stray", Square.kind)})
    with pytest.raises(ab.errors.ArgumentError, match="tree"):
        type("Both", (Circle, Square), {})


def test_a_kind_tells_the_class_and_not_the_owner():
    assert ab.context("graph").kind is ab.context("graph").kind
    assert ab.context("numpy").kind is not ab.context("torch").kind
    assert isa(ab.trace(lambda: ab.ones(1)), ab.AbstractFunction)
