"""Finds, reads and writes models and their inputs."""
