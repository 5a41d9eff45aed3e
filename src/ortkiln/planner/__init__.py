"""Decides what runs where, and which compiled variant serves a run."""
