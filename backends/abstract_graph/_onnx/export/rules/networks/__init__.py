"""The layers of networks, which ONNX has ops of its own for."""
