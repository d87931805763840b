"""An ONNX graph to C. `pipeline.py` lists the passes, and `kernels/` holds the C that they call."""
