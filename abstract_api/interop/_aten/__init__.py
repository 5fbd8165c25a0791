"""The torch importer's half that needs no torch: a graph of ATen ops as data, and its interpreter.

The other half, which makes that data, is `abstract_torch._interop.exporting`.
"""
