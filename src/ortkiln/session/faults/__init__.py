"""Finds out where, and why, a back end's outputs differ from the CPU provider's."""
