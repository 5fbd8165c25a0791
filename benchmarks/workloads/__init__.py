"""The rows of compare.py, a file for each workload.

The peers that only the `bench` extra installs are imported where they are set up, so that
everything else runs without them.
"""

from __future__ import annotations

from harness.rows import Row
from workloads import (
    adam,
    cnn,
    data_parallel,
    decoding,
    eager_ops,
    encoder,
    first_call,
    gelu,
    import_time,
    imported,
    jit_call,
    llama_model,
    mlp,
    native_in_jax,
    onnx_export,
    peak_memory,
    remote,
    science,
    sharded,
    transformer,
)


def cpu_rows() -> list[Row]:
    return [
        *eager_ops.rows(),
        jit_call.row(),
        *science.rows(),
        *native_in_jax.rows(),
        *mlp.rows(),
        gelu.row(),
        adam.row(),
        transformer.row(),
        cnn.row(),
        *data_parallel.rows(),
        *sharded.rows(),
        *remote.rows(),
        *encoder.rows(),
        *imported.rows(),
        *onnx_export.rows(),
        decoding.row(),
        decoding.bfloat16_row(),
        *llama_model.rows(),
        first_call.row(),
        peak_memory.row(),
        import_time.row(),
    ]
