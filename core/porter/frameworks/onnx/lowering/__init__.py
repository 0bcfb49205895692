"""Read an ONNX file as a network to translate."""
