"""The edit that gives an ONNX model another batch size."""
