"""Rewriting an exported ONNX graph for runtimes that lack its opset or its dtypes."""
