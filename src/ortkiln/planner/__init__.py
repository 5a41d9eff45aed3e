"""Chooses the partitions of a graph."""
