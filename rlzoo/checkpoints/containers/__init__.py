"""Containers: from the bytes of a file or folder to tensors and configs. No code is run."""
