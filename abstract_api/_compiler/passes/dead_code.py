"""Dead code elimination: removing steps whose results nothing uses.

a = sin(x)
b = cos(x)      ->    b = cos(x)
return b              return b
"""

from abstract_api._compiler.ir import Region


def remove_dead_code(region: Region) -> None:
    """Drop the unused pure steps. One that may raise stays, as it would raise eagerly."""
    needed = set(region.outputs)
    kept = []
    for step in reversed(region.steps):
        if not needed.isdisjoint(step.outputs) or not step.signature.is_pure:
            kept.append(step)
            needed.update(step.inputs)
    region.steps = kept[::-1]
