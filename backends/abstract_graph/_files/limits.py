"""What a graph file may hold. A limit may rise, but never fall: old files must stay readable."""

from abstract_api.errors import FormatError

FORMAT = "abstract_api.function"
VERSION = 1

DOCUMENT_BYTES = 2**28
JSON_DEPTH = 128
TREE_DEPTH = 32
FUNCTION_DEPTH = 32
EXPANDED_VALUES = 2**21
ELEMENTS = 2**40
INTEGER_BITS = 4096
DIM_DEPTH = 1024
DIM_DEGREE = 256
DIM_TERMS = 1024


def check(amount: int, limit: int, what: str) -> None:
    """Raise if `amount`, which is `what`, is past its limit."""
    if amount > limit:
        shown = f"{amount:,}" if amount < 2**64 else f"about 2**{amount.bit_length() - 1}"
        raise FormatError(f"{what} is {shown}, and the limit is {limit:,}")
