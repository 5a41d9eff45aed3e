"""Runs whole models on any back end: opens, compiles, explains, checks and times them."""
