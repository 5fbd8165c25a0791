"""The ops of onnxruntime's own domain, com.microsoft."""

from abstract_api.interop._onnx.ops.microsoft import quantized, transformers  # noqa: F401
