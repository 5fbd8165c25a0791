"""ONNX. Importing what is below needs the package `onnx`."""
