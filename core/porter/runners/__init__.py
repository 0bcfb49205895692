"""Run a model and tap it. The only core code that imports torch, TensorFlow or onnxruntime."""
