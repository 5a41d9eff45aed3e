"""Rewrites a fused graph into the operators of `operations.py`. Nothing here calls MLX."""
