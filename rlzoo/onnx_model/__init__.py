"""An ONNX file as a Model: ONNX Runtime runs its graph, and no torch module is made of it."""
