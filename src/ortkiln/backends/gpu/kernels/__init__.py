"""Generators of GPU kernels. One text serves every driver, except where it uses a matrix unit."""
