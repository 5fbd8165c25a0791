"""The ONNX importer. Only the folder `reading` needs the package onnx."""
