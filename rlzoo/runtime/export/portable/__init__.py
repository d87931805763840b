"""Rewriting an ONNX graph for runtimes that are older, or that lack some dtypes."""
