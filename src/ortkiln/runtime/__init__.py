"""Loads a partition's variants, and handles the runs that fit none."""
