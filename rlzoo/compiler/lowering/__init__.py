"""The rules that write each ONNX operator in terms of the few that have C."""
