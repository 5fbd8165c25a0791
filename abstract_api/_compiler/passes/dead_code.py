"""Removing steps whose results nothing uses."""

from abstract_api._compiler.kernels.schedule import Code


def remove_dead_code(code: Code) -> None:
    """Drop the unused pure steps. One that may raise stays, as it would raise eagerly."""
    needed = set(code.outputs)
    kept = []
    for step in reversed(code.steps):
        if not needed.isdisjoint(step.outputs) or not step.signature.is_pure:
            kept.append(step)
            needed.update(step.inputs)
    code.steps = kept[::-1]
