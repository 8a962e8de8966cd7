"""Tensor functions. Each runs Triton kernels on CUDA tensors and their eager twins on CPU tensors."""
