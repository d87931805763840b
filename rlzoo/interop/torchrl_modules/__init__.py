"""The modules behind `rlzoo.interop.torchrl`."""
