"""A simulated `cuda:0` for a CPU build of torch.

Values are real, and computed on the CPU. Mixing devices raises, so does a wait for the device
inside a capture, and a graph replays only the operators that it recorded. It knows nothing of
CUDA's kernels, cuDNN, the allocator, concurrent streams or torch.compile. Its times mean nothing.

    python -m tests.simcuda -m rlzoo bench lstm --device cuda
    python -m tests.simcuda -m pytest -m cuda

Importing this package does not import torch, since `guard.cpp` has to be loaded first.
"""
