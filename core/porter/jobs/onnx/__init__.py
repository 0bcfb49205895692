"""`porter onnx edit`: change an ONNX graph, and prove the change."""
