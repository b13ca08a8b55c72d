"""Kernels for NVIDIA GPUs: one launch for each layer of a region, whatever its sizes."""
