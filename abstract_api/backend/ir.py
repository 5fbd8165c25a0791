"""The IR: what a function is lowered to, for whoever writes an executor or an exporter.

docs/extending/ir.md is the guide.
"""

from abstract_api._compiler.ir import Region, Step, Value
from abstract_api._compiler.lowering import lower
from abstract_api._compiler.target import Target

__all__ = ["Region", "Step", "Target", "Value", "lower"]
