"""Finds out whether a back end's outputs differ from the CPU provider's, and where."""
