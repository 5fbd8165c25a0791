"""From the protobuf of an untrusted model to plain data. This alone imports onnx."""
