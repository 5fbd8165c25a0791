"""The half of `ab.interop.from_torch_module` that needs torch: a module becomes plain data.

`abstract_api.interop._aten` describes that data, and runs it.
"""
