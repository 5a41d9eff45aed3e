"""Turns a core graph into an MLIR module: what is stored, the kernels, and the host program that runs them."""
