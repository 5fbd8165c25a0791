"""The promoted dtype of each pair of dtypes, written out."""

from abstract_api.backend import DType, dtypes as dt

_TABLE = """
     b    i8   i16  i32  i64  u8   u16  u32  u64  f16  bf16 f32  f64  c64  c128
b    b    i8   i16  i32  i64  u8   u16  u32  u64  f16  bf16 f32  f64  c64  c128
i8   i8   i8   i16  i32  i64  i16  i32  i64  -    f16  bf16 f32  f64  c64  c128
i16  i16  i16  i16  i32  i64  i16  i32  i64  -    f16  bf16 f32  f64  c64  c128
i32  i32  i32  i32  i32  i64  i32  i32  i64  -    f16  bf16 f32  f64  c64  c128
i64  i64  i64  i64  i64  i64  i64  i64  i64  -    f16  bf16 f32  f64  c64  c128
u8   u8   i16  i16  i32  i64  u8   u16  u32  u64  f16  bf16 f32  f64  c64  c128
u16  u16  i32  i32  i32  i64  u16  u16  u32  u64  f16  bf16 f32  f64  c64  c128
u32  u32  i64  i64  i64  i64  u32  u32  u32  u64  f16  bf16 f32  f64  c64  c128
u64  u64  -    -    -    -    u64  u64  u64  u64  f16  bf16 f32  f64  c64  c128
f16  f16  f16  f16  f16  f16  f16  f16  f16  f16  f16  f32  f32  f64  c64  c128
bf16 bf16 bf16 bf16 bf16 bf16 bf16 bf16 bf16 bf16 f32  bf16 f32  f64  c64  c128
f32  f32  f32  f32  f32  f32  f32  f32  f32  f32  f32  f32  f32  f64  c64  c128
f64  f64  f64  f64  f64  f64  f64  f64  f64  f64  f64  f64  f64  f64  c128 c128
c64  c64  c64  c64  c64  c64  c64  c64  c64  c64  c64  c64  c64  c128 c64  c128
c128 c128 c128 c128 c128 c128 c128 c128 c128 c128 c128 c128 c128 c128 c128 c128
"""
_HEADER, *_ROWS = (line.split() for line in _TABLE.strip().splitlines())
_ORDER = dt.in_order(dt.ALL_DTYPES)
BY_SHORT_NAME = dict(zip(_HEADER, _ORDER, strict=True))


def promoted(a: DType, b: DType) -> DType | None:
    """The common dtype, or None if there is none."""
    return BY_SHORT_NAME.get(_ROWS[_ORDER.index(a)][1 + _ORDER.index(b)])
