"""Compiles one partition into programs, each with the conditions under which it may run."""
