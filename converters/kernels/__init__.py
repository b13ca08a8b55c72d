"""Our own fused kernels for the CPU. `docs/kernels.md` says how they work."""
