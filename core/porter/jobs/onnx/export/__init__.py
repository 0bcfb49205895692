"""Export a torch model to ONNX, and prove each axis that the file leaves free."""
