"""The rows of compare.py, a file for each workload and a folder for each subject.

The peers that only the `bench` extra installs are imported where they are set up, so that
everything else runs without them.
"""

from __future__ import annotations

from harness.rows import Row
from workloads.distributed import data_parallel, remote, sharded
from workloads.frameworks import imported, native_in_jax, onnx_export
from workloads.overhead import eager_ops, import_time, jit_call
from workloads.pretrained import decoding, encoder, llama_model
from workloads.science import calls
from workloads.training import adam, cnn, first_call, gelu, mlp, peak_memory, transformer


def cpu_rows() -> list[Row]:
    return [
        *eager_ops.rows(),
        jit_call.row(),
        import_time.row(),
        *calls.rows(),
        *mlp.rows(),
        gelu.row(),
        adam.row(),
        transformer.row(),
        first_call.row(),
        peak_memory.row(),
        cnn.row(),
        *encoder.rows(),
        decoding.row(),
        decoding.bfloat16_row(),
        *llama_model.rows(),
        *imported.rows(),
        *native_in_jax.rows(),
        *onnx_export.rows(),
        *data_parallel.rows(),
        *sharded.rows(),
        *remote.rows(),
    ]
