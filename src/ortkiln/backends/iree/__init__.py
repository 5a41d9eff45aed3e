"""Runs IREE's compiler, and prints and runs host programs for IREE's runtime."""
