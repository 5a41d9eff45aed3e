"""Writes MLIR: values, expressions, sizes and elementary functions, for the kernels of CPUs and GPUs alike."""
