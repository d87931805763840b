"""TorchScript files, rebuilt from their data. Their code is read as text and never run."""
