"""Operators on quantized tensors. They round as the CPU provider does on x86."""
