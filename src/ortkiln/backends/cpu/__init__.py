"""The back end for CPUs: our own kernels, compiled by IREE and run by the executor."""
