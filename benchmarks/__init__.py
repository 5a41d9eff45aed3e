"""Pretrained workloads, and the command that times them."""
