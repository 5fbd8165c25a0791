"""`Tensor` and the ops, one module for each family. Importing this package registers every op.

An op's rules are written in other ops, so the families depend on each other in every direction.
They reach each other through `namespace`, imported as `xp`, and only when a rule runs.
"""

from abstract_api._array import namespace as namespace
