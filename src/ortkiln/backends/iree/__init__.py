"""The IREE back end: generates kernels and a host program in MLIR, compiles and runs them."""
